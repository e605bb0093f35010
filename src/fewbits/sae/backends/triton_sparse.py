"""Products with sparse codes, and Adam for the features that fired. Every sum has a fixed order, so results repeat."""

# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewbits.kernels.adam import BETA1, BETA2, EPSILON
from fewbits.sae.backends.triton_launch import launch

CHUNK = 64  # a frequent feature's entries are summed in chunks of this many, side by side


class Tile(NamedTuple):
    """What a program reads at a time."""

    entries: int
    columns: int
    warps: int


DECODE_TILE = Tile(8, 128, 1)
PRODUCT_TILE = Tile(16, 128, 4)
ADAM_TILE = Tile(4, 256, 2)
WHOLE_ROW_ENTRIES, WHOLE_ROW_COLUMNS_PER_WARP = 2, 256


class ByFeature(NamedTuple):
    """A code's entries, sorted by feature. Padding comes last, with the feature n_features."""

    starts: Tensor  # (features + 1,)
    features: Tensor  # (entries,)
    order: Tensor  # (entries,): each one's place in the code


@triton.jit
def _rows_of(matrix, rows, wanted, columns, WIDTH: tl.constexpr):
    places = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return tl.load(matrix + places, wanted[:, None] & (columns < WIDTH)[None, :], 0.0)


@triton.jit
def _add_rows(total, matrix, rows, weights, start, stop, columns, WIDTH: tl.constexpr, ENTRIES: tl.constexpr):
    """total + Σ weights[e] · matrix[rows[e], columns], for e from start to stop."""
    for first in range(start, stop, ENTRIES):
        entries = first + tl.arange(0, ENTRIES)
        weight = tl.load(weights + entries, entries < stop, 0.0)
        row = tl.load(rows + entries, entries < stop, 0)
        total += tl.sum(weight[:, None] * _rows_of(matrix, row, weight != 0, columns, WIDTH), 0)
    return total


