"""The step of ISTA that follows the gradient."""

import numpy as np

from fewbits.kernels.jit import kernel


@kernel
def shrink(
    codes: np.ndarray,
    lookahead: np.ndarray,
    descent: np.ndarray,
    thresholds: np.ndarray,
    ages: np.ndarray,
    positive: bool,
    momentum: bool,
) -> np.ndarray:
    """codes = soft threshold of lookahead + descent; then `lookahead` moves on. Returns each row's length of step."""
    real, steps = codes.dtype.type, np.empty(len(codes))
    for i in range(len(codes)):
        code, point, change = codes[i], lookahead[i], descent[i]
        high, low, square, uphill = thresholds[i], real(-np.inf) if positive else -thresholds[i], real(0), real(0)
        for j in range(code.size):
            value = point[j] + change[j]
            value -= min(max(value, low), high)
            square += (value - point[j]) * (value - point[j])
            change[j] = value - code[j]
            uphill += (point[j] - value) * change[j]
            code[j] = value
        ages[i] = 0 if uphill > 0 or not momentum else ages[i] + 1  # restart when momentum leads uphill
        inertia = real(ages[i] / (ages[i] + 3))
        for j in range(code.size):
            point[j] = code[j] + inertia * change[j]
        steps[i] = np.sqrt(square)
    return steps
