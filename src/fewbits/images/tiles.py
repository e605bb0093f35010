"""Grouped denoising of a whole image, a tile at a time, so that memory does not grow with the image.

A tile's channels are turned into components with white noise, denoised, and turned back.
"""

import math
from collections.abc import Callable
from itertools import count, pairwise, product

import numpy as np
import scipy.fft
from scipy import ndimage

from fewbits.images.groups import denoise_components
from fewbits.images.layout import rounded
from fewbits.images.noise.bands import N_BANDS
from fewbits.images.noise.model import Noise
from fewbits.images.schedules import Pass, Sides, plan
from fewbits.runtime.threads import map_blocks, thread_count

TILE_VALUES = 2**20  # in all channels together, but for the margins
LEAST_TILE = 2**14  # pixels
MARGINS = {1: 512, 2: 20, 3: 6}  # by the number of axes
LEAST_GAIN = 0.3  # whitening takes no band to have under this share of the strongest band's noise
FARTHEST = 1e5  # noise deviations from the median; float32 cannot see noise beyond
MOST_MATCHED = 3
Region = tuple[slice, ...]


def _tiles(shape: Sides, n_channels: int) -> list[tuple[Region, Region]]:
    """Each tile, and the same with its margins. Tiles are as near to cubes as the image allows."""
    margin = MARGINS[max(1, sum(side > 1 for side in shape))]
    parts = [1, 1, 1]
    while math.prod(shape) > max(LEAST_TILE, TILE_VALUES // n_channels) * math.prod(parts):
        parts[int(np.argmax(np.divide(shape, parts)))] += 1
    cuts = [pairwise([side * number // n for number in range(n + 1)]) for side, n in zip(shape, parts)]
    return [
        (tuple(slice(a, b) for a, b in tile), tuple(slice(max(a - margin, 0), b + margin) for a, b in tile))
        for tile in product(*cuts)
    ]


def _slices_alike(planes: np.ndarray, noise: Noise) -> bool:
    """Whether a step between slices changes the picture little more than a few steps within one."""
    depth, height, width = planes.shape[1:]
    if depth == 1 or min(height, width) < 16:
        return True
    channel = int(np.abs(noise.basis[:, 0]).argmax())
    firsts = np.unique(np.linspace(0, depth - 2, 8).astype(int))
    middle = planes[channel, :, max(0, height // 2 - 256) : height // 2 + 256]
    near, far = (middle[firsts + step].astype(np.float64) / noise.scales[channel] for step in (0, 1))
    return bool(np.abs(near - far).mean() < np.abs(near[:, :, 4:] - near[:, :, :-4]).mean() * 1.05)


def _noise_filter(spectrum: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The noise's deviation at each cosine of a slice."""
    radii = np.hypot(*np.ix_(*(np.arange(side) * 8 / side for side in shape)))
    levels = spectrum.clip(min=LEAST_GAIN * spectrum.max())
    return np.interp(radii, np.arange(1, N_BANDS + 1), levels).astype(np.float32)


def _coloured(component: np.ndarray, spectrum: np.ndarray, power: int) -> np.ndarray:
    """Filter by a power of the noise's spectrum: −1 makes that noise white, and 1 undoes it."""
    if spectrum.min() == spectrum.max():
        return component * np.float32(spectrum[0] ** power)
    cosines = scipy.fft.dctn(component, axes=(1, 2), norm="ortho")
    cosines *= _noise_filter(spectrum, component.shape[1:]) ** power
    return scipy.fft.idctn(cosines, axes=(1, 2), norm="ortho", overwrite_x=True)


def _denoise_tile(tile: np.ndarray, noise: Noise, passes: list[Pass], advance: Callable[[], None]) -> np.ndarray:
    """Only the noise goes through float32, and is taken from the exact values."""
    values = tile.astype(np.float64, order="C")
    scales = np.where(noise.scales > 0, noise.scales, 1)[:, None, None, None]
    centres = np.median(values.reshape(len(values), -1)[:, ::17], axis=1)[:, None, None, None]
    standard = ((values - centres) / scales).clip(-FARTHEST, FARTHEST).astype(np.float32)
    variance = np.ones_like(standard)
    for channel, law in enumerate(noise.laws):
        if not law.constant:
            variance[channel] = law(ndimage.uniform_filter(values[channel], (1, 3, 3)))

    noisy = noise.spectra.any(axis=1)
    basis, spectra = noise.basis[:, noisy].astype(np.float32), noise.spectra[noisy]
    components = np.tensordot(basis.T, standard, 1)
    white = np.stack([_coloured(component, spectrum, -1) for component, spectrum in zip(components, spectra)])
    signal = (noise.detail - noise.variances)[noisy]
    n_matched = max(1, int(np.sum(signal[:MOST_MATCHED] > signal[0] / 4)))
    white -= denoise_components(white, np.tensordot(basis.T**2, variance, 1), passes, n_matched, advance)
    removed = np.stack([_coloured(component, spectrum, 1) for component, spectrum in zip(white, spectra)])
    values -= np.tensordot(basis, removed, 1) * scales
    return values


def denoise_planes(
    planes: np.ndarray, out: np.ndarray, noise: Noise, effort: str, update: Callable[[float], None]
) -> None:
    """Denoise (channels, depth, height, width) into `out`. `update` is told the share that is done."""
    n_channels, depth, height, width = planes.shape
    level = noise.spectra[0, 2] ** 2 or 1e-12
    signal_to_noise = math.sqrt(max(noise.contrast[0] ** 2 - noise.variances[0], 0) / level)
    passes = plan(effort, (depth, height, width), signal_to_noise, _slices_alike(planes, noise))
    tiles, done = _tiles((depth, height, width), n_channels), count(1)

    def advance() -> None:
        update(next(done) / (len(tiles) * len(passes)))

    def work(block: slice) -> None:
        for tile, padded in tiles[block]:
            clean = _denoise_tile(planes[:, *padded], noise, passes, advance)
            inner = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(tile, padded))
            out[:, *tile] = rounded(clean[:, *inner], out.dtype)

    # Threads take a tile each if there are plenty, and otherwise share each pass. The result is the same.
    map_blocks(work, len(tiles), 1 if len(tiles) >= 4 * thread_count() else len(tiles))
