"""Where training gets its batches: shuffled rows that are stored, or a stream of rows that are not."""

from collections.abc import Callable
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np

from fewbits.io.rows import Rows, rows_digest

type Array = Any  # a NumPy array or a PyTorch tensor: they share their operators, but no type
Batch = tuple[Array, Array | None]  # inputs and targets; None where the inputs are their own targets
LONGEST_SHUFFLE = 2**22


class Stream:
    """Rows that are too many to store. `sample` is some that are stored, and `key` names them all."""

    shape: tuple[int, int]  # of the inputs
    sample: Rows
    sample_targets: Rows | None = None
    key: str

    def __len__(self) -> int:
        return self.shape[0]

    def shuffled(self, seed: int, epoch: int) -> Callable[[int, int], Batch]:
        """A function giving rows start to stop of a shuffle, which is quick when they are asked for in order.

        They may be of any float type, and on any device: they are not brought to the host.
        """
        raise NotImplementedError


def shuffled_indices(n_rows: int, seed: int, epoch: int) -> Callable[[int, int], np.ndarray]:
    """A function giving places start to stop of a shuffle. Huge inputs go in short runs, which disks read faster."""
    run = ceil(n_rows / LONGEST_SHUFFLE)
    order = np.random.default_rng([seed, epoch]).permutation(ceil(n_rows / run))
    last_run = int(np.argmax(order))
    lacking = len(order) * run - n_rows  # from the last run

    def indices(start: int, stop: int) -> np.ndarray:
        places = np.arange(start, stop)
        places += lacking * (places >= (last_run + 1) * run - lacking)
        return np.sort(order[places // run] * run + places % run)

    return indices


class StoredRows(Stream):
    """Inputs, and perhaps targets, in memory or on disk. They are taken to be finite.

    A `key` spares reading them all for a digest.
    """

    def __init__(self, inputs: Rows, targets: Rows | None = None, key: str | None = None) -> None:
        self.sample, self.sample_targets, self.shape = inputs, targets, inputs.shape
        if key is not None:
            self.key = key

    @cached_property
    def key(self) -> str:  # type: ignore[override]
        return " ".join(rows_digest(rows) for rows in (self.sample, self.sample_targets) if rows is not None)

    def shuffled(self, seed: int, epoch: int) -> Callable[[int, int], Batch]:
        indices = shuffled_indices(len(self), seed, epoch)
        return lambda start, stop: rows_at(self.sample, self.sample_targets, indices(start, stop))


def rows_at(inputs: Rows, targets: Rows | None, indices: np.ndarray) -> Batch:
    return inputs[indices], None if targets is None else targets[indices]


def sample_batch(inputs: Rows, targets: Rows | None, most: int, generator: np.random.Generator) -> Batch:
    chosen = generator.choice(len(inputs), min(most, len(inputs)), replace=False)
    return rows_at(inputs, targets, np.sort(chosen))