@triton.jit
def _decode(out, starts, indices, values, decoder, WIDTH: tl.constexpr, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.load(starts + row), tl.load(starts + row + 1)
    total = tl.load(out + row * WIDTH + columns, columns < WIDTH, 0.0)
    total = _add_rows(total, decoder, indices, values, start, stop, columns, WIDTH, ENTRIES)
    tl.store(out + row * WIDTH + columns, total, columns < WIDTH)


@triton.jit(do_not_specialize=["n_entries", "n_features"])
def _sampled_product(
    out, features, order, rows, left, matrix, n_entries, n_features, WIDTH: tl.constexpr, ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    entries = tl.program_id(0) * ENTRIES + tl.arange(0, ENTRIES)
    inside = entries < n_entries
    feature = tl.load(features + entries, inside, n_features)
    row = tl.load(rows + entries, inside, 0)
    total = tl.zeros([ENTRIES, COLUMNS], tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        atoms = _rows_of(matrix, feature, feature < n_features, columns, WIDTH)
        total += atoms * _rows_of(left, row, feature < n_features, columns, WIDTH)
    tl.store(out + tl.load(order + entries, inside, 0), tl.sum(total, 1), inside)


@triton.jit
def _feature_sums(out, starts, order, per_entry, ENTRIES: tl.constexpr):
    feature = tl.program_id(0)
    stop = tl.load(starts + feature + 1)
    total = tl.zeros([ENTRIES], tl.float32)
    for first in range(tl.load(starts + feature), stop, ENTRIES):
        entries = first + tl.arange(0, ENTRIES)
        places = tl.load(order + entries, entries < stop, 0)
        total += tl.load(per_entry + places, entries < stop, 0.0)
    tl.store(out + feature, tl.sum(total))


@triton.jit(do_not_specialize=["n_features"])
def _chunk_sums(
    sums, features, rows, weights, source, n_features, WIDTH: tl.constexpr, CHUNK: tl.constexpr,
    ENTRIES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The gradient from each chunk of entries that lies wholly within one feature."""
    chunk = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start = chunk * CHUNK
    feature = tl.load(features + start)
    if (feature == tl.load(features + start + CHUNK - 1)) & (feature < n_features):
        total = tl.zeros([COLUMNS], tl.float32)
        total = _add_rows(total, source, rows, weights, start, start + CHUNK, columns, WIDTH, ENTRIES)
        tl.store(sums + chunk * WIDTH + columns, total, columns < WIDTH)


@triton.jit
def _adam(
    matrix, rounded, means, squares, rates, starts, rows, weights, source, sums, beta1, beta2, epsilon,
    STRIDE: tl.constexpr, UNIT: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """One feature's gradient and Adam step. The gradient is never written, and a silent feature is never read."""
    n_tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    feature = (tl.program_id(0) // n_tiles).to(tl.int64)
    columns = tl.program_id(0) % n_tiles * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    rate = tl.load(rates + feature)
    start, stop = tl.load(starts + feature), tl.load(starts + feature + 1)
    if rate > 0:
        places, moments = feature * WIDTH + columns, feature * STRIDE + columns
        weight = tl.load(matrix + places, inside, 0.0, eviction_policy="evict_first")
        mean = tl.load(means + moments, inside, 0.0, eviction_policy="evict_first")
        square = tl.load(squares + moments, inside, 0.0, eviction_policy="evict_first")

        first_chunk, last_chunk = tl.cdiv(start, CHUNK), stop // CHUNK
        gradient = tl.zeros([COLUMNS], tl.float32)
        if first_chunk < last_chunk:
            gradient = _add_rows(gradient, source, rows, weights, start, first_chunk * CHUNK, columns, WIDTH, ENTRIES)
            for first in range(first_chunk, last_chunk, ENTRIES):
                chunks = first + tl.arange(0, ENTRIES)
                gradient += tl.sum(_rows_of(sums, chunks, chunks < last_chunk, columns, WIDTH), 0)
            start = last_chunk * CHUNK
        gradient = _add_rows(gradient, source, rows, weights, start, stop, columns, WIDTH, ENTRIES)

        if UNIT:
            gradient -= tl.sum(gradient * weight) * weight
        mean += (gradient - mean) * (1 - beta1)
        square += (gradient * gradient - square) * (1 - beta2)
        weight -= rate * mean / (tl.sqrt(square) + epsilon)
        tl.store(means + moments, mean, inside, eviction_policy="evict_first")
        tl.store(squares + moments, square, inside, eviction_policy="evict_first")
        if UNIT:
            weight /= tl.maximum(tl.sqrt(tl.sum(weight * weight)), 1e-30)
        tl.store(matrix + places, weight, inside, eviction_policy="evict_first")
        if rounded is not None:
            tl.store(rounded + places, weight.to(tl.bfloat16), inside)


def decode(starts: Tensor, indices: Tensor, values: Tensor, decoder: Tensor, out: Tensor) -> None:
    """out += codes @ decoder. It goes through a few columns at a time, so that their part of the decoder is cached."""
    n_rows, width = out.shape
    entries, columns, warps = DECODE_TILE
    grid = n_rows, triton.cdiv(width, columns)
    launch(_decode, grid, out, starts, indices, values, decoder, width, entries, columns, warps=warps)


def sampled_product(layout: ByFeature, rows: Tensor, left: Tensor, matrix: Tensor) -> Tensor:
    """The entries of left @ matrix.T that the code has. `rows` is in the layout's order, which reads `matrix` once."""
    out = left.new_empty(len(rows))
    entries, columns, warps = PRODUCT_TILE
    arrays = out, layout.features, layout.order, rows, left, matrix
    grid = triton.cdiv(len(out), entries)
    launch(_sampled_product, grid, *arrays, len(out), *matrix.shape, entries, columns, warps=warps)
    return out


def feature_sums(layout: ByFeature, per_entry: Tensor) -> Tensor:
    out = per_entry.new_empty(len(layout.starts) - 1)
    launch(_feature_sums, len(out), out, layout.starts, layout.order, per_entry, 256, warps=1)
    return out


def _whole_row_tile(width: int) -> Tile:
    columns = triton.next_power_of_2(width)
    return Tile(WHOLE_ROW_ENTRIES, columns, min(max(columns // WHOLE_ROW_COLUMNS_PER_WARP, 1), 16))


def adam(
    layout: ByFeature,
    rows: Tensor,
    weights: Tensor,
    source: Tensor,
    matrix: Tensor,
    moments: Tensor,
    rates: Tensor,
    unit: bool,
    rounded: Tensor | None,
) -> None:
    """Step each row of `matrix` that has a rate. Its gradient is Σ weights[e] · source[rows[e]] over its entries.

    `rows` and `weights` are in the layout's order, and `moments` is (features, 2, width). With `unit`, rows stay of
    length 1. `rounded` is a bfloat16 copy of the matrix, which is kept equal to it.
    """
    n_features, width = matrix.shape
    n_chunks = len(rows) // CHUNK
    sums = torch.empty(n_chunks + 1, width, device=source.device)
    entries, columns, warps = DECODE_TILE
    grid = n_chunks, triton.cdiv(width, columns)
    arrays = sums, layout.features, rows, weights, source
    launch(_chunk_sums, grid, *arrays, n_features, width, CHUNK, entries, columns, warps=warps)

    entries, columns, warps = _whole_row_tile(width) if unit else ADAM_TILE
    state = matrix, rounded, moments[:, 0], moments[:, 1], rates
    gradient = layout.starts, rows, weights, source, sums
    shapes = moments.stride(0), unit, width, CHUNK, entries, columns
    n_programs = n_features * triton.cdiv(width, columns)
    launch(_adam, n_programs, *state, *gradient, BETA1, BETA2, EPSILON, *shapes, warps=warps)
