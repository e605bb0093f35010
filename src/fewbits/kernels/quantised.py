"""x @ weights.T in 8-bit integers: two to four times float32's speed, and close enough to draw up a shortlist."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.lanes import CPU_FEATURES, Intrinsic, aligned_zeros, call, splat
from fewbits.kernels.vectors import vector_pointer

SUPPORTED = "+avx2" in CPU_FEATURES
_VNNI = "+avx512vnni" in CPU_FEATURES
# A tile of TILE_ROWS x PANEL sums stays in registers.
LANES, TILE_ROWS, TILE_VECTORS = (16, 6, 4) if "+avx512bw" in CPU_FEATURES else (8, 4, 2)
PANEL = LANES * TILE_VECTORS
WEIGHT_LEVELS = 127
ROW_LEVELS = 127 if _VNNI else 63  # without VNNI, pairs of products must fit in 16 bits
ROW_OFFSET = ROW_LEVELS + 1  # the instructions take one side unsigned


class Packed(NamedTuple):
    panels: np.ndarray  # (features / PANEL, dim / 4, PANEL) int32, four weights in each
    offsets: np.ndarray  # cancels ROW_OFFSET
    steps: np.ndarray  # each feature's unit
    lengths: np.ndarray  # each feature's squared length


def empty_packed(n_features: int, dim: int) -> Packed:
    """n_features must be a multiple of PANEL."""
    panels = aligned_zeros((n_features // PANEL, ceil(dim / 4), PANEL), np.int32)
    return Packed(panels, np.zeros(n_features, np.int32), *np.zeros((2, n_features), np.float32))


def _multiply_add(builder: ir.IRBuilder, total: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """total + the dot products of the four bytes in each lane."""

    if _VNNI:
        return call(builder, "x86.avx512.vpdpbusd.512", total.type, total, unsigned, signed)
    octets, shorts = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)
    names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if LANES == 16 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    pairs = call(builder, f"x86.{names[0]}", shorts, builder.bitcast(unsigned, octets), builder.bitcast(signed, octets))
    return builder.add(total, call(builder, f"x86.{names[1]}", total.type, pairs, ir.Constant(shorts, [1] * 2 * LANES)))


@intrinsic
def _tile(typing: object, rows: types.Array, panel: types.Array, sums: types.Array) -> Intrinsic:
    """sums (TILE_ROWS, PANEL) = rows (TILE_ROWS, depth) times panel (depth, PANEL)."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        left, right, out = (context.make_array(t)(context, builder, a) for t, a in zip(signature.args, arguments))
        depth = builder.extract_value(right.shape, 0)
        number, zero = depth.type, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
        totals = [cgutils.alloca_once_value(builder, zero) for _ in range(TILE_ROWS * TILE_VECTORS)]
        with cgutils.for_range(builder, depth) as loop:
            line = builder.gep(right.data, [builder.mul(loop.index, number(PANEL))])
            places = [vector_pointer(builder, line, number(v * LANES), LANES) for v in range(TILE_VECTORS)]
            weights = [builder.load(place, align=4) for place in places]
            for r in range(TILE_ROWS):
                four = builder.load(builder.gep(left.data, [builder.add(builder.mul(depth, number(r)), loop.index)]))
                spread = splat(builder, four, LANES)
                for total, weight in zip(totals[r * TILE_VECTORS :], weights):
                    builder.store(_multiply_add(builder, builder.load(total), spread, weight), total)
        for t, total in enumerate(totals):
            builder.store(builder.load(total), vector_pointer(builder, out.data, number(t * LANES), LANES), align=4)
        return context.get_dummy_value()

    return types.none(rows, panel, sums), generate


@helper
def _quantise(
    values: np.ndarray, factors: np.ndarray, levels: int, offset: int, scaled: np.ndarray, out: np.ndarray
) -> tuple[np.float32, np.float32, np.int32]:
    """out = round(values * factors / step) + offset. Returns the step, the squared length and the sum of the levels."""
    length = np.float32(0)
    for c in range(values.size):
        scaled[c] = values[c] * factors[c]
        length += scaled[c] * scaled[c]
    bits, top = scaled.view(np.int32), np.int32(0)
    for c in range(values.size):  # a maximum over the bits vectorises; one over floats does not
        top = max(top, np.int32(bits[c] & 0x7FFFFFFF))
    step = max(np.int32(top).view(np.float32), np.float32(1e-30)) / np.float32(levels)
    inverse, total = np.float32(1) / step, np.int32(0)
    for c in range(values.size):
        level = np.int32(np.rint(scaled[c] * inverse))
        out[c] = level + offset
        total = np.int32(total + level)
    return step, length, total


@kernel
def pack(weights: np.ndarray, spread: np.ndarray, packed: Packed, first: int, last: int) -> None:
    """Quantise features first to last. `spread` is each input column's size, moved from the rows to the weights."""
    scaled, words = np.empty(weights.shape[1], np.float32), np.zeros(packed.panels.shape[1], np.int32)
    for f in range(first, last):
        step, length, total = _quantise(weights[f], spread, WEIGHT_LEVELS, 0, scaled, words.view(np.uint8))
        packed.steps[f], packed.lengths[f], packed.offsets[f] = step, length, -ROW_OFFSET * total
        panel, lane = packed.panels[f // PANEL], f % PANEL
        for c in range(words.size):
            panel[c, lane] = words[c]


@kernel
def approximate_scores(
    x: np.ndarray, inverse_spread: np.ndarray, packed: Packed, bias: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """About x @ weights.T + bias, and the standard deviation of each row's rounding errors."""
    n, n_padded = len(x), ceil(len(x) / TILE_ROWS) * TILE_ROWS
    words = np.empty((n_padded, packed.panels.shape[1]), np.int32)
    steps, noise, scaled = np.empty(n, np.float32), np.empty(n, np.float32), np.empty(x.shape[1], np.float32)
    mean_length = mean_square_step = np.float32(0)
    for f in range(bias.size):
        mean_length += packed.lengths[f] / np.float32(bias.size)
        mean_square_step += packed.steps[f] * packed.steps[f] / np.float32(bias.size)
    for i in range(n):
        steps[i], length, _ = _quantise(x[i], inverse_spread, ROW_LEVELS, ROW_OFFSET, scaled, words[i].view(np.uint8))
        noise[i] = np.sqrt((steps[i] * steps[i] * mean_length + mean_square_step * length) / 12)
    scores, sums = np.empty((n, bias.size), np.float32), np.empty((TILE_ROWS, PANEL), np.int32)
    for start in range(0, bias.size, PANEL):
        offsets, units, shifts = packed.offsets[start:], packed.steps[start:], bias[start:]
        for top in range(0, n, TILE_ROWS):
            _tile(words[top:], packed.panels[start // PANEL], sums)
            for r in range(min(TILE_ROWS, n - top)):
                out, step = scores[top + r, start:], steps[top + r]
                for j in range(PANEL):
                    out[j] = np.float32(np.int32(sums[r, j] + offsets[j])) * units[j] * step + shifts[j]
    return scores, noise
