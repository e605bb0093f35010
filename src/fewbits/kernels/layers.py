"""The masked layers of MADE, and the compiled back end's Adam.

Weights are (sources, padded targets). Source k reaches the targets from first[k] to `last`, and `first` never falls.
Inputs are one-hot and mostly zero, so only the active ones are visited. Hidden layers go in dense tiles.
"""

from typing import NamedTuple

import numpy as np

from fewbits.kernels.dots import N_DOTS, row_dots
from fewbits.kernels.gather import AGAIN, prefetch
from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.lanes import (
    REGISTER,
    Lanes,
    counting,
    if_above,
    load,
    load_some,
    root,
    some_zeros,
    store,
    width,
    zeros,
)

BETA1, BETA2 = 0.9, 0.999
MIN_SPARSE_ROWS, MAX_SPARSE_ROWS = 32, 128  # they share each stretch of weights while it is in cache
BACKWARD_ROWS = 64  # their errors stay in the second cache while all the weights pass
TILE_ROWS, TILE_COLUMNS = 6, 64 if REGISTER == 16 else 16  # a tile of sums fills three quarters of the registers


class Update(NamedTuple):
    """One step of Adam, with an L1 penalty and a running average of the weights."""

    rate: float  # corrected for moments that started at zero
    shrink: float  # every weight moves this far towards zero
    epsilon: float
    averaging: float


@helper
def adam_step(state: np.ndarray, k: int, j: int, gradient: Lanes, first: int, last: int, update: Update) -> None:
    """Step row k from column j. `state` is the weights, their average and two moments. Masked weights stay zero."""
    # The tiny terms keep the running means from decaying into subnormal numbers, which are slow.
    mean = load(state, (2, k, j)) * BETA1 + (gradient + 1e-20) * (1 - BETA1)
    store(state, (2, k, j), mean)
    square = load(state, (3, k, j)) * BETA2 + (gradient * gradient + 1e-20) * (1 - BETA2)
    store(state, (3, k, j), square)
    weight = load(state, (0, k, j)) - update.rate * mean / (root(square) + update.epsilon)
    clipped_below = if_above(-update.shrink, weight, -update.shrink, weight)
    weight = weight - if_above(weight, update.shrink, update.shrink, clipped_below) + 1e-20
    if j < first or j + width(state) > last:
        columns = counting(state) + j
        weight = if_above(first, columns, 0, if_above(last, columns, weight, 0))
    store(state, (0, k, j), weight)
    average = load(state, (1, k, j))
    store(state, (1, k, j), average + (weight - average) * update.averaging)


@helper
def _prefetch_state(state: np.ndarray, k: int, j: int) -> None:
    """The states outgrow the second cache, and their rows are too short for the processor to fetch ahead by itself."""
    for copy in range(4):
        prefetch(state, (copy * state.shape[1] + k) * state.shape[2] + j, AGAIN)


@helper
def positive_rows(units: np.ndarray, k: int, rows: np.ndarray) -> int:
    """List the rows in which unit k is positive. Returns how many there are."""
    n = np.uint64(0)
    for i in range(len(units)):
        rows[n] = i
        n += np.uint64(units[i, np.uint64(k)] > 0)
    return int(n)


