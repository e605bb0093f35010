"""Reading the noise from the noisy image itself.

Where an image is flattest, what is left is noise (Ponomarenko et al. 2007; Colom and Buades 2013):

1. Take the cosine transform of many 8 × 8 blocks, leaving out those that are clipped.
2. In each channel, fit the noise's variance against brightness, and divide by it.
3. Turn the channels to their principal components.
4. In each component, measure each band of frequencies on the blocks that are flattest in the other bands.
5. Where texture leaves no block flat, bound the noise by a photo's colour differences, or else by the finest band.

Signals and small images have too few flat blocks. Their noise is taken to be white, and is read from eigenvalues.
"""

import math
from itertools import combinations

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from fewbits.images.noise import BAND_SIZES, BANDS, N_BANDS, BrightnessLaw, Noise
from fewbits.runtime.errors import InputError
from fewbits.runtime.memory import require_memory

SIDE = 8
MOST_BLOCKS, LEAST_BLOCKS = 40_000, 4_000
MOST_VALUES = 8_000_000  # in all channels' blocks together
FLAT_SHARE, LEAST_FLAT = 0.05, 100
BRIGHTNESS_BINS = 10
NO_NOISE = 1e-6  # of the range within a block
WHITE_SLOPE = 1.15  # white noise falls by less than this from band 6 to band 8
JPEG_SLOPE = 0.65  # from band 4 to 6. JPEG drops fine noise from flat blocks, but not from the others
TEXTURE_SLOPE = 1.4  # a fall by more than this from band 2 to the middle bands is the picture's
MOST_TEXTURE = 6  # times the colour differences' level. Beyond, compression has emptied them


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
    """Of 64 pixels if it can be, and smaller if there would be too few for their covariance."""
    _, height, width = shape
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
    return hidden.mean(axis=1) <= 0.1


def _usable(clear: np.ndarray) -> np.ndarray:
    """In a drawing or a page of text, the few blocks that are not plain are no sample of its noise."""
    return clear if clear.mean() >= 0.2 else np.ones_like(clear)


def _eigenvalue_sigma(blocks: np.ndarray) -> float:
    """The noise's eigenvalues are the longest run of the smallest whose mean is their median (Chen et al. 2015)."""
    values = np.linalg.eigvalsh(np.atleast_2d(np.cov(blocks.T))).clip(min=0)
    while len(values) > 1 and values.mean() > np.median(values):
        values = values[:-1]
    return float(np.sqrt(values.mean()))


def _flattest(roughness: np.ndarray, share: float) -> np.ndarray:
    count = min(len(roughness), max(LEAST_FLAT, int(share * len(roughness))))
    return np.argpartition(roughness, count - 1)[:count]


def _brightness_law(brightness: np.ndarray, energies: np.ndarray) -> BrightnessLaw:
    """A channel's law, from its upper bands. energies is (blocks, bands).

    Texture only adds to what a range of brightness shows, so the law is the highest line under all the ranges.
    """
    roughness = energies[:, :3].sum(axis=1)
    upper = energies[:, 4:].sum(axis=1) / BAND_SIZES[4:].sum()
    darkest, brightest = np.quantile(brightness, [0.001, 0.999])
    bins = np.digitize(brightness, np.linspace(darkest, brightest, BRIGHTNESS_BINS + 1)[1:-1])
    members = [np.flatnonzero(bins == number) for number in range(BRIGHTNESS_BINS)]
    flat = [some[_flattest(roughness[some], 0.1)] for some in members if len(some) >= LEAST_FLAT]
    if len(flat) < 3:
        return BrightnessLaw()
    x = np.array([brightness[some].mean() for some in flat])
    y = np.array([upper[some].mean() for some in flat])
    lines = [y[i] + (y[j] - y[i]) * (x - x[i]) / (x[j] - x[i]) for i, j in combinations(range(len(x)), 2)]
    line = max((line for line in lines if (line <= y + 1e-9 * y.max()).all()), key=np.sum)
    ends = line[[0, -1]].clip(min=y.min() / 2)
    if ends.max() < 1.5 * ends.min() or not ends.min():
        return BrightnessLaw()
    typical = np.interp(brightness, x[[0, -1]], ends).mean()
    return BrightnessLaw((x[0], x[-1]), (ends[0] / typical, ends[1] / typical))


def _band_levels(energies: np.ndarray) -> np.ndarray:
    """The deviation in each band. Choosing blocks by the band that is measured would bias it low."""
    levels = np.empty(N_BANDS)
    for band in range(N_BANDS):
        roughness = energies[:, :5] @ (np.arange(5) != band)
        levels[band] = np.sqrt(energies[_flattest(roughness, FLAT_SHARE), band].mean() / BAND_SIZES[band])
    return levels


def _middle(levels: np.ndarray) -> float:
    return float(np.sqrt(np.mean(levels[3:5] ** 2)))


def _upper(levels: np.ndarray) -> float:
    return float(np.sqrt(np.average(levels[5:] ** 2, weights=BAND_SIZES[5:])))


