"""x @ weights.T in 8-bit integers: about four times float32's speed, and close enough to draw up a shortlist.

Without VNNI, products are summed in 16 bits, a chunk of columns at a time. Each chunk of a row or of a feature is
kept short enough that, by the Cauchy–Schwarz inequality, its sum fits. Overflow on the way to that sum cancels out.
"""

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
from fewbits.kernels.lanes import CPU_FEATURES, Intrinsic, aligned_zeros, call, load_some, splat, store, to_float
from fewbits.kernels.vectors import dot, vector_pointer

SUPPORTED = "+avx2" in CPU_FEATURES
_VNNI = "+avx512vnni" in CPU_FEATURES
# A tile of TILE_ROWS x PANEL sums stays in registers.
LANES, TILE_ROWS, TILE_VECTORS = (16, 6, 4) if "+avx512bw" in CPU_FEATURES else (8, 4, 2)
PANEL = LANES * TILE_VECTORS
WEIGHT_LEVELS = 127
ROW_LEVELS = 127 if _VNNI else 63  # without VNNI, pairs of products must fit in 16 bits
ROW_OFFSET = ROW_LEVELS + 1  # the instructions take one side unsigned
CHUNK = 2**30 if _VNNI else 128  # columns
CHUNK_WORDS = CHUNK // 4
LONGEST_CHUNK = 175  # in levels: √32767, less the √128 / 2 that rounding can add


class Packed(NamedTuple):
    panels: np.ndarray  # (features / PANEL, dim / 4, PANEL) int32, four weights in each
    offsets: np.ndarray  # (features / PANEL, chunks, PANEL): each sum starts here, to cancel ROW_OFFSET
    steps: np.ndarray  # each feature's unit
    lengths: np.ndarray  # each feature's squared length


