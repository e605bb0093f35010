"""The spectrum that an image's flat blocks had before JPEG quantised them.

Quantisation empties the fine bands, so that white noise comes to look like texture. The grid and the steps are read
from the pixels, since a JPEG may have been cropped, turned, or saved again as PNG.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erfc

from fewbits.images.layout import LUMA
from fewbits.images.noise.bands import BANDS, N_BANDS, SIDE, band_energies, flattest, to_cosines

STEPS = np.arange(2, 128)
LEVELS = np.geomspace(0.5, 64, 120)  # the standard deviations that are tried
ROUNDING = 0.5  # values farther from their steps had noise added after JPEG
LEAST_LEVEL = 1.5  # below this, the steps were fitted to rounding errors
GRID_BLOCKS, MOST_BLOCKS, LEAST_BLOCKS = 100, 4000, 25


def _blocks(picture: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """(channels, blocks, 64) from 0 to 255, at corners (2, blocks)."""
    blocks = sliding_window_view(picture, (SIDE, SIDE), axis=(1, 2))[:, corners[0], corners[1]]
    blocks = blocks.reshape(len(picture), -1, SIDE**2).astype(np.float64)
    return blocks * 255 if blocks.max() <= 1 else blocks


def _luma_cosines(blocks: np.ndarray) -> np.ndarray:
    return to_cosines(np.tensordot(LUMA, blocks, 1) if len(blocks) == 3 else blocks[0])


def _corners(picture: np.ndarray, most: int) -> np.ndarray:
    """(2, blocks) on a grid from the top left, with room to shift by under a block."""
    down, across = (side // SIDE - 1 for side in picture.shape[1:])
    chosen = np.random.default_rng(0).choice(down * across, min(most, down * across), replace=False)
    return SIDE * np.array(np.divmod(chosen, across))


def _grid_offset(picture: np.ndarray) -> np.ndarray | None:
    """(2, 1): the shift at which far more cosines are 0 than at the others, if there is one."""
    corners = _corners(picture, GRID_BLOCKS)
    offsets = np.indices((SIDE, SIDE)).reshape(2, -1, 1)
    cosines = _luma_cosines(_blocks(picture, (corners[:, None] + offsets).reshape(2, -1)))
    n_zeros = np.count_nonzero(np.abs(cosines).reshape(SIDE**2, -1) < 0.5, axis=1)
    usual = np.median(n_zeros)
    by_chance = max(0.2 * usual, 6 * np.sqrt(usual + 1))
    return offsets[:, n_zeros.argmax()] if n_zeros.max() > usual + by_chance else None


def _step(values: np.ndarray) -> int:
    """The step whose multiples one cosine's values lie on, or 0 if they do not tell."""
    sizes, counts = np.unique(np.abs(values).round(1), return_counts=True)
    telling = (sizes > 2.5) & (sizes < 255)
    if not telling.any():
        return 0
    phases = 2 * np.pi * sizes[telling, None] / STEPS
    agreement = np.average(np.cos(phases), axis=0, weights=counts[telling])
    step = int(STEPS[agreement.argmax()])
    miss = np.median(np.abs(values - step * np.rint(values / step)))
    return step if agreement.max() > 0.5 and miss < ROUNDING else 0


def _level(values: np.ndarray, steps: np.ndarray) -> float:
    """The deviation of a Gaussian that, quantised, would have the energy of these values (blocks, cosines)."""
    multiples = np.arange(1, 60)
    tails = erfc((multiples - 0.5) * steps[:, None, None] / (np.sqrt(2) * LEVELS[:, None]))
    expected = len(values) * ((2 * multiples - 1) * tails).sum(axis=(0, 2))
    observed = np.sum(np.rint(values / steps) ** 2) + 0.5  # so that a band of zeros gives a bound
    return float(np.interp(observed, expected, LEVELS))


def unquantised_levels(picture: np.ndarray) -> np.ndarray:
    """The deviation of the brightness of (channels, height, width) in each band. NaN where there is no telling."""
    levels = np.full(N_BANDS, np.nan)
    if len(picture) not in (1, 3) or min(picture.shape[1:]) < 2 * SIDE or (offset := _grid_offset(picture)) is None:
        return levels
    blocks = _blocks(picture, _corners(picture, MOST_BLOCKS) + offset)
    clipped = ((blocks <= 0) | (blocks >= 255)).any(axis=0).mean(axis=1) > 0.1
    if np.count_nonzero(~clipped) < LEAST_BLOCKS:
        return levels
    cosines = _luma_cosines(blocks[:, ~clipped])
    steps = np.array([_step(values) for values in cosines.T])
    flat = cosines[flattest(band_energies(cosines)[:, :3].sum(axis=1), 0.1, LEAST_BLOCKS)]
    for band, members in enumerate(BANDS.T):
        known = members & (steps > 0)
        if known.any():
            levels[band] = _level(flat[:, known], steps[known])
    return np.where(levels >= LEAST_LEVEL, levels, np.nan)