def _texture_hides_white_noise(luma: np.ndarray, chroma: np.ndarray) -> bool:
    """Whether a photo's brightness falls with frequency, as texture does, while its faintest colour is white noise.

    Texture is mostly in the brightness. JPEG and demosaicing leave no white noise in the colours.
    """
    white = chroma[2] <= 1.6 * _upper(chroma)
    falls = _middle(luma) > WHITE_SLOPE * luma[-1]
    return bool(white and falls and luma[-1] <= MOST_TEXTURE * _upper(chroma))


def _spectrum(levels: np.ndarray, photo: bool, chroma: bool) -> np.ndarray:
    """The noise's part of a component's levels. The picture itself shows in the low bands."""
    middle, upper = _middle(levels), _upper(levels)
    if levels[5] <= WHITE_SLOPE * levels[7] and middle <= 2 * upper:
        return np.full(N_BANDS, min(upper, middle))
    if chroma:  # its noise is coarse, and its fine detail is mostly false colour from the edges
        ceiling = min(levels[1], 3 * levels[2])
        return levels.clip(0.8 * ceiling, ceiling)
    if levels[5] >= JPEG_SLOPE * levels[3]:
        textured = not photo and levels[1] > TEXTURE_SLOPE * middle
        return np.full(N_BANDS, min(middle, levels[-1]) if textured else middle)
    return levels.clip(max=levels[3])


def _band_energies(cosines: np.ndarray) -> np.ndarray:
    return cosines**2 @ BANDS


def _principal(blocks: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The basis, detail and contrast of a Noise."""
    noisy = scales > 0
    if not noisy.any():
        return np.zeros((len(scales), 0)), np.zeros(0), 0.0
    blocks = blocks[noisy, :: max(1, blocks.shape[1] // 4000)] / scales[noisy, None, None]
    blocks = (blocks - np.median(blocks[:, :, :1], axis=1, keepdims=True)).clip(-1e5, 1e5)
    within = (blocks - blocks.mean(axis=2, keepdims=True)).reshape(len(blocks), -1)
    detail, vectors = np.linalg.eigh(within @ within.T / within.shape[1])
    basis = np.zeros((len(scales), len(blocks)))
    basis[noisy] = vectors[:, ::-1]
    return basis, detail[::-1], float(np.tensordot(vectors[:, -1], blocks, 1).std())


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


def estimate_noise(planes: np.ndarray) -> Noise:
    """The noise of (channels, depth, height, width). It is measured within slices."""
    block = _block_shape(planes.shape[1:])
    blocks = _sample_blocks(planes, block)
    if blocks.shape[1] < 4 * blocks.shape[2] or blocks.shape[2] < 4:
        raise InputError(f"an image of {planes[0].size} values is too small to estimate its noise from. Give sigma.")
    units = np.abs(blocks).max(axis=(1, 2)).clip(min=1e-300)  # squares must neither overflow nor vanish
    scaled = blocks / units[:, None, None]
    clear = np.array([_usable(_unclipped(channel)) for channel in scaled])
    span = np.array([np.ptp(np.quantile(channel[kept, 0], [0.001, 0.999])) for channel, kept in zip(blocks, clear)])
    if block != (SIDE, SIDE):
        sigmas = np.array([_eigenvalue_sigma(channel[kept]) for channel, kept in zip(scaled, clear)])
        return _white(blocks, sigmas * units, span)

    brightness = blocks.mean(axis=2)
    scaled -= scaled[:, :, :1].copy()  # so that a plain block has no energy at all
    cosines = scipy.fft.dctn(scaled.reshape(*scaled.shape[:2], *block), axes=(2, 3), norm="ortho").reshape(scaled.shape)
    laws, levels = [], np.empty(len(planes))
    for channel, kept in enumerate(clear):
        energies = _band_energies(cosines[channel, kept])
        laws.append(_brightness_law(brightness[channel, kept], energies))
        energies /= laws[-1](brightness[channel, kept])[:, None]
        levels[channel] = _band_levels(energies)[3:5].mean()
    scales = _above_rounding(levels * units, blocks)
    basis, detail, contrast = _principal(blocks, scales)
    cosines /= np.where(scales > 0, levels, 1)[:, None, None]
    variances = np.array([law(channel) for law, channel in zip(laws, brightness)])
    kept = _usable(np.logical_and.reduce(clear))
    photo = basis.shape == (3, 3) and (basis[:, 0] * np.sign(basis[0, 0]) > 0.3).all()  # brightness leads
    measured, spectra = np.empty((2, len(detail), N_BANDS))
    for number, weights in enumerate(basis.T):
        energies = _band_energies(np.tensordot(weights, cosines, 1)) / (weights**2 @ variances)[:, None]
        measured[number] = _band_levels(energies[kept])
        spectra[number] = _spectrum(measured[number], photo, chroma=photo and number > 0)
    if photo and _texture_hides_white_noise(measured[0], measured[-1]):
        spectra[:] = min(map(_upper, measured))
    return Noise(scales, basis, spectra, laws, detail, contrast, span)
