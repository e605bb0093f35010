"""Choosing the largest of a batch's bfloat16 scores, exactly, with one pass over them.

1. The pass writes the maximum of each group of neighbouring scores.
2. A row's k largest scores lie in its k groups with the largest maxima, and its positive scores lie in the groups with
   a positive maximum. Only those groups are read again.

Scores are compared as integer keys, so that a cut is found in 16 rounds of bisection, or from a histogram.
Ties go to the earlier row and feature, and each row's features come out in ascending order.
"""

# Triton gives annotations a meaning of its own, so kernels have none but constexpr.
# mypy: allow-untyped-defs

from math import sqrt

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewbits.sae.backends.triton_launch import launch

MOST_KEYS = 2**15  # that one program holds in registers
POSITIVE_KEYS = 2**15
THRESHOLD_GROUP = 16  # scores: one 32-byte sector of memory
LISTED_GROUPS = 32  # read at a time


@triton.jit
def _keys(bits, mask):
    """Integers in the order of the floats whose bits these are. A masked place gets the lowest."""
    signed = tl.load(bits, mask, -1).to(tl.int32)
    return signed ^ ((signed >> 15) & 0x7FFF)


@triton.jit
def _listed_keys(row_scores, row_groups, first, n_listed, M: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr):
    """The keys and features of TILE of a row's listed groups, flat."""
    places = first + tl.arange(0, TILE)
    groups = tl.load(row_groups + places, places < n_listed, 0).to(tl.int32)
    features = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    keys = _keys(row_scores + features, (places < n_listed)[:, None] & (features < M))
    return tl.reshape(keys, [TILE * GROUP]), tl.reshape(features, [TILE * GROUP])


@triton.jit
def _count(mask):
    return tl.sum(mask.to(tl.int32))


@triton.jit
def _append(out, items, mask):
    tl.store(out + tl.cumsum(mask.to(tl.int32)) - 1, items, mask)


@triton.jit
def _passing(keys, cut, n_ties):
    """The keys above the cut, and the first n_ties that equal it."""
    return (keys > cut) | ((keys == cut) & (tl.cumsum((keys == cut).to(tl.int32)) <= n_ties))


@triton.jit
def _store_largest(out, keys, items, count):
    cut = tl.full([], -0x8000, tl.int32)
    for bit in range(16):
        trial = cut + (0x8000 >> bit)
        cut = tl.where(_count(keys >= trial) >= count, trial, cut)
    _append(out, items, _passing(keys, cut, count - _count(keys > cut)))


