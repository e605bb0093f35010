"""Reading the noise from the noisy image itself.

Where an image is flattest, what is left is noise (Ponomarenko et al. 2007; Colom and Buades 2013):

1. Take the cosine transform of many 8 × 8 blocks, leaving out those that are clipped.
2. In each channel, fit the noise's variance against brightness, and divide by it.
3. Turn the channels to their principal components.
4. In each component, measure each band of frequencies on the blocks that are flattest in the other bands.
5. Decide how much of that is noise, and how much is texture.

Signals and tiny images have too few such blocks. Their noise is taken to be white.
"""

import math
from itertools import combinations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fewbits.images.noise.bands import BAND_SIZES, N_BANDS, SIDE, band_energies, flattest, to_cosines
from fewbits.images.noise.model import BrightnessLaw, Noise
from fewbits.images.noise.signals import FRAME, eigenvalue_sigma, sigma_bound
from fewbits.images.noise.spectrum import MIDDLE, TINY, Measurement, flat_levels, noise_spectra
from fewbits.runtime.errors import InputError
from fewbits.runtime.memory import require_memory

MOST_BLOCKS, LEAST_BLOCKS = 40_000, 4_000
MOST_VALUES = 8_000_000  # in all channels' blocks together
BRIGHTNESS_BINS, LEAST_IN_BIN = 10, 100
NOISE_AGREEMENT = 0.74  # the lower quartile of blocks' energies over their mean: noise gives at least this
NO_NOISE = 1e-6  # of the range within a block


