"""NADE: logits[u] = outgoing[u] · relu(hidden), where hidden has taken in incoming[k] for each earlier active unit k.

Variable t owns the units from offsets[t] to offsets[t + 1]. `hidden` holds pre-activations.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from fewbits.kernels.dots import N_DOTS, row_dots
from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.lanes import (
    REGISTER,
    Intrinsic,
    Lanes,
    if_above,
    load,
    load_some,
    some_zeros,
    store,
    width,
    zeros,
)
from fewbits.kernels.layers import Update, adam_step, positive_rows

TILE_ROWS = N_DOTS  # their hidden layers stay in the first cache, and share each load of weights
TILE_VARIABLES = 64  # their weights stay in the second cache while all the rows pass
# One tile's products hide the wait for the other's bits. But two overflow the 32 KiB first cache of AVX2 processors.
TILES_IN_TURN = 2 if REGISTER == 16 else 1


@intrinsic
def _bits_above(typing: object, a: Lanes, b: Lanes) -> Intrinsic:
    """A byte whose bit r says whether a[r] > b[r]."""
    return types.uint8(a, b), lambda c, builder, s, pair: builder.bitcast(
        builder.fcmp_ordered(">", *pair), ir.IntType(8)
    )


@helper
def _take_in(hidden: np.ndarray, top: int, active: int, incoming: np.ndarray, k: int, size: int) -> None:
    """Add incoming[k] to row top + r for each bit r of `active`."""
    while active:
        i = top + trailing_zeros(active)
        active &= active - 1
        for j in range(0, size, width(hidden)):
            store(hidden, (i, j), load(hidden, (i, j)) + load(incoming, (k, j)))


@kernel
def forward(
    logits: np.ndarray,
    hidden: np.ndarray,
    inputs: np.ndarray,
    incoming: np.ndarray,
    outgoing: np.ndarray,
    offsets: np.ndarray,
    size: int,
    gain: float,
    start: int,
    stop: int,
) -> None:
    """For each variable from start to stop: take in the one before, then add to its logits."""
    dots = np.empty(TILE_ROWS, np.float32)
    for first in range(start, stop, TILE_VARIABLES):
        for top in range(0, len(hidden), TILE_ROWS):
            n_rows = min(TILE_ROWS, len(hidden) - top)
            for t in range(first, min(first + TILE_VARIABLES, stop)):
                for k in range(offsets[max(t - 1, 0)], offsets[t]):
                    active = 0
                    for r in range(n_rows):  # listed first, as a branch for each would be mispredicted
                        active |= int(inputs[np.uint64(top + r), np.uint64(k)] > 0) << r
                    _take_in(hidden, top, active, incoming, k, size)
                for u in range(offsets[t], offsets[t + 1]):
                    store(dots, 0, row_dots(hidden, top, outgoing, u, 0, size, True) * gain)
                    for r in range(n_rows):
                        logits[np.uint64(top + r), np.uint64(u)] += dots[r]


@kernel
def draw_bits(
    values: np.ndarray,
    reference: np.ndarray,
    hidden: np.ndarray,
    thresholds: np.ndarray,
    incoming: np.ndarray,
    outgoing: np.ndarray,
    bias: np.ndarray,
    ceilings: np.ndarray,
    size: int,
) -> None:
    """`forward` for bits, which writes `values`: a bit leaves its reference where its logit passes its threshold.

    `thresholds` is (tiles, bits, TILE_ROWS), and is replaced by the logits. But none are computed where all of a tile's
    thresholds are above the bit's ceiling. `hidden` has whole tiles.
    """
    n_tiles, n_bits, _ = thresholds.shape
    active = np.zeros((n_tiles, n_bits + 1), np.uint8)  # active[tile, t] is of the bit before t
    for first in range(0, n_bits, TILE_VARIABLES):
        for first_tile in range(0, n_tiles, TILES_IN_TURN):
            for t in range(first, min(first + TILE_VARIABLES, n_bits)):
                for tile in range(first_tile, min(first_tile + TILES_IN_TURN, n_tiles)):
                    _take_in(hidden, tile * TILE_ROWS, int(active[tile, t]), incoming, t - 1, size)
                    noise = load_some(thresholds, (tile, t, 0), TILE_ROWS)
                    if _bits_above(noise, some_zeros(hidden, TILE_ROWS) + ceilings[t]) == 2**TILE_ROWS - 1:
                        continue
                    logits = row_dots(hidden, tile * TILE_ROWS, outgoing, t, 0, size, True) + bias[t]
                    active[tile, t + 1] = _bits_above(logits, noise)
                    store(thresholds, (tile, t, 0), logits)
    for i in range(len(values)):
        tile_bits, row, bit = active[i // TILE_ROWS, 1:], values[i], np.uint8(1 << i % TILE_ROWS)
        for t in range(n_bits):
            row[t] = reference[t] ^ np.int32(tile_bits[t] & bit > 0)


@kernel
def backward_and_step(
    hidden: np.ndarray,
    hidden_gradients: np.ndarray,
    inputs: np.ndarray,
    logit_gradients: np.ndarray,
    incoming: np.ndarray,
    outgoing: np.ndarray,
    offsets: np.ndarray,
    size: int,
    low: int,
    high: int,
    update: Update,
) -> None:
    """Walk back from the last `hidden`, and step the weights of hidden units low to high.

    `logit_gradients` is (units, rows). Hidden units do not depend on one another here, so a panel of their
    pre-activations and gradients stays in cache.
    """
    n, lanes = len(hidden), width(hidden)
    panel = np.empty((n, 2, lanes), np.float32)
    rows = np.empty(n + 1, np.uint32)
    for j in range(low, min(high, size), lanes):
        for i in range(n):
            store(panel, (i, 0, 0), load(hidden, (i, j)))
            store(panel, (i, 1, 0), zeros(panel))
        for t in range(len(offsets) - 2, -1, -1):
            for u in range(offsets[t], offsets[t + 1]):
                weight, gradient = load(outgoing, (0, u, j)), zeros(panel)
                for i in range(n):
                    pre_activation = load(panel, (i, 0, 0))
                    error = if_above(pre_activation, 0, logit_gradients[u, i], 0)
                    gradient = gradient + error * pre_activation
                    store(panel, (i, 1, 0), load(panel, (i, 1, 0)) + error * weight)
                adam_step(outgoing, u, j, gradient, 0, size, update)
            for k in range(offsets[max(t - 1, 0)], offsets[t]):
                weight, gradient = load(incoming, (0, k, j)), zeros(panel)
                for r in range(positive_rows(inputs, k, rows)):
                    gradient = gradient + load(panel, (rows[r], 1, 0))
                    store(panel, (rows[r], 0, 0), load(panel, (rows[r], 0, 0)) - weight)
                adam_step(incoming, k, j, gradient, 0, size, update)
        for i in range(n):
            store(hidden_gradients, (i, j), load(panel, (i, 1, 0)))
