"""Each row's largest scores."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.quantised import Packed, approximate_scores
from fewbits.kernels.vectors import MASK_LANES, dot_rows, fill, mask_above, rescale

SHORTLIST_ROWS = 48  # their scores stay in cache between the product and the selection


@helper
def _lower_bound(values: np.ndarray, rank: int) -> np.int32:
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


@helper
def _keep_largest(features: np.ndarray, scores: np.ndarray, limit: int, indices: np.ndarray, values: np.ndarray) -> int:
    """Copy out the positive scores, at most the `limit` largest, in their order. Returns how many."""
    bits, cut, ties, used = scores.view(np.int32), np.int32(1), limit, 0
    if bits.size > limit:
        cut = max(cut, _lower_bound(bits, limit))
    for t in range(bits.size):
        ties -= bits[t] > cut
    for t in range(bits.size):
        if bits[t] > cut or (bits[t] == cut and ties > 0):
            ties -= bits[t] == cut
            indices[used], values[used] = features[t], scores[t]
            used += 1
    return used


@helper
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    for t in range(source.size):
        target[t] = source[t]


@helper
def _grown(array: np.ndarray, size: int) -> np.ndarray:
    larger = np.empty(size, array.dtype)
    _copy(larger, array)
    return larger


@kernel
def select(
    scores: np.ndarray,
    limit: int,
    floors: np.ndarray,
    slack: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's count, indices and values of its positive scores, at most the `limit` largest.

    scores is padded with -inf to a multiple of MASK_LANES. Where slack is positive they are approximate: any within
    it of being chosen are computed again, as x @ weights.T + bias. Those below a row's floor may be left out.
    """
    n, width = scores.shape
    counts, indices, values = np.empty(n, np.int64), np.empty(n * limit, np.int32), np.empty(n * limit, np.float32)
    shortlist, exact = np.empty(width, np.int32), np.empty(width, np.float32)
    peaks = np.empty(min(width, -(-8 * limit // MASK_LANES) * MASK_LANES), np.int32)
    used = 0
    for i in range(n):
        row, floor = scores[i], floors[i]
        if limit < len(weights) and floor == 0:
            # The limit-th largest of some groups' maxima is a cheap floor that few others pass.
            fill(peaks, 0)
            for start in range(0, width, peaks.size):
                bits = row[start : start + peaks.size].view(np.int32)
                for j in range(bits.size):
                    peaks[j] = max(peaks[j], bits[j])
            floor = np.int32(max(_lower_bound(peaks, limit) - 1, 0)).view(np.float32)
        n_listed = 0
        for start in range(0, width, MASK_LANES):
            mask = mask_above(row, start, floor - slack[i])
            while mask:
                f = start + trailing_zeros(mask)
                shortlist[n_listed], exact[n_listed] = f, row[f]
                n_listed += 1
                mask &= mask - 1
        if slack[i] > 0:
            dot_rows(exact, weights, shortlist[:n_listed], x[i])
            for t in range(n_listed):
                exact[t] += bias[shortlist[t]]
        counts[i] = _keep_largest(shortlist, exact[:n_listed], limit, indices[used:], values[used:])
        used += counts[i]
    return counts, indices[:used].copy(), values[:used].copy()


@kernel
def select_shortlisted(
    x: np.ndarray,
    inverse_spread: np.ndarray,
    packed: Packed,
    weights: np.ndarray,
    bias: np.ndarray,
    limit: int,
    floors: np.ndarray,
    slack: np.float32,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`select` on 8-bit scores. `slack` is in standard deviations of their error; with 0 they are taken as they are."""
    counts, indices, values = np.empty(len(x), np.int64), np.empty(0, np.int32), np.empty(0, np.float32)
    used = 0
    for top in range(0, len(x), SHORTLIST_ROWS):
        rows = x[top : top + SHORTLIST_ROWS]
        scores, noise = approximate_scores(rows, inverse_spread, packed, bias)
        rescale(noise, slack)
        more_counts, more_indices, more_values = select(scores, limit, floors[top:], noise, rows, weights, bias)
        if used + more_values.size > values.size:
            size = 2 * (used + more_values.size)
            indices, values = _grown(indices, size), _grown(values, size)
        _copy(counts[top:], more_counts)
        _copy(indices[used:], more_indices)
        _copy(values[used:], more_values)
        used += more_values.size
    return counts, indices[:used], values[:used]


@kernel
def merge(
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    more_starts: np.ndarray,
    more_indices: np.ndarray,
    more_values: np.ndarray,
    offset: int,
    limit: int,
    floors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's `limit` largest of two CSR matrices, the second from column `offset`. A full row's floor rises."""
    size, out = values.size + more_values.size, np.zeros(starts.size, np.int64)
    features, scores = np.empty(size, np.int32), np.empty(size, np.float32)
    for i in range(floors.size):
        end = out[i]
        for t in range(starts[i], starts[i + 1]):
            features[end], scores[end] = indices[t], values[t]
            end += 1
        for t in range(more_starts[i], more_starts[i + 1]):
            features[end], scores[end] = more_indices[t] + offset, more_values[t]
            end += 1
        row_features, row_scores = features[out[i] : end], scores[out[i] : end]
        out[i + 1] = out[i] + _keep_largest(row_features, row_scores, limit, row_features, row_scores)
        if out[i + 1] - out[i] == limit:
            floors[i] = np.inf
            for t in range(limit):
                floors[i] = min(floors[i], row_scores[t])
    return out, features[: out[-1]], scores[: out[-1]]
