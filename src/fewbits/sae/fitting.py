"""Fitting one dictionary, or several side by side from one pass over their data."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from fewbits.io.model_files import digest
from fewbits.io.outputs import Location
from fewbits.io.rows import Rows, checked_rows
from fewbits.runtime.errors import InputError
from fewbits.sae.base import LearnedDictionary, check_targets
from fewbits.sae.state import PER_FEATURE, Shard, Snapshot
from fewbits.sae.step import Trainer
from fewbits.training import ranks
from fewbits.training.loop import State, train
from fewbits.training.streams import Array, Batch, StoredRows, Stream

Data = Stream | Rows | ArrayLike


@dataclass
class _InStep:
    """Streams of one length, under one shuffle."""

    streams: list[Stream]

    def __len__(self) -> int:
        return len(self.streams[0])

    def shuffled(self, seed: int, epoch: int) -> Callable[[int, int], list[Batch]]:
        readers = [stream.shuffled(seed, epoch) for stream in self.streams]
        return lambda start, stop: [read(start, stop) for read in readers]


@dataclass
class _Trainers:
    """One learner for the loop. Each trainer's figures and arrays are named after its number: 0.fvu."""

    trainers: list[Trainer]

    def step(self, batch: list[Batch], done: float) -> dict[str, Array]:
        return _numbered([trainer.step(rows, done) for trainer, rows in zip(self.trainers, batch)])

    def review(self) -> tuple[dict[str, float], bool]:
        return {}, False

    def state(self) -> State:
        return _numbered([trainer.snapshot().arrays() for trainer in self.trainers])


def _numbered(parts: list[dict[str, Array]]) -> dict[str, Array]:
    return {f"{number}.{name}": value for number, part in enumerate(parts) for name, value in part.items()}


def _of_number(merged: dict[str, Array], number: int) -> dict[str, Array]:
    prefix = f"{number}."
    return {name.removeprefix(prefix): value for name, value in merged.items() if name.startswith(prefix)}


def checked_targets(Y: ArrayLike | Rows | None) -> Rows:
    if Y is None:
        raise InputError("a transcoder requires y to be passed, but the target y is None. Call fit(X, Y).")
    if not isinstance(Y, Sized):  # only an __array__
        Y = np.asarray(Y)
    return checked_rows(np.asarray(Y)[:, None] if np.ndim(Y) == 1 else Y, "Y")


def _checked_stream(dictionary: LearnedDictionary, data: Data | tuple[Data, Data | None]) -> tuple[Stream, Data]:
    """The data as a stream, and the inputs as they were given, for their columns' names."""
    X, Y = data if isinstance(data, tuple) else (data, None)
    if isinstance(X, Stream):
        stream, X = X, X.sample
    else:
        stream = StoredRows(checked_rows(X), checked_targets(Y) if dictionary._takes_targets else None)
    targets = stream.sample_targets
    if dictionary._takes_targets != (targets is not None):
        raise InputError("a Transcoder needs a stream with targets, and a SparseAutoencoder one without.")
    if targets is not None:
        check_targets(stream.sample, targets)
    dictionary.check_options(stream.shape[1], None if targets is None else targets.shape[1])
    clone(dictionary)._check_columns(X, stream.sample, reset=True)  # a refused fit leaves the dictionary as it was
    return stream, X


def fit_together(
    dictionaries: Sequence[LearnedDictionary],
    sources: Sequence[Data | tuple[Data, Data | None]],
    checkpoint: Location | None = None,
) -> None:
    """Fit each dictionary to its source: a stream, rows, or (X, Y). They have one length, shuffle and checkpoint.

    Each source is asked for the same rows in turn, so streams can share the work of making them. All train for as long
    as the one that needs most.
    """
    for dictionary in dictionaries:
        dictionary.check_options()
    checked = [_checked_stream(dictionary, data) for dictionary, data in zip(dictionaries, sources, strict=True)]
    streams = [stream for stream, _ in checked]
    if len({len(stream) for stream in streams}) != 1:
        raise InputError("dictionaries that are fitted together need sources of one length.")
    shards = [Shard.of(dictionary.n_components, dictionary.shard_features) for dictionary in dictionaries]
    seeds = [ranks.broadcast(dictionary._seed()) for dictionary in dictionaries]
    in_step = _InStep(streams)

    def start(_: int, saved: State | None) -> _Trainers:
        trainers = []
        for number, (dictionary, stream, shard) in enumerate(zip(dictionaries, streams, shards)):
            if saved is None:
                trainer = dictionary._new_trainer(stream.sample, stream.sample_targets, seeds[number], shard, True)
            else:
                trainer = dictionary._trainer_from(Snapshot.from_arrays(_of_number(saved, number), shard), True)
            trainers.append(trainer)
        if len(devices := {trainer.device for trainer in trainers}) == 1 and devices != {"cpu"}:
            from fewbits.training.resident import resident  # loads PyTorch

            in_step.streams = resident(streams, devices.pop())
        return _Trainers(trainers)

    def identity() -> str:
        return digest([dictionary._run_identity(stream.key) for dictionary, stream in zip(dictionaries, streams)])

    budget = max((dictionary._budget(len(streams[0])) for dictionary in dictionaries), key=lambda b: b.epochs or 0)
    sharded = _numbered([{} if shard.is_whole else dict.fromkeys(PER_FEATURE, shard.total) for shard in shards])
    verbose = dictionaries[0].verbose
    learner, history = train(start, in_step, budget, seeds[0], checkpoint, identity, verbose, sharded)
    for number, (dictionary, (stream, X)) in enumerate(zip(dictionaries, checked)):
        dictionary._finish(learner.trainers[number], stream.sample)
        dictionary._check_columns(X, stream.sample, reset=True)
        dictionary.trained_on_ = {"rows": len(stream), "columns": stream.shape[1]}
        dictionary.history_ = [
            {"epoch": epoch["epoch"], "seconds": epoch["seconds"], **_of_number(epoch, number)} for epoch in history
        ]
