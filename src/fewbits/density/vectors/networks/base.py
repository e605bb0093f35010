"""What the networks over vectors share: one-hot units for values, and weights laid out for the kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from fewbits.density.walk import Stepper
from fewbits.kernels import heads
from fewbits.kernels.lanes import PADDING, aligned_empty, aligned_zeros, padded
from fewbits.kernels.layers import Update, sparse_step
from fewbits.runtime.threads import thread_count

if TYPE_CHECKING:
    from torch import Tensor

Weights = Mapping[str, np.ndarray]
MAX_PARTS = 16
PART_WORK = 2**24  # rows × weights; a much smaller block is over before another thread has woken


def _stride(size: int) -> int:
    """An odd multiple of the padding: rows a power of two apart would crowd into few of the cache's sets."""
    return (padded(size) // PADDING | 1) * PADDING


def empty_layer(n_rows: int, size: int) -> np.ndarray:
    return aligned_empty((n_rows, _stride(size)), np.float32)


def new_layer(n_rows: int, size: int, bias: np.ndarray | None = None) -> np.ndarray:
    values = empty_layer(n_rows, size)
    values[:] = 0 if bias is None else bias
    return values


@dataclass
class Staircase:
    """The shape of a masked matrix: row k has weights in the columns from first[k] on."""

    first: np.ndarray
    n_columns: int
    init_scale: float = 0.0
    is_bias: bool = False

    @classmethod
    def bias(cls, n_columns: int) -> Self:
        return cls(np.zeros(1, np.int64), n_columns, is_bias=True)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.first), self.n_columns

    @property
    def n_weights(self) -> int:
        return int(np.sum(self.n_columns - self.first))

    def mask(self) -> np.ndarray:
        return np.arange(self.n_columns) >= self.first[:, None]

    @cached_property
    def part_bounds(self) -> list[int]:
        """Where to cut the rows into MAX_PARTS blocks of equal work."""
        work = np.r_[0, np.cumsum(self.n_columns - self.first + PADDING)]
        return work.searchsorted(np.linspace(0, work[-1], MAX_PARTS + 1)).tolist()

    def allocate(self, weights: np.ndarray, copies: int = 1) -> np.ndarray:
        """Padded memory of (copies, rows, stride), the first of them holding these weights."""
        state = aligned_zeros((copies, len(self.first), _stride(self.n_columns)), np.float32)
        np.multiply(weights, self.mask(), out=state[0, :, : self.n_columns], casting="same_kind")
        return state


@dataclass(frozen=True)
class Step:
    """One step of training. `values` is the batch, in the model's order."""

    values: np.ndarray
    dropout: float
    seed: int
    weight_update: Update
    bias_update: Update


@dataclass(frozen=True)
class TorchContext:
    """What a network's loss needs in PyTorch: this rank's rows of the batch, and functions for its device."""

    rows: slice
    tensor: Callable[[np.ndarray], "Tensor"]
    dropout: Callable[["Tensor"], "Tensor"]


class Network:
    """Takes values in the model's order. Variable t has units offsets[t] to offsets[t + 1]: all its values but one."""

    matrices: dict[str, Staircase]
    row_size: int

    def __init__(self, n_values: np.ndarray, reference: np.ndarray) -> None:
        self.reference = reference.astype(np.int64)
        self.offsets = np.r_[0, np.cumsum(n_values - 1)]
        self.n_variables = len(n_values)
        self.n_units = int(self.offsets[-1])
        self.unit_variables = np.repeat(np.arange(self.n_variables), n_values - 1)
        self._bounds = self.offsets.tolist()  # steppers index a list faster

    def logits(self, weights: Weights, units: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def stepper(self, weights: Weights, n_rows: int) -> Stepper:
        raise NotImplementedError

    def train_step(self, states: Weights, step: Step) -> float:
        """Change each matrix's state in place, as `layers.adam_step` lays it out. Returns the sum of the losses."""
        raise NotImplementedError

    def torch_loss(self, weights: Mapping[str, "Tensor"], step: Step, context: TorchContext) -> "Tensor":
        """What `train_step` lowers, for other devices and for several ranks."""
        raise NotImplementedError

    @cached_property
    def n_parameters(self) -> int:
        return sum(matrix.n_weights for matrix in self.matrices.values())

    def one_hot(self, values: np.ndarray) -> np.ndarray:
        units = new_layer(len(values), self.n_units)
        heads.one_hot(units, values, self.offsets, self.reference)
        return units

    def surprise(self, weights: Weights, values: np.ndarray) -> np.ndarray:
        units = self.one_hot(values)
        return heads.cross_entropy(self.logits(weights, units), units, self.offsets)

    def valid_loss(self, weights: Weights, values: np.ndarray, seed: int) -> float:
        return float(self.surprise(weights, values).sum(dtype=np.float64))

    def variable_one_hot(self, t: int, values: np.ndarray) -> np.ndarray:
        """The units of variable t alone."""
        low, high = self._bounds[t : t + 2]
        units = np.zeros((len(values), high - low), np.float32)
        heads.one_hot(units, values.reshape(-1, 1), self.offsets[t : t + 2] - low, self.reference[t:])
        return units

    def value_logits(self, t: int, logits: np.ndarray) -> np.ndarray:
        """A logit for every value of variable t, from those of all the units."""
        return heads.value_logits(logits, self._bounds[t], self._bounds[t + 1], self.reference[t])

    def n_parts(self, n_rows: int) -> int:
        """Into how many blocks to cut a step: a power of two. The weights do not depend on it."""
        by_threads = 1 << (thread_count() - 1).bit_length()
        by_work = 1 << int(n_rows * self.n_parameters // PART_WORK).bit_length()
        return min(MAX_PARTS, by_threads, by_work)

    def step_bias(self, states: Weights, name: str, gradients: np.ndarray, update: Update) -> None:
        bias, always_on = self.matrices[name], np.ones((len(gradients), 1), np.float32)
        sparse_step(states[name], always_on, gradients, bias.first, bias.n_columns, 0, 1, update)

    def torch_cross_entropy(self, logits: "Tensor", units: "Tensor", context: TorchContext) -> "Tensor":
        """`heads.cross_entropy` in PyTorch."""
        sizes = np.diff(self.offsets)[:, None]
        slots = np.arange(sizes.max() + 1)
        # Past the real units there is a column for the reference value, and one for values that a variable lacks.
        columns = np.where(slots < sizes, self.offsets[:-1, None] + slots, self.n_units + (slots > sizes))
        extended = logits.new_zeros((2, len(logits), self.n_units + 2))
        extended[0, :, :-2] = logits
        extended[0, :, -1] = -1e30
        extended[1, :, :-2] = logits * units
        every, chosen = extended[:, :, context.tensor(columns)]
        return every.logsumexp(-1) - chosen.sum(-1)
