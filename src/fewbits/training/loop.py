"""The one loop that trains by gradient: batches, the budget, history, progress and checkpoints."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from fewbits.io.model_files import digest, load_arrays, save_arrays
from fewbits.io.outputs import Location, remove_leftovers
from fewbits.io.rows import Rows
from fewbits.runtime.errors import InputError
from fewbits.runtime.progress import progress
from fewbits.runtime.threads import serial_blas, stop_if_abandoned
from fewbits.training import ranks
from fewbits.training.streams import Stream, shuffled_indices

CHECKPOINT_SECONDS = 10.0
CHECKPOINT_SHARE = 0.03  # of the training time, at most
State = dict[str, np.ndarray]


class Learner(Protocol):
    def step(self, batch: np.ndarray, done: float) -> dict[str, float]:
        """One optimiser step, when the share `done` of the budget is spent. Returns figures for the history."""

    def review(self) -> tuple[dict[str, float], bool]:
        """After an epoch: more figures, and whether to stop."""

    def state(self) -> State:
        """All that the next step depends on."""


L = TypeVar("L", bound=Learner)


@dataclass(frozen=True)
class Budget:
    batch_size: int
    epochs: int | None  # None: until the seconds are spent, or the learner stops
    seconds: float | None


@dataclass
class Position:
    """How far a run has come."""

    seed: int
    step: int = 0
    seconds: float = 0.0
    stopped: bool = False
    sums: dict[str, float] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)


def shuffled_rows(rows: Rows | Stream, seed: int, epoch: int) -> Callable[[int, int], np.ndarray]:
    """A function giving rows start to stop of a shuffle. Huge inputs go in short runs, which disks read faster."""
    if isinstance(rows, Stream):
        batch = rows.shuffled(seed, epoch)
        return lambda start, stop: batch(start, stop)[0]
    indices = shuffled_indices(len(rows), seed, epoch)
    return lambda start, stop: rows[indices(start, stop)]


def resumed_seed(checkpoint: Location | None, seed: int) -> int:
    """The seed of the run that `checkpoint` holds, if there is one."""
    if checkpoint is None or not Path(checkpoint).exists():
        return ranks.broadcast(seed)
    return load_arrays(checkpoint)[0].get("position", {}).get("seed", seed)


def train(
    start: Callable[[int, State | None], L],
    rows: Rows | Stream,
    budget: Budget,
    seed: int,
    checkpoint: Location | None = None,
    identity: Callable[[], str] = str,
    verbose: bool = False,
) -> tuple[L, list[dict[str, float]]]:
    """Train start(seed, saved state), resuming from `checkpoint` if it exists. identity() names data and options."""
    position, state = Position(ranks.broadcast(seed)), None
    name = identity() if checkpoint is not None or ranks.size > 1 else ""
    if checkpoint is not None and Path(checkpoint).exists():
        facts, state = load_arrays(checkpoint)
        if facts.get("identity") != name:
            raise InputError(f"{checkpoint} is from training with other data or options. Delete it to start afresh.")
        position = Position(**facts["position"])
    if checkpoint is not None and ranks.is_leader():
        remove_leftovers(Path(checkpoint).parent, Path(checkpoint).name)
    ranks.require_alike(lambda: digest([name, position.seed, position.step]), "data, options or checkpoint")
    began = time.monotonic() - position.seconds
    n_batches = -(-len(rows) // budget.batch_size)

    def done() -> float:
        by_steps = position.step / (n_batches * budget.epochs) if budget.epochs else 0
        return max(position.stopped, by_steps, position.seconds / budget.seconds if budget.seconds else 0)

    with serial_blas(), progress("Training", verbose, done()) as update:
        learner, state = start(position.seed, state), None
        next_save = time.monotonic() + CHECKPOINT_SECONDS
        batch, note = None, ""
        while done() < 1:
            epoch, number = divmod(position.step, n_batches)
            if batch is None or number == 0:
                batch = shuffled_rows(rows, position.seed, epoch)
            bounds = number * len(rows) // n_batches, (number + 1) * len(rows) // n_batches
            for figure, value in learner.step(batch(*bounds), done()).items():
                position.sums[figure] = position.sums.get(figure, 0) + value
            position.step += 1
            position.seconds = time.monotonic() - began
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
            if checkpoint is not None and ranks.is_leader() and (now := time.monotonic()) >= next_save:
                position.sums = {name: float(total) for name, total in position.sums.items()}
                save_arrays(checkpoint, {"identity": name, "position": asdict(position)}, learner.state())
                next_save = time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - now) / CHECKPOINT_SHARE)
    return learner, position.history
