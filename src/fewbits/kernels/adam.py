"""Adam for an autoencoder's features. Each gathers its gradient in cache and steps at once, so none is stored."""

import numpy as np

from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.vectors import add_rows, add_scaled, dot, fill, rescale

BETA1, BETA2, EPSILON = 0.8, 0.999, 1e-8


@helper
def _step(weight: np.ndarray, gradient: np.ndarray, mean: np.ndarray, square: np.ndarray, rate: np.float32) -> None:
    for c in range(weight.size):
        # The tiny terms keep both moments from decaying into subnormal numbers, which are slow.
        mean[c] += np.float32(1 - BETA1) * (gradient[c] + np.float32(1e-30) - mean[c])
        square[c] += np.float32(1 - BETA2) * (gradient[c] * gradient[c] + np.float32(1e-30) - square[c])
        weight[c] -= rate * mean[c] / (np.sqrt(square[c]) + np.float32(EPSILON))


@kernel
def update_features(
    starts: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    value_gradients: np.ndarray,
    x: np.ndarray,
    error: np.ndarray,
    encoder: np.ndarray,
    decoder: np.ndarray,
    moments: np.ndarray,
    rates: np.ndarray,
) -> None:
    """Step each feature that has entries, along the unit sphere for its atom. The entries are sorted by feature."""
    gradient = np.empty(x.shape[1], np.float32)
    for f in range(len(encoder)):
        first, last = starts[f], starts[f + 1]
        if first == last:
            continue
        fill(gradient, 0)
        add_rows(gradient, x, rows[first:last], value_gradients[first:last])
        _step(encoder[f], gradient, moments[f, 0], moments[f, 1], rates[f])
        atom = decoder[f]
        fill(gradient, 0)
        add_rows(gradient, error, rows[first:last], values[first:last])
        add_scaled(gradient, -dot(gradient, atom), atom)
        _step(atom, gradient, moments[f, 2], moments[f, 3], rates[f])
        length = np.sqrt(dot(atom, atom))
        if length > 0:
            rescale(atom, np.float32(1) / length)
