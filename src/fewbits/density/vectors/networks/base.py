"""What the networks over vectors share: units for values, and weights laid out for the kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fewbits.density.walk import Stepper
from fewbits.kernels import heads
from fewbits.kernels.lanes import PADDING, aligned_zeros, padded
from fewbits.kernels.layers import Update, step_weights
from fewbits.runtime.threads import thread_count

Weights = Mapping[str, np.ndarray]
PART_WORK, MOST_PARTS = 2**24, 16  # rows × weights; a much smaller block is over before another thread has woken


def stride(size: int) -> int:
    """An odd multiple of the padding: rows a power of two apart would crowd into few of the cache's sets."""
    return (padded(size) // PADDING | 1) * PADDING


def layer(n_rows: int, size: int, bias: np.ndarray | None = None) -> np.ndarray:
    values = aligned_zeros((n_rows, stride(size)), np.float32)
    if bias is not None:
        values[:] = bias
    return values


@dataclass
class Matrix:
    """Row k has weights in the columns from first[k] to `columns`. `scale` is the spread of its first weights."""

    first: np.ndarray
    columns: int
    scale: float = 0.0
    is_bias: bool = False

    @classmethod
    def bias(cls, columns: int) -> "Matrix":
        return cls(np.zeros(1, np.int64), columns, is_bias=True)

    def mask(self) -> np.ndarray:
        return np.arange(self.columns) >= self.first[:, None]

    def size(self) -> int:
        return int(np.sum(self.columns - self.first))

    @cached_property
    def cuts(self) -> list[int]:
        """Where to cut the rows into MOST_PARTS blocks of equal work."""
        work = np.r_[0, np.cumsum(self.columns - self.first + PADDING)]
        return work.searchsorted(np.linspace(0, work[-1], MOST_PARTS + 1)).tolist()

    def stored(self, weights: np.ndarray, copies: int = 1) -> np.ndarray:
        """(copies, rows, stride), the first of them holding these weights."""
        state = aligned_zeros((copies, len(self.first), stride(self.columns)), np.float32)
        np.multiply(weights, self.mask(), out=state[0, :, : self.columns], casting="same_kind")
        return state


class Network:
    """Takes values in the model's order. Variable t has units offsets[t] to offsets[t + 1]: all its values but one."""

    matrices: dict[str, Matrix]
    row_size: int

    def __init__(self, n_values: np.ndarray, usual: np.ndarray) -> None:
        self.offsets, self.usual = np.r_[0, np.cumsum(n_values - 1)], usual.astype(np.int64)
        self.n_variables, self.n_units = len(n_values), int(self.offsets[-1])
        self.owners = np.repeat(np.arange(len(n_values)), n_values - 1)
        self._bounds = self.offsets.tolist()

    def logits(self, weights: Weights, units: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def stepper(self, weights: Weights, n_rows: int) -> Stepper:
        raise NotImplementedError

    def learn(self, states: Weights, values: np.ndarray, dropout: float, seed: int, updates: Any) -> float:
        """One step, in place, with updates[name] for each matrix. Returns the sum of the rows' losses."""
        raise NotImplementedError

    def loss(self, weights: Any, values: np.ndarray, own: slice, drop: Any, seed: int, like: Any) -> Any:
        """What `learn` lowers, for the rows `own`, in PyTorch. drop(x) is dropout; like(array) makes a tensor."""
        raise NotImplementedError

    @cached_property
    def n_parameters(self) -> int:
        return sum(matrix.size() for matrix in self.matrices.values())

    def units(self, values: np.ndarray) -> np.ndarray:
        units = layer(len(values), self.n_units)
        heads.set_units(units, values, self.offsets, self.usual)
        return units

    def surprise(self, weights: Weights, values: np.ndarray) -> np.ndarray:
        units = self.units(values)
        return heads.surprises(self.logits(weights, units), units, self.offsets)

    def valid_loss(self, weights: Weights, values: np.ndarray, seed: int) -> float:
        return float(self.surprise(weights, values).sum(dtype=np.float64))

    def own_units(self, t: int, values: np.ndarray) -> np.ndarray:
        """The units of variable t alone."""
        units = np.zeros((len(values), self._bounds[t + 1] - self._bounds[t]), np.float32)
        heads.set_units(units, values.reshape(-1, 1), self.offsets[t : t + 2] - self._bounds[t], self.usual[t:])
        return units

    def conditional(self, t: int, logits: np.ndarray) -> np.ndarray:
        return heads.by_value(logits, self._bounds[t], self._bounds[t + 1], self.usual[t])

    def n_parts(self, n_rows: int) -> int:
        """Into how many blocks to cut a step: a power of two. The weights do not depend on it."""
        return min(
            MOST_PARTS,
            1 << (thread_count() - 1).bit_length(),
            1 << int(n_rows * self.n_parameters // PART_WORK).bit_length(),
        )

    def step_bias(self, states: Weights, name: str, errors: np.ndarray, update: Update) -> None:
        bias = self.matrices[name]
        step_weights(
            states[name], np.ones((len(errors), 1), np.float32), errors, bias.first, bias.columns, 0, 1, update
        )

    def tensor_surprise(self, logits: Any, units: Any, like: Any) -> Any:
        """`heads.surprises` in PyTorch."""
        sizes = np.diff(self.offsets)
        slots = np.arange(sizes.max() + 1)
        # Past the real units there is a column for the usual value, and one for values that a variable lacks.
        places = np.where(
            slots < sizes[:, None], self.offsets[:-1, None] + slots, self.n_units + (slots > sizes[:, None])
        )
        extended = logits.new_zeros((2, len(logits), self.n_units + 2))
        extended[0, :, :-2], extended[0, :, -1], extended[1, :, :-2] = logits, -1e30, logits * units
        every, chosen = extended[:, :, like(places)]
        return every.logsumexp(-1) - chosen.sum(-1)
