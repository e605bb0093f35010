"""Each row's largest scores."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.vectors import MASK_LANES, dot_rows, fill, mask_above


@helper
def _lower_bound(values: np.ndarray, rank: int) -> Any:
    """The rank-th largest of positive floats, given as bits, by bisection. Counting vectorises; sorting does not."""
    low, high = np.int32(0), np.int32(0x7F800000)
    while high - low > 1:
        middle, count = np.int32(low + (high - low) // 2), np.int32(0)
        for j in range(values.size):
            count = np.int32(count + np.int32(values[j] >= middle))
        if count == rank:
            return middle
        low, high = (middle, high) if count > rank else (low, middle)
    return low


@kernel
def select(
    scores: np.ndarray,
    limit: int,
    slack: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's count, indices and values of its positive scores, at most the `limit` largest.

    scores is padded with -inf to a multiple of MASK_LANES. Where slack is positive they are approximate: any within
    it of being chosen are computed again, as x @ weights.T + bias.
    """
    n, width = scores.shape
    counts, indices, values = np.empty(n, np.int64), np.empty(n * limit, np.int32), np.empty(n * limit, np.float32)
    shortlist, exact = np.empty(width, np.int32), np.empty(width, np.float32)
    peaks = np.empty(min(width, -(-8 * limit // MASK_LANES) * MASK_LANES), np.int32)
    used = 0
    for i in range(n):
        row, floor = scores[i], np.float32(0)
        if limit < len(weights):
            # The limit-th largest of some groups' maxima is a cheap floor that few others pass.
            fill(peaks, 0)
            for start in range(0, width, peaks.size):
                bits = row[start : start + peaks.size].view(np.int32)
                for j in range(bits.size):
                    peaks[j] = max(peaks[j], bits[j])
            floor = np.int32(max(_lower_bound(peaks, limit) - 1, 0)).view(np.float32)
        found = 0
        for start in range(0, width, MASK_LANES):
            mask = mask_above(row, start, floor - slack[i])
            while mask:
                f = start + trailing_zeros(mask)
                shortlist[found], exact[found] = f, row[f]
                found += 1
                mask &= mask - 1
        if slack[i] > 0:
            dot_rows(exact, weights, shortlist[:found], x[i])
            for t in range(found):
                exact[t] += bias[shortlist[t]]
        bits = exact[:found].view(np.int32)
        cut, ties = np.int32(1), limit
        if found > limit:
            cut = max(cut, _lower_bound(bits, limit))
        for t in range(found):
            ties -= bits[t] > cut
        before = used
        for t in range(found):
            if bits[t] > cut or (bits[t] == cut and ties > 0):
                ties -= bits[t] == cut
                indices[used], values[used] = shortlist[t], exact[t]
                used += 1
        counts[i] = used - before
    return counts, indices[:used].copy(), values[:used].copy()
