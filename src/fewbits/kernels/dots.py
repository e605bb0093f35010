"""The dot products of one vector with eight rows at once, which share each load of it."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fewbits.kernels.jit import helper
from fewbits.kernels.lanes import REGISTER, Intrinsic, Lanes, load_some, relu, some_zeros

N_DOTS = 8
DOT_WIDTH = max(REGISTER, N_DOTS)


def _pick(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, places: range) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), len(places)), list(places)))


@intrinsic
def _sums(typing: object, vectors: types.UniTuple) -> Intrinsic:
    """Lane r is the sum of vectors[r]. Adding neighbours in pairs of vectors takes a third of the shuffles."""

    def generate(
        _: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        parts = [builder.extract_value(arguments[0], r) for r in range(len(vectors))]
        while len(parts) > 1 or parts[0].type.count > len(vectors):
            size = parts[0].type.count
            pairs, total = (zip(parts[::2], parts[1::2]), 2 * size) if len(parts) > 1 else ([parts * 2], size)
            parts = [
                builder.fadd(_pick(builder, a, b, range(0, total, 2)), _pick(builder, a, b, range(1, total, 2)))
                for a, b in pairs
            ]
        return parts[0]

    return Lanes(vectors.dtype.dtype, len(vectors))(vectors), generate


@intrinsic
def _opaque(typing: object, value: types.Integer) -> Intrinsic:
    """The same value, of which LLVM now knows nothing."""

    def generate(
        _: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        kind = arguments[0].type
        return builder.asm(ir.FunctionType(kind, [kind]), "", "=r,0", arguments, side_effect=False)

    return value(value), generate


@helper
def _load_part(rows: np.ndarray, i: int, j: int, rectify: bool) -> Lanes:
    values = load_some(rows, (i, j), DOT_WIDTH)
    return relu(values) if rectify else values


@helper
def row_dots(rows: np.ndarray, top: int, vectors: np.ndarray, v: int, start: int, stop: int, rectify: bool) -> Lanes:
    """Lane r is rows[top + r] · vectors[v], or with `rectify` relu(rows[top + r]) · vectors[v].

    Columns start to stop are rounded outwards to whole registers. Rows past the end repeat the last.
    """
    last = len(rows) - 1
    r1, r2, r3, r4 = min(top + 1, last), min(top + 2, last), min(top + 3, last), min(top + 4, last)
    r5, r6, r7 = min(top + 5, last), min(top + 6, last), min(top + 7, last)
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = some_zeros(rows, DOT_WIDTH)
    j = start // DOT_WIDTH * DOT_WIDTH
    while j < stop:
        part = load_some(vectors, (v, j), DOT_WIDTH)
        s0 = s0 + part * _load_part(rows, top, j, rectify)
        s1 = s1 + part * _load_part(rows, r1, j, rectify)
        s2 = s2 + part * _load_part(rows, r2, j, rectify)
        s3 = s3 + part * _load_part(rows, r3, j, rectify)
        s4 = s4 + part * _load_part(rows, r4, j, rectify)
        s5 = s5 + part * _load_part(rows, r5, j, rectify)
        s6 = s6 + part * _load_part(rows, r6, j, rectify)
        s7 = s7 + part * _load_part(rows, r7, j, rectify)
        j = _opaque(j + DOT_WIDTH)  # or else the loop is unrolled, and its sums no longer fit AVX2's registers
    return _sums((s0, s1, s2, s3, s4, s5, s6, s7))
