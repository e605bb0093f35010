"""The one loop that trains by gradient: batches, the budget, history, progress and checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from math import ceil
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from fewbits.io.model_files import digest, load_arrays
from fewbits.io.outputs import Location
from fewbits.io.rows import Rows
from fewbits.runtime import clock
from fewbits.runtime.memory import gpu_memory, keep_freed_memory
from fewbits.runtime.progress import console, progress
from fewbits.runtime.threads import serial_blas, stop_if_abandoned
from fewbits.training import ranks
from fewbits.training.checkpoints import Checkpoint
from fewbits.training.streams import Array, shuffled_indices

CHECKPOINT_SECONDS = 10.0
CHECKPOINT_SHARE = 0.03  # of the training time, at most
State = dict[str, np.ndarray]


@runtime_checkable
class Source(Protocol):
    """Makes its own batches, of whatever form its learner takes."""

    def __len__(self) -> int: ...

    def shuffled(self, seed: int, epoch: int) -> Callable[[int, int], object]: ...


class Learner(Protocol):
    def step(self, batch: Array, done: float) -> dict[str, float]:
        """One optimiser step, when the share `done` of the budget is spent. Returns figures for the history."""

    def review(self) -> tuple[dict[str, float], bool]:
        """After an epoch: more figures, and whether to stop."""

    def state(self) -> State:
        """All that the next step depends on."""


@dataclass(frozen=True)
class Budget:
    batch_size: int
    epochs: int | None  # None: until the seconds are spent, or the learner stops
    seconds: float | None


@dataclass
class Position:
    """How far a run has come."""

    seed: int
    n_batches: int  # in an epoch; it is kept, as another device may prefer another batch size
    step: int = 0
    seconds: float = 0.0
    stopped: bool = False
    sums: dict[str, float] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)


def shuffled_rows(rows: Rows | Source, seed: int, epoch: int) -> Callable[[int, int], object]:
    """A function giving rows start to stop of a shuffle."""
    if isinstance(rows, Source):
        return rows.shuffled(seed, epoch)
    indices = shuffled_indices(len(rows), seed, epoch)
    return lambda start, stop: rows[indices(start, stop)]


def resumed_seed(checkpoint: Location | None, seed: int) -> int:
    """The seed of the run that `checkpoint` holds, if there is one."""
    if checkpoint is None or not Path(checkpoint).exists():
        return ranks.broadcast(seed)
    return load_arrays(checkpoint)[0].get("position", {}).get("seed", seed)


@gpu_memory("training", "Lower batch_size, or the model's size: for a dictionary, n_components.")
def train[L: Learner](
    start: Callable[[int, State | None], L],
    rows: Rows | Source,
    budget: Budget,
    seed: int,
    checkpoint: Location | None = None,
    identity: Callable[[], str] = str,
    verbose: bool = False,
    sharded: Mapping[str, int] | None = None,
) -> tuple[L, list[dict[str, float]]]:
    """Train start(seed, saved state), resuming from `checkpoint` if it exists. identity() names data and options.

    `sharded` names the arrays of the state whose rows are shared out across ranks, with their whole lengths.
    """
    position, state = Position(ranks.broadcast(seed), ceil(len(rows) / budget.batch_size)), None
    name = identity() if checkpoint is not None or ranks.size > 1 else ""
    store = None if checkpoint is None else Checkpoint(Path(checkpoint), name, sharded or {})
    if store and (saved := store.load()):
        position, state = replace(position, **saved[0]), saved[1]
        del saved  # a device makes its own copy
        if verbose:
            console.print(f"Resuming from {checkpoint}, at step {position.step:,}.")
    ranks.require_alike(lambda: digest([name, position.seed, position.step]), "data, options or checkpoint")
    began = clock.now() - position.seconds
    n_batches = position.n_batches

    def done() -> float:
        by_steps = position.step / (n_batches * budget.epochs) if budget.epochs else 0
        return max(position.stopped, by_steps, position.seconds / budget.seconds if budget.seconds else 0)

    keep_freed_memory()
    with serial_blas(), progress("Training", verbose, done()) as update:
        learner, state = start(position.seed, state), None
        next_save = clock.now() + CHECKPOINT_SECONDS
        batch, note = None, ""
        while done() < 1:
            epoch, number = divmod(position.step, n_batches)
            if batch is None or number == 0:
                batch = shuffled_rows(rows, position.seed, epoch)
            bounds = number * len(rows) // n_batches, (number + 1) * len(rows) // n_batches
            for figure, value in learner.step(batch(*bounds), done()).items():
                position.sums[figure] = position.sums.get(figure, 0) + value
            position.step += 1
            position.seconds = clock.now() - began
            if budget.seconds:  # every rank must stop at the same step
                position.seconds = ranks.broadcast(position.seconds)
            if number + 1 == n_batches or done() >= 1:
                means = {name: float(total) / (number + 1) for name, total in position.sums.items()}
                figures, position.stopped = learner.review()
                position.history.append({"epoch": epoch + 1, "seconds": position.seconds, **means, **figures})
                position.sums = {}
                note = ", ".join([f"epoch {epoch + 1}", *(f"{name} {value:.5g}" for name, value in figures.items())])
            update(min(done(), 1), note)
            stop_if_abandoned()
            now = clock.now()
            if store and store.is_due(now >= next_save):
                position.sums = {name: float(total) for name, total in position.sums.items()}
                store.save(position.step, asdict(position), learner.state())
                next_save = clock.now() + max(CHECKPOINT_SECONDS, (clock.now() - now) / CHECKPOINT_SHARE)
    return learner, position.history
