"""Blocks of 8 × 8 pixels as cosines, in bands of frequency."""

import numpy as np
import scipy.fft

SIDE = 8
N_BANDS = 8  # band b, from 0, holds the cosines at a radius of about b + 1
RADII = np.hypot(*np.ix_(range(SIDE), range(SIDE))).ravel()
BANDS = np.rint(RADII).clip(max=N_BANDS)[:, None] == np.arange(1, N_BANDS + 1)  # (64, bands)
BAND_SIZES = BANDS.sum(axis=0)
_WAVES = scipy.fft.dct(np.eye(SIDE), norm="ortho")
_TRANSFORM = np.kron(_WAVES, _WAVES)


def to_cosines(blocks: np.ndarray) -> np.ndarray:
    """The orthonormal cosine transform of (..., 64) pixels, which is JPEG's."""
    return blocks @ _TRANSFORM


def to_pixels(cosines: np.ndarray) -> np.ndarray:
    """(blocks, 8, 8)"""
    return (cosines @ _TRANSFORM.T).reshape(-1, SIDE, SIDE)


def band_energies(cosines: np.ndarray) -> np.ndarray:
    return cosines**2 @ BANDS


def pooled(levels: np.ndarray, bands: slice) -> float:
    """The standard deviation of a cosine over several bands, from that in each."""
    return float(np.sqrt(np.average(levels[bands] ** 2, weights=BAND_SIZES[bands])))


def flattest(roughness: np.ndarray, share: float, least: int = 100) -> np.ndarray:
    """The indices of this share of the blocks, in no order."""
    count = min(len(roughness), max(least, int(share * len(roughness))))
    return np.argpartition(roughness, count - 1)[:count]