def empty_packed(n_features: int, dim: int) -> Packed:
    """n_features must be a multiple of PANEL."""
    panels = aligned_zeros((n_features // PANEL, ceil(dim / 4), PANEL), np.int32)
    offsets = aligned_zeros((n_features // PANEL, ceil(dim / CHUNK), PANEL), np.int32)
    return Packed(panels, offsets, *np.zeros((2, n_features), np.float32))


def _multiply_add(builder: ir.IRBuilder, total: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """total + the dot products of the four bytes in each lane. Without VNNI, each half of a lane sums two."""
    if _VNNI:
        return call(builder, "x86.avx512.vpdpbusd.512", total.type, total, unsigned, signed)
    octets, shorts = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)
    name = "x86.avx512.pmaddubs.w.512" if LANES == 16 else "x86.avx2.pmadd.ub.sw"
    pairs = call(builder, name, shorts, builder.bitcast(unsigned, octets), builder.bitcast(signed, octets))
    return builder.bitcast(builder.add(builder.bitcast(total, shorts), pairs), total.type)


def _widened(builder: ir.IRBuilder, total: ir.Value) -> ir.Value:
    """Each lane's sum, in 32 bits."""
    if _VNNI:
        return total
    half = ir.Constant(total.type, [16] * LANES)
    return builder.ashr(builder.add(total, builder.shl(total, half)), half)


@intrinsic
def _tile(typing: object, rows: types.Array, panel: types.Array, offsets: types.Array, sums: types.Array) -> Intrinsic:
    """sums (TILE_ROWS, PANEL) = rows (TILE_ROWS, depth) times panel (depth, PANEL), plus the chunks' offsets."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        left, right, first, out = (
            context.make_array(kind)(context, builder, value) for kind, value in zip(signature.args, arguments)
        )
        depth, n_chunks = builder.extract_value(right.shape, 0), builder.extract_value(first.shape, 0)
        number, zero = depth.type, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)

        def line(data: ir.Value, index: ir.Value) -> list[ir.Value]:
            start = builder.gep(data, [builder.mul(index, number(PANEL))])
            places = [vector_pointer(builder, start, number(v * LANES), LANES) for v in range(TILE_VECTORS)]
            return [builder.load(place, align=4) for place in places]

        totals = [cgutils.alloca_once_value(builder, zero) for _ in range(TILE_ROWS * TILE_VECTORS)]
        results = [vector_pointer(builder, out.data, number(t * LANES), LANES) for t in range(len(totals))]
        for result in results:
            builder.store(zero, result, align=4)
        with cgutils.for_range(builder, n_chunks) as chunk:
            for total, offset in zip(totals, line(first.data, chunk.index) * TILE_ROWS):
                builder.store(offset, total)
            start = builder.mul(chunk.index, number(CHUNK_WORDS))
            stop = call(builder, "smin.i64", number, builder.add(start, number(CHUNK_WORDS)), depth)
            with cgutils.for_range(builder, stop, start=start) as word:
                weights = line(right.data, word.index)
                for r in range(TILE_ROWS):
                    place = builder.gep(left.data, [builder.add(builder.mul(depth, number(r)), word.index)])
                    spread = splat(builder, builder.load(place), LANES)
                    for total, weight in zip(totals[r * TILE_VECTORS :], weights):
                        builder.store(_multiply_add(builder, builder.load(total), spread, weight), total)
            for total, result in zip(totals, results):
                so_far = builder.load(result, align=4)
                builder.store(builder.add(so_far, _widened(builder, builder.load(total))), result, align=4)
        return context.get_dummy_value()

    return types.none(rows, panel, offsets, sums), generate


@helper
def _scale(values: np.ndarray, factors: np.ndarray, levels: int, scaled: np.ndarray) -> tuple[np.float32, np.float32]:
    """scaled = values * factors. Returns the size of one level, and the squared length."""
    for c in range(values.size):
        scaled[c] = values[c] * factors[c]
    bits, top = scaled.view(np.int32), np.int32(0)
    for c in range(values.size):  # a maximum over the bits vectorises; one over floats does not
        top = max(top, np.int32(bits[c] & 0x7FFFFFFF))
    step, length = max(np.int32(top).view(np.float32), np.float32(1e-30)) / np.float32(levels), np.float32(0)
    for start in range(0, values.size, CHUNK):
        chunk = scaled[start : start + CHUNK]
        square = dot(chunk, chunk)
        length += square
        if not _VNNI:
            step = max(step, np.sqrt(square) / np.float32(LONGEST_CHUNK))
    return step, length


@helper
def _quantise(scaled: np.ndarray, step: np.float32, offset: int, out: np.ndarray) -> np.int32:
    """out = round(scaled / step) + offset. Returns the sum of the levels."""
    inverse, total = np.float32(1) / step, np.int32(0)
    for c in range(scaled.size):
        level = np.int32(np.rint(scaled[c] * inverse))
        out[c] = level + offset
        total = np.int32(total + level)
    return total


@kernel
def pack(weights: np.ndarray, spread: np.ndarray, packed: Packed, first: int, last: int) -> None:
    """Quantise features first to last. `spread` is each input column's size, moved from the rows to the weights."""
    scaled, words = np.empty(weights.shape[1], np.float32), np.zeros(packed.panels.shape[1], np.int32)
    levels = words.view(np.uint8)
    for f in range(first, last):
        packed.steps[f], packed.lengths[f] = _scale(weights[f], spread, WEIGHT_LEVELS, scaled)
        panel, offsets, lane = packed.panels[f // PANEL], packed.offsets[f // PANEL], f % PANEL
        for chunk in range(len(offsets)):
            start = chunk * CHUNK
            total = _quantise(scaled[start : start + CHUNK], packed.steps[f], 0, levels[start:])
            offsets[chunk, lane] = (-ROW_OFFSET * total) << (0 if _VNNI else 16)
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
        steps[i], length = _scale(x[i], inverse_spread, ROW_LEVELS, scaled)
        _quantise(scaled, steps[i], ROW_OFFSET, words[i].view(np.uint8))
        noise[i] = np.sqrt((steps[i] * steps[i] * mean_length + mean_square_step * length) / 12)
    scores, sums = np.empty((n, bias.size), np.float32), np.empty((TILE_ROWS, PANEL), np.int32)
    for start in range(0, bias.size, PANEL):
        panel, offsets = packed.panels[start // PANEL], packed.offsets[start // PANEL]
        units, shifts = load_some(packed.steps, start, PANEL), load_some(bias, start, PANEL)
        for top in range(0, n, TILE_ROWS):
            _tile(words[top:], panel, offsets, sums)
            for r in range(min(TILE_ROWS, n - top)):
                products = to_float(load_some(sums, (r, 0), PANEL))
                store(scores, (top + r, start), products * units * steps[top + r] + shifts)
    return scores, noise
