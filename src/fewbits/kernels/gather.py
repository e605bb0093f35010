"""Weighted sums of chosen rows, for a dictionary's step. Arrays are float32, in C order."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.lanes import LANE_BYTES, Intrinsic, call, load, store

HALF = LANE_BYTES // 4
CHUNK = 2 * HALF  # columns whose sums stay in registers
ONCE, AGAIN = 0, 2  # how soon prefetched values are wanted after their use, which decides what caches keep
LINE = 16  # values in a cache line


@intrinsic(prefer_literal=True)
def prefetch(typing: object, array: types.Array, first: types.Type, locality: types.IntegerLiteral) -> Intrinsic:
    """Ask for CHUNK values from array.flat[first] on. An address past the end does no harm."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        start = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
        read, level, data = (ir.IntType(32)(flag) for flag in (0, locality.literal_value, 1))
        for offset in range(0, CHUNK, LINE):
            line = builder.bitcast(builder.gep(start, [arguments[1].type(offset)]), ir.IntType(8).as_pointer())
            call(builder, "prefetch.p0", ir.VoidType(), line, read, level, data)
        return context.get_dummy_value()

    return types.none(array, types.intp, locality), generate


@helper
def add_chunk(target: np.ndarray, matrix: np.ndarray, rows: np.ndarray, weights: np.ndarray, first: int) -> None:
    """target += weights @ matrix[rows], in the CHUNK columns from `first` on, or in as many as are left."""
    if first + CHUNK <= target.size:
        low, high = load(target, first), load(target, first + HALF)
        for t in range(rows.size):
            low = low + load(matrix, (rows[t], first)) * weights[t]
            high = high + load(matrix, (rows[t], first + HALF)) * weights[t]
        store(target, first, low)
        store(target, first + HALF, high)
    else:
        rest = target[first:]
        for t in range(rows.size):
            row, weight = matrix[rows[t], first:], weights[t]
            for c in range(rest.size):
                rest[c] += weight * row[c]


@kernel
def decode(out: np.ndarray, starts: np.ndarray, indices: np.ndarray, values: np.ndarray, atoms: np.ndarray) -> None:
    """out += codes @ atoms."""
    for i in range(len(out)):
        features, weights = indices[starts[i] : starts[i + 1]], values[starts[i] : starts[i + 1]]
        for first in range(0, out.shape[1], CHUNK):
            add_chunk(out[i], atoms, features, weights, first)


@kernel
def normalise(out: np.ndarray, rows: np.ndarray, mean: np.ndarray, factor: np.float32) -> None:
    for i in range(len(rows)):
        for c in range(mean.size):
            out[i, c] = (rows[i, c] - mean[c]) * factor