@kernel
def sparse_forward(
    out: np.ndarray, units: np.ndarray, start: int, weights: np.ndarray, first: np.ndarray, last: int
) -> None:
    """out[:, :last] += relu(units[:, start : start + len(weights)]) @ weights."""
    lanes, n_sources = width(weights), len(weights)
    chunk = min(max(n_sources, MIN_SPARSE_ROWS), MAX_SPARSE_ROWS)  # a stepper's few weights need no more
    sources = np.empty((chunk, n_sources + 1), np.uint32)
    values = np.empty((chunk, n_sources + 1), np.float32)
    rows = np.empty(chunk, np.uint32)
    for top in range(0, len(out) if n_sources else 0, chunk):
        n_rows = 0
        for i in range(top, min(top + chunk, len(out))):
            n = np.uint64(0)
            for k in range(n_sources):
                value = units[np.uint64(i), np.uint64(start + k)]
                sources[n_rows, n], values[n_rows, n] = k, value
                n += np.uint64(value > 0)
            sources[n_rows, n] = n_sources  # ends the list
            rows[n_rows] = i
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
def sparse_step(
    state: np.ndarray,
    inputs: np.ndarray,
    errors: np.ndarray,
    first: np.ndarray,
    last: int,
    low: int,
    high: int,
    update: Update,
) -> None:
    """Step the weights of sources low to high along inputs.T @ errors, which is never stored. Inputs are 0 or 1."""
    lanes, rows = width(state), np.empty(len(inputs) + 1, np.uint32)
    for k in range(low, high):
        n = positive_rows(inputs, k, rows)
        for j in range(first[k] // lanes * lanes, last, lanes):
            _prefetch_state(state, k + 1, j)
            gradient = zeros(state)
            for r in range(n):
                gradient = gradient + load(errors, (rows[r], j))
            adam_step(state, k, j, gradient, first[k], last, update)


@helper
def _tile_product(left: np.ndarray, top: int, right: np.ndarray, j: int, start: int, stop: int) -> tuple[Lanes, ...]:
    """left[top : top + TILE_ROWS, start:stop] @ right[start:stop, j : j + TILE_COLUMNS]. Rows past the end repeat."""
    last = len(left) - 1
    r0, r1, r2 = np.uint64(top), np.uint64(min(top + 1, last)), np.uint64(min(top + 2, last))
    r3, r4, r5 = np.uint64(min(top + 3, last)), np.uint64(min(top + 4, last)), np.uint64(min(top + 5, last))
    s0 = s1 = s2 = s3 = s4 = s5 = some_zeros(right, TILE_COLUMNS)
    for k in range(np.uint64(start), np.uint64(stop)):
        line = load_some(right, (k, j), TILE_COLUMNS)
        s0, s1, s2 = s0 + left[r0, k] * line, s1 + left[r1, k] * line, s2 + left[r2, k] * line
        s3, s4, s5 = s3 + left[r3, k] * line, s4 + left[r4, k] * line, s5 + left[r5, k] * line
    return s0, s1, s2, s3, s4, s5


@kernel
def dense_forward(out: np.ndarray, hidden: np.ndarray, weights: np.ndarray, first: np.ndarray, last: int) -> None:
    """out[:, :last] += hidden @ weights."""
    limit = 0
    for j in range(first[0] // TILE_COLUMNS * TILE_COLUMNS, last, TILE_COLUMNS):
        while limit < len(weights) and first[limit] < j + TILE_COLUMNS:
            limit += 1
        for top in range(0, len(out), TILE_ROWS):
            sums = _tile_product(hidden, top, weights, j, 0, limit)
            for r in range(min(TILE_ROWS, len(out) - top)):
                store(out, (top + r, j), load_some(out, (top + r, j), TILE_COLUMNS) + sums[r])


@kernel
def dense_backward(
    out: np.ndarray,
    hidden: np.ndarray,
    errors: np.ndarray,
    weights: np.ndarray,
    first: np.ndarray,
    last: int,
    gain: float,
) -> None:
    """out = gain · errors @ weights.T where `hidden` is positive. The padding of `out` must be zero already."""
    for top in range(0, len(out), BACKWARD_ROWS):
        for k in range(0, len(weights), N_DOTS):
            for i in range(top, min(top + BACKWARD_ROWS, len(out))):
                sums = row_dots(weights, k, errors, i, first[k], last, False)
                store(out, (i, k), if_above(load_some(hidden, (i, k), N_DOTS), 0, sums * gain, 0))


@kernel
def dense_step(
    state: np.ndarray,
    hidden: np.ndarray,
    errors: np.ndarray,
    first: np.ndarray,
    last: int,
    low: int,
    high: int,
    update: Update,
) -> None:
    """`sparse_step` for sources that take any value."""
    lanes = width(state)
    sources = np.empty((TILE_ROWS, len(hidden)), np.float32)
    gradients = np.empty((TILE_ROWS, lanes), np.float32)
    for top in range(low, high, TILE_ROWS):
        n_sources = min(TILE_ROWS, high - top)
        for i in range(len(hidden)):
            for r in range(n_sources):
                sources[r, i] = hidden[i, np.uint64(top + r)]
        for j in range(first[top] // lanes * lanes, last, lanes):
            for r in range(n_sources):
                _prefetch_state(state, top + r, j)
            for column in range(0, lanes, TILE_COLUMNS):
                sums = _tile_product(sources[:n_sources], 0, errors, j + column, 0, len(hidden))
                for r in range(TILE_ROWS):
                    store(gradients, (r, column), sums[r])
            for r in range(n_sources):
                adam_step(state, top + r, j, load(gradients, (r, 0)), first[top + r], last, update)


@kernel
def dropout(units: np.ndarray, share: float, seed: int, off: float, gain: float) -> None:
    """A share of the values become `off`, and the others are multiplied by `gain`."""
    flat, bound = units.reshape(-1), np.uint32(share * 2**32)
    for c in range(flat.size):
        mixed = np.uint32(np.uint32(np.uint32(seed) + np.uint32(c)) * np.uint32(0x9E3779B1))
        mixed = np.uint32(np.uint32(mixed ^ (mixed >> np.uint32(15))) * np.uint32(0x85EBCA6B))
        mixed = np.uint32(np.uint32(mixed ^ (mixed >> np.uint32(13))) * np.uint32(0xC2B2AE35))
        flat[c] = np.float32(off) if mixed < bound else flat[c] * np.float32(gain)
