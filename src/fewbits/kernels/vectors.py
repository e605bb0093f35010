"""Small vector operations for other kernels, in forms that LLVM vectorises."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fewbits.kernels.jit import helper
from fewbits.kernels.lanes import Intrinsic, splat

MASK_LANES = 64
Scalar = float | np.floating


@helper
def dot(a: np.ndarray, b: np.ndarray) -> float:
    total = a.dtype.type(0)
    for c in range(a.size):
        total += a[c] * b[c]
    return total


@helper
def add_scaled(target: np.ndarray, weight: Scalar, source: np.ndarray) -> None:
    for c in range(target.size):
        target[c] += weight * source[c]


@helper
def set_scaled(target: np.ndarray, weight: Scalar, source: np.ndarray) -> None:
    for c in range(target.size):
        target[c] = weight * source[c]


@helper
def rescale(target: np.ndarray, weight: Scalar) -> None:
    """set_scaled in place. Given the same array twice, that one would fall back to scalar code."""
    for c in range(target.size):
        target[c] *= weight


@helper
def fill(target: np.ndarray, value: Scalar) -> None:
    for c in range(target.size):
        target[c] = value


@helper
def add_rows(target: np.ndarray, matrix: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> None:
    """target += weights @ matrix[rows], four rows to a pass."""
    whole = rows.size - rows.size % 4
    for t in range(0, whole, 4):
        a, b, c, d = matrix[rows[t]], matrix[rows[t + 1]], matrix[rows[t + 2]], matrix[rows[t + 3]]
        wa, wb, wc, wd = weights[t], weights[t + 1], weights[t + 2], weights[t + 3]
        for j in range(target.size):
            target[j] += wa * a[j] + wb * b[j] + wc * c[j] + wd * d[j]
    for t in range(whole, rows.size):
        add_scaled(target, weights[t], matrix[rows[t]])


@helper
def dot_rows(out: np.ndarray, matrix: np.ndarray, rows: np.ndarray, vector: np.ndarray) -> None:
    """out = matrix[rows] @ vector, four rows to a pass."""
    last = rows.size - 1
    for t in range(0, rows.size, 4):
        # The last row is repeated to fill a pass, so that a row's sum does not depend on its place.
        t1, t2, t3 = min(t + 1, last), min(t + 2, last), min(t + 3, last)
        a, b, c, d = matrix[rows[t]], matrix[rows[t1]], matrix[rows[t2]], matrix[rows[t3]]
        sa = sb = sc = sd = out.dtype.type(0)
        for j in range(vector.size):
            sa += a[j] * vector[j]
            sb += b[j] * vector[j]
            sc += c[j] * vector[j]
            sd += d[j] * vector[j]
        out[t], out[t1], out[t2], out[t3] = sa, sb, sc, sd


def vector_pointer(builder: ir.IRBuilder, data: ir.Value, offset: ir.Value, lanes: int) -> ir.Value:
    """LLVM: the address of `lanes` elements from data[offset]."""
    return builder.bitcast(builder.gep(data, [offset]), ir.VectorType(data.type.pointee, lanes).as_pointer())


@intrinsic
def mask_above(typing: object, values: types.Array, start: types.Type, floor: types.Type) -> Intrinsic:
    """Bit j says that values[start + j] > floor, for MASK_LANES values."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        data = context.make_array(values)(context, builder, arguments[0]).data
        lanes = builder.load(vector_pointer(builder, data, arguments[1], MASK_LANES), align=4)
        above = builder.fcmp_ordered(">", lanes, splat(builder, arguments[2], MASK_LANES))
        return builder.bitcast(above, ir.IntType(MASK_LANES))

    return types.int64(values, types.intp, values.dtype), generate
