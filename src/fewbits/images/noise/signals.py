"""The level of white noise in a signal.

Whatever else a signal holds can only raise an estimate, and each of three is raised by something else. So the lowest
is taken: eigenvalues suit tones, differences suit steps and spikes, and the spectrum's floor suits speech.
"""

import numpy as np
from scipy.special import ndtri

FRAME = 64
N_BANDS = 8
QUIET_SHARE = 0.25  # of a band's values, over all frames
PLATEAU = 1.3  # bands within this factor of one another are level
FALLING = 0.75  # with no plateau, the quietest band still holds some of the signal
MARGIN = 1.15  # for sampling error, so that the more exact eigenvalues decide where all three agree


def eigenvalue_sigma(blocks: np.ndarray) -> float:
    """The noise's eigenvalues are the longest run of the smallest whose mean is their median (Chen et al. 2015)."""
    values = np.linalg.eigvalsh(np.atleast_2d(np.cov(blocks.T))).clip(min=0)
    while len(values) > 1 and values.mean() > np.median(values):
        values = values[:-1]
    return float(np.sqrt(values.mean()))


def _difference_sigma(frames: np.ndarray) -> float:
    """From the median second difference, whose variance is six times the noise's."""
    return float(np.median(np.abs(np.diff(frames, 2))) / (ndtri(0.75) * np.sqrt(6)))


def _floor_sigma(frames: np.ndarray) -> float:
    """From the quietest band. If half the bands are level, they are the noise, and a filter has emptied the others."""
    window = np.blackman(FRAME)
    centred = frames - frames.mean(axis=1, keepdims=True)
    powers = np.abs(np.fft.rfft(centred * window)[:, 1:]) ** 2 / np.sum(window**2)
    quiet = np.quantile(powers.reshape(len(frames), N_BANDS, -1), QUIET_SHARE, axis=(0, 2))
    levels = np.sqrt(quiet / -np.log(1 - QUIET_SHARE))  # the powers of noise are exponential
    alike = (levels >= levels[:, None]) & (levels <= PLATEAU * levels[:, None])
    plateau = levels[alike[alike.sum(axis=1).argmax()]]
    return float(plateau.mean() if len(plateau) >= N_BANDS / 2 else FALLING * levels.min())


def sigma_bound(frames: np.ndarray) -> float:
    """The most noise that frames of (count, FRAME) samples can hold."""
    return MARGIN * min(_difference_sigma(frames), _floor_sigma(frames))
