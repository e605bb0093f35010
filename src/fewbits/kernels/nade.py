"""NADE: logits[u] = outgoing[u] · relu(hidden), where hidden has taken in incoming[k] for each earlier active unit k.

Variable t owns the units from offsets[t] to offsets[t + 1].
"""

import numpy as np

from fewbits.kernels.jit import kernel
from fewbits.kernels.lanes import if_above, load, relu, store, summed, width, zeros
from fewbits.kernels.layers import Update, adam, positive_rows

CHUNK_ROWS = 8  # their hidden layers stay in the first cache


@kernel
def advance(
    logits: np.ndarray,
    hidden: np.ndarray,
    inputs: np.ndarray,
    bars: np.ndarray,
    incoming: np.ndarray,
    outgoing: np.ndarray,
    offsets: np.ndarray,
    size: int,
    gain: float,
    start: int,
    stop: int,
) -> None:
    """For each variable from start to stop: take in the one before, then add to its logits.

    Unless `bars` is empty, a unit is then turned on where its logit passes its bar.
    """
    lanes = width(hidden)
    for top in range(0, len(hidden), CHUNK_ROWS):
        bottom = min(top + CHUNK_ROWS, len(hidden))
        for t in range(start, stop):
            for k in range(offsets[max(t - 1, 0)], offsets[t]):
                for i in range(top, bottom):
                    if inputs[i, k] > 0:
                        for j in range(0, size, lanes):
                            store(hidden, (i, j), load(hidden, (i, j)) + load(incoming, (k, j)))
            for u in range(offsets[t], offsets[t + 1]):
                for a in range(top, bottom, 2):
                    b = min(a + 1, bottom - 1)
                    of_a = of_b = zeros(hidden)
                    for j in range(0, size, lanes):
                        weight, x, y = load(outgoing, (u, j)), load(hidden, (a, j)), load(hidden, (b, j))
                        of_a, of_b = of_a + weight * relu(x), of_b + weight * relu(y)
                    logits[a, u], logits[b, u] = logits[a, u] + gain * summed(of_a), logits[b, u] + gain * summed(of_b)
                for i in range(top, bottom if bars.size else 0):
                    inputs[i, u] = logits[i, u] > bars[i, u]


@kernel
def step_panel(
    hidden: np.ndarray,
    to_hidden: np.ndarray,
    inputs: np.ndarray,
    errors: np.ndarray,
    incoming: np.ndarray,
    outgoing: np.ndarray,
    offsets: np.ndarray,
    size: int,
    low: int,
    high: int,
    to_incoming: Update,
    to_outgoing: Update,
) -> None:
    """Walk back from the last `hidden`, and step the weights of hidden units low to high. `errors` is (units, rows).

    Hidden units do not depend on one another here, so a panel of them stays in cache. `to_hidden` gets the gradient.
    """
    n, lanes = len(hidden), width(hidden)
    panel, rows, values = np.empty((n, 2, lanes), np.float32), np.empty(n + 1, np.uint32), np.empty(n + 1, np.float32)
    for j in range(low, min(high, size), lanes):
        for i in range(n):
            store(panel, (i, 0, 0), load(hidden, (i, j)))
            store(panel, (i, 1, 0), zeros(panel))
        for t in range(len(offsets) - 2, -1, -1):
            for u in range(offsets[t], offsets[t + 1]):
                weight, gradient = load(outgoing, (0, u, j)), zeros(panel)
                for i in range(n):
                    level = load(panel, (i, 0, 0))
                    error = if_above(level, 0, errors[u, i], 0)
                    gradient = gradient + error * level
                    store(panel, (i, 1, 0), load(panel, (i, 1, 0)) + error * weight)
                adam(outgoing, u, j, gradient, 0, size, to_outgoing)
            for k in range(offsets[max(t - 1, 0)], offsets[t]):
                weight, gradient = load(incoming, (0, k, j)), zeros(panel)
                for r in range(positive_rows(inputs, k, rows, values)):
                    gradient = gradient + load(panel, (rows[r], 1, 0))
                    store(panel, (rows[r], 0, 0), load(panel, (rows[r], 0, 0)) - weight)
                adam(incoming, k, j, gradient, 0, size, to_incoming)
        for i in range(n):
            store(to_hidden, (i, j), load(panel, (i, 1, 0)))
