"""Putting patches back."""

import numpy as np

from fewbits.kernels.jit import kernel


@kernel
def add_patches(
    total: np.ndarray, cover: np.ndarray, patches: np.ndarray, weights: np.ndarray, tops: np.ndarray, lefts: np.ndarray
) -> None:
    """Add weighted patches (n, height, values) to total (lines, values), and each weight to its corner of `cover`."""
    channels = total.shape[1] // cover.shape[1]
    for i in range(len(patches)):
        weight, start = weights[i], np.uint64(lefts[i] * channels)  # unsigned, so no index is checked for wrapping
        cover[tops[i], lefts[i]] += weight
        for y in range(patches.shape[1]):
            line = np.uint64(tops[i] + y)
            for j in range(patches.shape[2]):
                total[line, start + np.uint64(j)] += weight * patches[i, y, j]
