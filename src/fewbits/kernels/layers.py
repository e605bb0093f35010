"""A masked layer of a network whose units are mostly zero. Only positive units are visited, which is the ReLU.

Weights are (sources, padded targets). Source k reaches the targets from first[k] on, and `first` never falls.
"""

from typing import Any, NamedTuple

import numpy as np

from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.lanes import counting, if_above, load, root, store, summed, width, zeros

BETA1, BETA2 = 0.9, 0.999
CHUNK_ROWS = 32  # they share each stretch of weights while it is in cache


class Update(NamedTuple):
    """One step of Adam with a running average of the weights."""

    rate: float  # corrected for moments that started at zero
    shrink: float  # every weight moves this far towards zero
    epsilon: float
    averaging: float


@helper
def adam(state: np.ndarray, k: int, j: int, gradient: Any, first: int, last: int, update: Update) -> None:
    """Step row k from column j. `state` is the weights, their average and two moments. Masked weights stay zero."""
    # The tiny terms keep the running means from decaying into subnormal numbers, which are slow.
    mean = load(state, (2, k, j)) * BETA1 + (gradient + 1e-20) * (1 - BETA1)
    store(state, (2, k, j), mean)
    square = load(state, (3, k, j)) * BETA2 + (gradient * gradient + 1e-20) * (1 - BETA2)
    store(state, (3, k, j), square)
    weight = load(state, (0, k, j)) - update.rate * mean / (root(square) + update.epsilon)
    weight = weight - if_above(
        weight, update.shrink, update.shrink, if_above(-update.shrink, weight, -update.shrink, weight)
    )
    weight = weight + 1e-20
    if j < first or j + width(state) > last:
        places = counting(state) + j
        weight = if_above(first, places, 0, if_above(last, places, weight, 0))
    store(state, (0, k, j), weight)
    average = load(state, (1, k, j))
    store(state, (1, k, j), average + (weight - average) * update.averaging)


@helper
def positive_rows(units: np.ndarray, k: int, rows: np.ndarray, values: np.ndarray) -> int:
    """List the rows in which unit k is positive. Returns how many there are."""
    n = np.uint64(0)
    for i in range(len(units)):
        rows[n], values[n] = i, units[i, k]
        n += np.uint64(units[i, k] > 0)
    return int(n)


@kernel
def spread(out: np.ndarray, units: np.ndarray, start: int, weights: np.ndarray, first: np.ndarray, last: int) -> None:
    """out[:, :last] += relu(units[:, start : start + len(weights)]) @ weights."""
    lanes, n_sources = width(weights), len(weights)
    sources, values = (
        np.empty((CHUNK_ROWS, n_sources + 1), np.uint32),
        np.empty((CHUNK_ROWS, n_sources + 1), np.float32),
    )
    rows, reached = np.empty(CHUNK_ROWS, np.uint32), np.empty(CHUNK_ROWS, np.int64)
    for top in range(0, len(out) if n_sources else 0, CHUNK_ROWS):
        n_rows = 0
        for i in range(top, min(top + CHUNK_ROWS, len(out))):
            n = np.uint64(0)
            for k in range(n_sources):
                value = units[np.uint64(i), np.uint64(start + k)]
                sources[n_rows, n], values[n_rows, n] = k, value
                n += np.uint64(value > 0)
            sources[n_rows, n], rows[n_rows], reached[n_rows] = n_sources, i, 0
            n_rows += int(n > 0)
        limit = 0
        for j in range(first[0] // lanes * lanes, last, lanes):
            while limit < n_sources and first[limit] < j + lanes:
                limit += 1
            for r in range(n_rows):
                total, s = load(out, (rows[r], j)), np.uint64(0)
                while sources[r, s] < limit:
                    total = total + values[r, s] * load(weights, (sources[r, s], j))
                    s += np.uint64(1)
                store(out, (rows[r], j), total)


@kernel
def pull_back(
    out: np.ndarray,
    units: np.ndarray,
    errors: np.ndarray,
    weights: np.ndarray,
    first: np.ndarray,
    last: int,
    gain: float,
) -> None:
    """out = gain · errors @ weights.T where a unit is positive, and 0 elsewhere."""
    lanes, rows, values = width(weights), np.empty(CHUNK_ROWS + 1, np.uint32), np.empty(CHUNK_ROWS + 1, np.float32)
    for top in range(0, len(out), CHUNK_ROWS):
        some, theirs, found = units[top : top + CHUNK_ROWS], errors[top : top + CHUNK_ROWS], out[top : top + CHUNK_ROWS]
        found.fill(0)
        for k in range(len(weights)):
            n = positive_rows(some, k, rows, values)
            for r in range(0, n, 2):
                a, b = rows[r], rows[min(r + 1, n - 1)]
                of_a = of_b = zeros(weights)
                for j in range(first[k] // lanes * lanes, last, lanes):
                    weight = load(weights, (k, j))
                    of_a, of_b = of_a + weight * load(theirs, (a, j)), of_b + weight * load(theirs, (b, j))
                found[a, k], found[b, k] = gain * summed(of_a), gain * summed(of_b)


@kernel
def step_weights(
    state: np.ndarray,
    units: np.ndarray,
    errors: np.ndarray,
    first: np.ndarray,
    last: int,
    low: int,
    high: int,
    update: Update,
) -> None:
    """Step the weights of sources low to high along relu(units).T @ errors, which is never stored."""
    lanes, rows, values = width(state), np.empty(len(units) + 1, np.uint32), np.empty(len(units) + 1, np.float32)
    for k in range(low, high):
        n = positive_rows(units, k, rows, values)
        for j in range(first[k] // lanes * lanes, last, lanes):
            gradient = zeros(state)
            for r in range(n):
                gradient = gradient + values[r] * load(errors, (rows[r], j))
            adam(state, k, j, gradient, first[k], last, update)


@kernel
def drop(units: np.ndarray, share: float, seed: int, off: float, gain: float) -> None:
    """Dropout: a share of the values become `off`, and the others are multiplied by `gain`."""
    flat, bound = units.reshape(-1), np.uint32(share * 2**32)
    for c in range(flat.size):
        mixed = np.uint32(np.uint32(np.uint32(seed) + np.uint32(c)) * np.uint32(0x9E3779B1))
        mixed = np.uint32(np.uint32(mixed ^ (mixed >> np.uint32(15))) * np.uint32(0x85EBCA6B))
        mixed = np.uint32(np.uint32(mixed ^ (mixed >> np.uint32(13))) * np.uint32(0xC2B2AE35))
        flat[c] = np.float32(off) if mixed < bound else flat[c] * np.float32(gain)