@triton.jit
def _group_maxima(maxima, scores, M: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr):
    n_groups: tl.constexpr = (M + GROUP - 1) // GROUP
    n_tiles: tl.constexpr = (n_groups + TILE - 1) // TILE
    row = (tl.program_id(0) // n_tiles).to(tl.int64)
    groups = tl.program_id(0) % n_tiles * TILE + tl.arange(0, TILE)
    features = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    keys = _keys(scores + row * M + features, features < M)
    tl.store(maxima + row * n_groups + groups, tl.max(keys, 1), groups < n_groups)


@triton.jit
def _largest_groups(listed, maxima, N_LISTED: tl.constexpr, N_GROUPS: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, TILE)
    keys = tl.load(maxima + row * N_GROUPS + groups, groups < N_GROUPS, -0x8000).to(tl.int32)
    _store_largest(listed + row * N_LISTED, keys, groups, N_LISTED)


@triton.jit
def _largest_scores(
    out, scores, listed, K: tl.constexpr, N_LISTED: tl.constexpr, M: tl.constexpr, GROUP: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    keys, features = _listed_keys(scores + row * M, listed + row * N_LISTED, 0, N_LISTED, M, GROUP, TILE)
    _store_largest(out + row * K, keys, features, K)


@triton.jit
def _positive_groups(listed, n_listed, maxima, N_GROUPS: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    count = tl.zeros([], tl.int32)
    for first in range(0, N_GROUPS, TILE):
        groups = first + tl.arange(0, TILE)
        positive = tl.load(maxima + row * N_GROUPS + groups, groups < N_GROUPS, 0) > 0
        _append(listed + row * N_GROUPS + count, groups, positive)
        count += _count(positive)
    tl.store(n_listed + row, count)


@triton.jit
def _histogram(histogram, scores, listed, n_listed, M: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    row_groups = listed + row * tl.cdiv(M, GROUP)
    count = tl.load(n_listed + row)
    for first in range(0, count, TILE):
        keys, _ = _listed_keys(scores + row * M, row_groups, first, count, M, GROUP, TILE)
        tl.atomic_add(histogram + keys, 1, keys > 0, sem="relaxed")  # sums of integers repeat in any order


@triton.jit
def _count_at_cut(
    above, tied, cut, scores, listed, n_listed, M: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    row_groups = listed + row * tl.cdiv(M, GROUP)
    count = tl.load(n_listed + row)
    cut_key = tl.load(cut).to(tl.int32)
    n_above, n_tied = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for first in range(0, count, TILE):
        keys, _ = _listed_keys(scores + row * M, row_groups, first, count, M, GROUP, TILE)
        n_above += _count(keys > cut_key)
        n_tied += _count((keys == cut_key) & (keys > 0))
    tl.store(above + row, n_above)
    tl.store(tied + row, n_tied)


@triton.jit
def _write_passing(
    out, starts, ties, cut, scores, listed, n_listed, M: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    row_groups = listed + row * tl.cdiv(M, GROUP)
    count = tl.load(n_listed + row)
    cut_key = tl.load(cut).to(tl.int32)
    place = tl.load(starts + row)
    n_ties = tl.load(ties + row).to(tl.int32)
    for first in range(0, count, TILE):
        keys, features = _listed_keys(scores + row * M, row_groups, first, count, M, GROUP, TILE)
        passing = _passing(keys, cut_key, n_ties)
        _append(out + place, features, passing)
        place += _count(passing)
        n_ties -= _count(keys == cut_key)


def _maxima(bits: Tensor, group: int) -> Tensor:
    n_rows, n_features = bits.shape
    maxima = bits.new_empty(n_rows, triton.cdiv(n_features, group))
    tile = max(1, 4096 // group)
    n_programs = n_rows * triton.cdiv(maxima.shape[1], tile)
    launch(_group_maxima, n_programs, maxima, bits, n_features, group, tile, warps=4)
    return maxima


def _warps(n_keys: int) -> int:
    return min(max(n_keys // 512, 1), 16)


def _group_size(n_features: int, k: int) -> int:
    """It balances the number of groups with the number of scores in k of them."""
    return max(8, triton.next_power_of_2(int(sqrt(n_features / k / 2)) + 1))


def fits_registers(n_features: int, k: int) -> bool:
    """Whether `largest_in_rows` can take this shape."""
    group = _group_size(n_features, k)
    return max(n_features / group, k * group) <= MOST_KEYS


def largest_in_rows(scores: Tensor, out: Tensor) -> None:
    """Write to out, which is (rows, k), the features of each row's k largest scores."""
    (n_rows, n_features), k = scores.shape, out.shape[1]
    bits = scores.view(torch.int16)
    group = _group_size(n_features, k)
    maxima = _maxima(bits, group)
    n_groups = maxima.shape[1]
    n_listed = min(k, n_groups)
    listed = scores.new_empty(n_rows, n_listed, dtype=torch.int32)
    tile = triton.next_power_of_2(n_groups)
    launch(_largest_groups, n_rows, listed, maxima, n_listed, n_groups, tile, warps=_warps(tile))
    tile = triton.next_power_of_2(n_listed)
    shapes = k, n_listed, n_features, group, tile
    launch(_largest_scores, n_rows, out, bits, listed, *shapes, warps=_warps(tile * group))


def largest_positive(scores: Tensor, room: int, starts: Tensor, out: Tensor) -> None:
    """Write to out, from starts[0] on, the features of the positive scores, or of the `room` largest of them.

    starts[1:] gets the place where each row ends.
    """
    n_rows, n_features = scores.shape
    bits = scores.view(torch.int16)
    maxima = _maxima(bits, THRESHOLD_GROUP)
    listed = torch.empty_like(maxima, dtype=torch.int32)
    n_listed, above, tied = (listed.new_empty(n_rows) for _ in range(3))
    launch(_positive_groups, n_rows, listed, n_listed, maxima, maxima.shape[1], 512, warps=1)
    listing = bits, listed, n_listed, n_features, THRESHOLD_GROUP, LISTED_GROUPS

    histogram = listed.new_zeros(POSITIVE_KEYS)
    launch(_histogram, n_rows, histogram, *listing, warps=2)
    at_most = histogram.cumsum(0)
    cut = (at_most[-1] - at_most > room).sum()  # the lowest key that has no more than `room` above it

    launch(_count_at_cut, n_rows, above, tied, cut, *listing, warps=2)
    earlier_ties = tied.cumsum(0) - tied
    ties = (room - above.sum() - earlier_ties).clamp(min=0).minimum(tied)
    starts[1:] = starts[0] + (above + ties).cumsum(0)
    launch(_write_passing, n_rows, out, starts, ties, cut, *listing, warps=2)