def _sample_blocks(planes: np.ndarray, block: tuple[int, int]) -> np.ndarray:
    """Blocks from all over the slices, as (channels, blocks, pixels)."""
    windows = sliding_window_view(planes, block, axis=(2, 3))
    n_places = math.prod(windows.shape[1:4])
    n_blocks = min(n_places // 4, MOST_BLOCKS, MOST_VALUES // (len(planes) * math.prod(block)))
    n_blocks = min(max(n_blocks, LEAST_BLOCKS), n_places)
    require_memory(32 * len(planes) * n_blocks * math.prod(block), f"{len(planes)} channels")
    chosen = np.sort(np.random.default_rng(0).choice(n_places, n_blocks, replace=False))
    depths, tops, lefts = np.unravel_index(chosen, windows.shape[1:4])
    blocks = windows[:, depths, tops, lefts]
    return blocks.reshape(len(planes), n_blocks, -1).astype(np.float64)


def _block_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Square if enough fit. Otherwise of 64 pixels, or smaller if there would be too few for their covariance."""
    depth, height, width = shape
    if min(height, width) >= SIDE and depth * (height - SIDE + 1) * (width - SIDE + 1) >= SIDE**2:
        return SIDE, SIDE
    if math.prod(shape) < 40 * SIDE**2:
        return min(height, 3), min(width, 3 if height > 1 else SIDE)
    rows = min(height, SIDE)
    return rows, min(width, SIDE**2 // rows)


def _unclipped(blocks: np.ndarray) -> np.ndarray:
    """Which of a channel's blocks are clear of its extremes and of a plain border, both of which hide noise."""
    plain = blocks[np.ptp(blocks, axis=1) == 0, 0]
    values, counts = np.unique(plain, return_counts=True)
    hidden = (blocks == blocks.min()) | (blocks == blocks.max())
    if len(plain):
        hidden |= blocks == values[counts.argmax()]
    return _usable(hidden.mean(axis=1) <= 0.1)


def _usable(clear: np.ndarray) -> np.ndarray:
    """In a drawing or a page of text, the few blocks that are not plain are no sample of its noise."""
    return clear if clear.mean() >= 0.2 else np.ones_like(clear)


def _is_print(blocks: np.ndarray) -> bool:
    """Whether many of a channel's blocks have strong marks beside a whole row or column that is level."""
    pixels, span = blocks.reshape(-1, SIDE, SIDE), np.ptp(blocks)
    calmest_line = np.minimum(np.ptp(pixels, axis=1), np.ptp(pixels, axis=2)).min(axis=1)
    contrast = np.ptp(blocks, axis=1)
    return bool(np.mean((contrast > span / 3) & (calmest_line < contrast / 12)) > 0.3)


def _two_valued(blocks: np.ndarray) -> bool:
    return all(((channel == channel.min()) | (channel == channel.max())).all() for channel in blocks)


def _least_step(blocks: np.ndarray) -> float:
    """What a channel's values have been rounded to, whatever their type is now."""
    return float(np.diff(np.unique(blocks[:, 0])).min(initial=np.ptp(blocks)))


def _brightness_law(brightness: np.ndarray, energies: np.ndarray) -> BrightnessLaw:
    """A channel's law, from its upper bands. energies is (blocks, bands).

    Texture only adds to what a range of brightness shows, so the law is the highest line under all the ranges.
    It slopes only as far as the flat blocks of its noisier half agree with one another, as those of noise do.
    """
    roughness = energies[:, :3].sum(axis=1)
    upper = energies[:, 4:].sum(axis=1) / BAND_SIZES[4:].sum()
    darkest, brightest = np.quantile(brightness, [0.001, 0.999])
    bins = np.digitize(brightness, np.linspace(darkest, brightest, BRIGHTNESS_BINS + 1)[1:-1])
    members = [np.flatnonzero(bins == number) for number in range(BRIGHTNESS_BINS)]
    flat = [some[flattest(roughness[some], 0.1)] for some in members if len(some) >= LEAST_IN_BIN]
    if len(flat) < 3:
        return BrightnessLaw()
    x = np.array([brightness[some].mean() for some in flat])
    y = np.array([upper[some].mean() for some in flat])
    if not y.min():
        return BrightnessLaw()
    lines = [y[i] + (y[j] - y[i]) * (x - x[i]) / (x[j] - x[i]) for i, j in combinations(range(len(x)), 2)]
    line = max((line for line in lines if (line <= y + 1e-9 * y.max()).all()), key=np.sum)
    ends = line[[0, -1]].clip(min=y.min() / 2)
    agreement = np.array([np.quantile(upper[some], 0.25) for some in flat]) / y + TINY
    expected = min(NOISE_AGREEMENT, agreement[y.argmin()])  # less after JPEG, which empties some blocks
    trust = min(1.0, np.median(agreement[line >= np.median(line)]) / expected) ** 8
    ends = ends.min() + trust * (ends - ends.min())
    if ends.max() < 1.5 * ends.min():
        return BrightnessLaw()
    typical = np.interp(brightness, x[[0, -1]], ends).mean()
    return BrightnessLaw((x[0], x[-1]), (ends[0] / typical, ends[1] / typical))


def _principal(blocks: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The basis, detail and contrast of a Noise."""
    noisy = scales > 0
    if not noisy.any():
        return np.zeros((len(scales), 0)), np.zeros(0), np.zeros(0)
    blocks = blocks[noisy, :: max(1, blocks.shape[1] // 4000)] / scales[noisy, None, None]
    blocks = (blocks - np.median(blocks[:, :, :1], axis=1, keepdims=True)).clip(-1e5, 1e5)
    within = (blocks - blocks.mean(axis=2, keepdims=True)).reshape(len(blocks), -1)
    detail, vectors = np.linalg.eigh(within @ within.T / within.shape[1])
    basis = np.zeros((len(scales), len(blocks)))
    basis[noisy] = vectors[:, ::-1]
    contrast = np.tensordot(basis[noisy].T, blocks, 1).std(axis=(1, 2))
    return basis, detail[::-1], contrast


def _above_rounding(sigmas: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """0 for each channel whose noise is no more than rounding errors."""
    return np.where(sigmas > NO_NOISE * np.median(np.ptp(blocks, axis=2), axis=1), sigmas, 0)


def _white(blocks: np.ndarray, sigmas: np.ndarray, span: np.ndarray) -> Noise:
    sigmas = _above_rounding(sigmas, blocks)
    basis, detail, contrast = _principal(blocks, sigmas)
    laws = [BrightnessLaw()] * len(sigmas)
    return Noise(sigmas, basis, np.ones((len(detail), N_BANDS)), laws, detail, contrast, span)


def white_noise(planes: np.ndarray, sigma: float) -> Noise:
    """Noise of a known level, independent between the channels of (channels, depth, height, width)."""
    blocks = _sample_blocks(planes, _block_shape(planes.shape[1:]))
    return _white(blocks, np.full(len(planes), float(sigma)), np.ptp(blocks, axis=(1, 2)))


def _white_sigmas(planes: np.ndarray, blocks: np.ndarray, clear: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Of each channel of a signal or a tiny image."""
    sigmas = [eigenvalue_sigma(channel[kept] / unit) for channel, kept, unit in zip(blocks, clear, units)]
    if planes.shape[3] < 2 * FRAME:
        return np.array(sigmas) * units
    frames = _sample_blocks(planes, (1, FRAME)) / units[:, None, None]
    bounds = [sigma_bound(channel[_unclipped(channel)]) for channel in frames]
    return np.minimum(sigmas, bounds) * units


def estimate_noise(planes: np.ndarray) -> Noise:
    """The noise of (channels, depth, height, width). It is measured within slices."""
    block = _block_shape(planes.shape[1:])
    blocks = _sample_blocks(planes, block)
    _, n_blocks, n_pixels = blocks.shape
    if block != (SIDE, SIDE) and (n_blocks < 4 * n_pixels or n_pixels < 4):
        raise InputError(f"an image of {planes[0].size} values is too small to estimate its noise from. Give sigma.")
    units = np.abs(blocks).max(axis=(1, 2)).clip(min=1e-300)  # squares must neither overflow nor vanish
    clear = np.array([_unclipped(channel) for channel in blocks])
    span = np.array([np.ptp(np.quantile(channel[kept, 0], [0.001, 0.999])) for channel, kept in zip(blocks, clear)])
    if _two_valued(blocks):  # a bitmap or a mask
        return _white(blocks, np.zeros(len(blocks)), span)
    if block != (SIDE, SIDE):
        return _white(blocks, _white_sigmas(planes, blocks, clear, units), span)

    scaled = blocks / units[:, None, None]
    brightness = blocks.mean(axis=2)
    cosines = to_cosines(scaled - scaled[:, :, :1])  # so that a plain block has no energy at all
    laws, levels = [], np.empty(len(planes))
    for channel, kept in enumerate(clear):
        energies = band_energies(cosines[channel, kept])
        laws.append(_brightness_law(brightness[channel, kept], energies))
        energies /= laws[-1](brightness[channel, kept])[:, None]
        levels[channel] = flat_levels(energies)[MIDDLE].mean()
    scales = _above_rounding(levels * units, blocks)
    if not scales.any():
        return _white(blocks, scales, span)

    basis, detail, contrast = _principal(blocks, scales)
    cosines /= np.where(scales > 0, levels, 1)[:, None, None]
    variances = np.array([law(channel) for law, channel in zip(laws, brightness)])
    kept = _usable(np.logical_and.reduce(clear))
    components = []
    for weights, deviation in zip(basis.T, contrast):
        component = np.tensordot(weights, cosines, 1) / np.sqrt(weights**2 @ variances)[:, None]
        components.append(Measurement.of(component[kept], deviation))
    photo = basis.shape == (3, 3) and (basis[:, 0] * np.sign(basis[0, 0]) > 0.3).all()  # brightness leads
    printed = _is_print(blocks[0, kept])
    step = max(_least_step(channel) / scale for channel, scale in zip(blocks, scales) if scale)
    spectra = noise_spectra(components, planes, photo, printed, step)
    return Noise(scales, basis, spectra, laws, detail, contrast, span)
