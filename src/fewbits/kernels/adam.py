"""Adam for an autoencoder's features. Each gathers its gradient in cache and steps at once, so none is stored."""

import numpy as np

from fewbits.kernels.gather import AGAIN, CHUNK, ONCE, add_chunk, prefetch
from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.vectors import add_scaled, dot, fill, rescale

BETA1, BETA2, EPSILON = 0.8, 0.999, 1e-8


@helper
def _step(weight: np.ndarray, gradient: np.ndarray, mean: np.ndarray, square: np.ndarray, rate: np.float32) -> None:
    for c in range(weight.size):
        # The tiny terms keep both moments from decaying into subnormal numbers, which are slow.
        mean[c] += np.float32(1 - BETA1) * (gradient[c] + np.float32(1e-30) - mean[c])
        square[c] += np.float32(1 - BETA2) * (gradient[c] * gradient[c] + np.float32(1e-30) - square[c])
        weight[c] -= rate * mean[c] / (np.sqrt(square[c]) + np.float32(EPSILON))


@kernel
def adam_rows(weight: np.ndarray, gradient: np.ndarray, moments: np.ndarray, rates: np.ndarray) -> None:
    """Step each row whose rate is positive."""
    for f in range(len(weight)):
        if rates[f] > 0:
            _step(weight[f], gradient[f], moments[f, 0], moments[f, 1], rates[f])


@kernel
def update_rows(
    starts: np.ndarray,
    rows: np.ndarray,
    coefficients: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    moments: np.ndarray,
    rates: np.ndarray,
    unit: bool,
) -> None:
    """Step each feature by the gradient coefficients @ source[rows] of its entries, which are sorted by feature."""
    dim = source.shape[1]
    gradient = np.empty(dim, np.float32)
    for f in range(len(weight)):
        if not rates[f] > 0:
            continue
        first, last, vector = starts[f], starts[f + 1], weight[f]
        fill(gradient, 0)
        next_moves = f + 1 < len(weight) and rates[f + 1] > 0
        for column in range(0, dim, CHUNK):
            if next_moves:  # its state comes from memory while this one's gradient comes from the cache
                prefetch(weight, (f + 1) * dim + column, AGAIN)
                prefetch(moments, 2 * ((f + 1) * dim + column), ONCE)
                prefetch(moments, 2 * ((f + 1) * dim + column) + CHUNK, ONCE)
            add_chunk(gradient, source, rows[first:last], coefficients[first:last], column)
        if unit:
            add_scaled(gradient, -dot(gradient, vector), vector)
        _step(vector, gradient, moments[f, 0], moments[f, 1], rates[f])
        if unit:
            length = np.sqrt(dot(vector, vector))
            if length > 0:
                rescale(vector, np.float32(1) / length)
