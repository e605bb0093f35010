"""NADE: logits[u] = outgoing[u] · relu(hidden), where hidden has taken in incoming[k] for each earlier active unit k.

Variable t owns the units from offsets[t] to offsets[t + 1]. `hidden` holds pre-activations.
"""

import numpy as np

from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.lanes import REGISTER, if_above, load, load_some, relu, some_zeros, store, summed, width, zeros
from fewbits.kernels.layers import Update, adam_step, positive_rows

TILE_ROWS = 8  # their hidden layers stay in the first cache, and share each load of weights
TILE_VARIABLES = 64  # their weights stay in the second cache while all the rows pass


@helper
def _tile_dots(hidden: np.ndarray, top: int, weights: np.ndarray, u: int, size: int, dots: np.ndarray) -> None:
    """dots[r] = weights[u] · relu(hidden[top + r]). Rows past the end repeat the last."""
    last = len(hidden) - 1
    r1, r2, r3, r4 = min(top + 1, last), min(top + 2, last), min(top + 3, last), min(top + 4, last)
    r5, r6, r7 = min(top + 5, last), min(top + 6, last), min(top + 7, last)
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = some_zeros(hidden, REGISTER)
    for j in range(0, size, REGISTER):
        weight = load_some(weights, (u, j), REGISTER)
        s0 = s0 + weight * relu(load_some(hidden, (top, j), REGISTER))
        s1 = s1 + weight * relu(load_some(hidden, (r1, j), REGISTER))
        s2 = s2 + weight * relu(load_some(hidden, (r2, j), REGISTER))
        s3 = s3 + weight * relu(load_some(hidden, (r3, j), REGISTER))
        s4 = s4 + weight * relu(load_some(hidden, (r4, j), REGISTER))
        s5 = s5 + weight * relu(load_some(hidden, (r5, j), REGISTER))
        s6 = s6 + weight * relu(load_some(hidden, (r6, j), REGISTER))
        s7 = s7 + weight * relu(load_some(hidden, (r7, j), REGISTER))
    dots[0], dots[1], dots[2], dots[3] = summed(s0), summed(s1), summed(s2), summed(s3)
    dots[4], dots[5], dots[6], dots[7] = summed(s4), summed(s5), summed(s6), summed(s7)


@kernel
def forward(
    logits: np.ndarray,
    hidden: np.ndarray,
    inputs: np.ndarray,
    thresholds: np.ndarray,
    incoming: np.ndarray,
    outgoing: np.ndarray,
    offsets: np.ndarray,
    size: int,
    gain: float,
    start: int,
    stop: int,
) -> None:
    """For each variable from start to stop: take in the one before, then add to its logits.

    Unless `thresholds` is empty, a unit of `inputs` is then turned on where its logit passes its threshold.
    """
    lanes, scale = width(hidden), np.float32(gain)
    dots = np.empty(TILE_ROWS, np.float32)
    active = np.empty(TILE_ROWS + 1, np.uint32)
    for first in range(start, stop, TILE_VARIABLES):
        for top in range(0, len(hidden), TILE_ROWS):
            n_rows = min(TILE_ROWS, len(hidden) - top)
            for t in range(first, min(first + TILE_VARIABLES, stop)):
                for k in range(offsets[max(t - 1, 0)], offsets[t]):
                    n_active = np.uint64(0)
                    for i in range(top, top + n_rows):  # listed first, as a branch for each would be mispredicted
                        active[n_active] = i
                        n_active += np.uint64(inputs[np.uint64(i), np.uint64(k)] > 0)
                    for j in range(0, size if n_active else 0, lanes):
                        weight = load(incoming, (k, j))
                        for r in range(n_active):
                            store(hidden, (active[r], j), load(hidden, (active[r], j)) + weight)
                for u in range(offsets[t], offsets[t + 1]):
                    _tile_dots(hidden, top, outgoing, u, size, dots)
                    for r in range(n_rows):
                        place = np.uint64(top + r), np.uint64(u)
                        logits[place] += scale * dots[r]
                        if thresholds.size:
                            inputs[place] = logits[place] > thresholds[place]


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
