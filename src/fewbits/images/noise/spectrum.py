"""How much of what the flattest blocks hold is noise, and how much is texture.

Denoising does harm once its level is over √2 times the true one, while too low a level only gains less. So:

1. White noise is bounded by the finest band, and is taken to be lower if the spectrum is still falling there, or if
   that band grows with the blocks' roughness.
2. More than that counts as noise only as far as there is evidence for it: flat areas, noise in the colours, or a
   spectrum that was level before JPEG.
3. If a photo's colours hold white noise, nothing has smoothed the noise or mixed the channels. What the brightness
   holds beyond that is texture, unless it is white too.

Each piece of evidence is a share from 0 to 1. Their constants were fitted on photos that no test or benchmark uses.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np

from fewbits.images.noise.bands import BAND_SIZES, N_BANDS, RADII, band_energies, flattest, pooled, to_pixels
from fewbits.images.noise.jpeg import unquantised_levels

LOW, MIDDLE, UPPER = slice(1, 3), slice(3, 5), slice(5, None)
CORNER = RADII > 8.4  # the five finest cosines
FLAT_SHARE = 0.05
WHITE_SLOPE = 1.15  # white noise falls by less than this over the upper bands
JPEG_SLOPE = 0.65  # from band 3 to 5. JPEG drops fine noise from flat blocks, but not from the others
CHROMA_TRUST = 5  # times the brightness's, since colours hold little texture
CHROMA_RATIO = 2  # the most by which one colour's noise exceeds the other's
WHITE_CHROMA = 1.5  # from band 3 on. Demosaicing, JPEG and cameras' filters make the colours' noise fall by more
CEILING_MARGIN = 1.1  # for sampling error
FULL_SAMPLE = 128**2  # pixels. With fewer, blocks may agree by chance
LEAST_SHARE = 0.2  # less would gain little, and could still be much of a strong pattern
LEAST_LEVEL = 1e-3  # a component with less noise is left alone
TINY = 1e-9  # keeps the ratios of empty bands finite


def _roughness(energies: np.ndarray, band: int) -> np.ndarray:
    """Choosing blocks by the band that is measured would bias it low, so that band is left out."""
    return energies[:, :5] @ (np.arange(5) != band)


def flat_levels(energies: np.ndarray) -> np.ndarray:
    """The standard deviation in each band, on the flattest blocks. energies is (blocks, bands)."""
    means = [energies[flattest(_roughness(energies, band), FLAT_SHARE), band].mean() for band in range(N_BANDS)]
    return np.sqrt(means / BAND_SIZES)


def _level_between(energies: np.ndarray, start: float, stop: float) -> float:
    """Up to a constant factor, between two quantiles of blocks that are sorted by roughness."""
    n_blocks = len(energies)
    return float(np.sqrt(energies[int(start * n_blocks) : ceil(stop * n_blocks)].mean()))


def _anisotropy(cosines: np.ndarray) -> float:
    """How many times steeper these blocks are in one direction than across it, leaving out their shading."""
    blocks = to_pixels(cosines * (RADII > 1.5))
    down, across = np.diff(blocks, axis=1), np.diff(blocks, axis=2)
    gradients = np.stack([down[:, :, 1:] + down[:, :, :-1], across[:, 1:] + across[:, :-1]]).reshape(2, -1)
    weakest, strongest = np.linalg.eigvalsh(gradients @ gradients.T).clip(min=TINY**2)
    return float(np.sqrt(strongest / weakest))


@dataclass
class Measurement:
    """Of one component, in its units."""

    levels: np.ndarray  # (bands,) on the flattest blocks
    corner: float  # the same for the CORNER
    steadiness: float  # the finest band's level on the flattest tenth of the blocks, over that on the next fifth
    anisotropy: float  # of the flattest blocks
    low_energies: np.ndarray  # (blocks,) in the LOW bands, from the flattest block to the roughest
    contrast: float  # the standard deviation over the whole image

    @classmethod
    def of(cls, cosines: np.ndarray, contrast: float) -> "Measurement":
        energies = band_energies(cosines)
        roughness = _roughness(energies, N_BANDS)
        flat = cosines[flattest(roughness, FLAT_SHARE)]
        corner = np.sqrt(np.mean(flat[:, CORNER] ** 2))
        low = np.sum([energies[np.argsort(_roughness(energies, band)), band] for band in range(N_BANDS)[LOW]], axis=0)
        finest = energies[np.argsort(roughness), -1] + TINY**2
        steadiness = _level_between(finest, 0, 0.1) / _level_between(finest, 0.1, 0.3)
        return cls(flat_levels(energies) + TINY, corner + TINY, steadiness, _anisotropy(flat), low + TINY**2, contrast)

    @property
    def middle(self) -> float:
        return pooled(self.levels, MIDDLE)

    @property
    def white_bound(self) -> float:
        return min(self.levels[-1], self.middle)


def _share(ratio: float, power: float) -> float:
    return min(ratio, 1.0) ** power


def _white_level(component: Measurement) -> float:
    """Noise makes a spectrum level off, either all the way from the middle bands or at least in the corner."""
    from_middle = _share(1.1 * component.levels[-1] / component.middle, 4)
    in_corner = _share(1.05 * component.corner / pooled(component.levels, slice(5, 7)), 3)
    share = max(from_middle, in_corner) * _share(component.steadiness, 1.5)
    return component.white_bound * share * (share >= LEAST_SHARE)


def _flat_area_evidence(component: Measurement) -> float:
    """Blocks of noise agree with one another, have no slow waves and no direction, and are faint beside the picture."""
    low = component.low_energies
    disagreement = _level_between(low, 0.2, 0.4) / _level_between(low, 0, FLAT_SHARE)
    waviness = component.levels[0] / component.levels[2]
    faintness = component.contrast / component.middle
    in_part = _share(0.69 * faintness**0.75 / (disagreement * waviness), 6)
    throughout = _share(1.06 * _level_between(low, 0, 0.3) / _level_between(low, 0.5, 0.8), 30)  # a dark frame
    return max(in_part, throughout) * _share(1.5 / disagreement, 4) * _share(1.18 / component.anisotropy, 8)


def _colour_evidence(luma: Measurement, chroma: Measurement) -> float:
    """A sensor's noise is about as strong in the colours as in the brightness. Texture is far weaker there."""
    return _share(1.2 * np.max(chroma.levels[:3] / luma.levels[:3]), 2)


def _jpeg_evidence(picture: np.ndarray) -> float:
    levels = unquantised_levels(picture)
    middle, upper = (levels[bands][~np.isnan(levels[bands])] for bands in (MIDDLE, UPPER))
    return _share(1.1 * upper.min() / middle.mean(), 3) if len(middle) and len(upper) else 0.0


def _spectrum_if_flat(component: Measurement, chroma: bool) -> np.ndarray:
    """The noise, if the flattest blocks hold no texture. Shading still shows in their low bands."""
    levels, middle, upper = component.levels, component.middle, pooled(component.levels, UPPER)
    if levels[5] <= WHITE_SLOPE * levels[7] and middle <= 2 * upper:
        return np.full(N_BANDS, min(upper, middle))
    if chroma:  # its noise is coarse, and its fine detail is mostly false colour from the edges
        ceiling = min(levels[1], 3 * levels[2])
        return levels.clip(0.8 * ceiling, ceiling)
    if levels[5] >= JPEG_SLOPE * levels[3]:
        return np.full(N_BANDS, middle)
    return levels.clip(max=levels[3])


def _ceilings(components: list[Measurement], step: float) -> np.ndarray:
    """The most noise that a photo's colours allow in each component. Under half a `step`, theirs is only rounding."""
    luma, *colours = components
    levels = colours[-1].levels
    if levels[2] > WHITE_CHROMA * levels[-1] or levels[-1] < max(step / 2, LEAST_LEVEL):
        return np.full(len(components), np.inf)
    bounds = np.array([colour.white_bound for colour in colours])
    implied = np.sqrt(np.mean(bounds**2))  # of independent channels, even if their levels differ
    levels_off = luma.levels[6] <= WHITE_SLOPE * luma.corner
    return CEILING_MARGIN * np.array([np.inf if levels_off else implied, *bounds])


def noise_spectra(
    components: list[Measurement], planes: np.ndarray, photo: bool, printed: bool, step: float
) -> np.ndarray:
    """(components, bands), for (channels, depth, height, width) whose values lie `step` apart in the components' units.

    A `photo` has brightness and then two colours. In a `printed` image, blocks agree because letters do.
    """
    trusts = [_flat_area_evidence(component) for component in components]
    if photo:
        trusts[0] = max(trusts[0], _colour_evidence(components[0], components[-1]))
    trusts = [trust * _share(planes[0].size / FULL_SAMPLE, 1) * (not printed) for trust in trusts]
    if trusts[0] < 1:
        trusts[0] = max(trusts[0], _jpeg_evidence(planes[:, 0]))
    if photo:
        trusts[1:] = [min(1.0, CHROMA_TRUST * trusts[0])] * 2
    trusts = [trust * (trust >= LEAST_SHARE) for trust in trusts]
    shared = _white_level(components[-1])  # noise that is independent between channels is in every component
    white = np.array([max(_white_level(component), min(shared, component.white_bound)) for component in components])
    if_flat = np.array([_spectrum_if_flat(one, chroma=photo and number > 0) for number, one in enumerate(components)])
    if photo:  # texture in a strong colour fills one of the two
        if_flat[1] = if_flat[1].clip(max=CHROMA_RATIO * if_flat[2].max())
    spectra = np.maximum(white[:, None], np.array(trusts)[:, None] * if_flat)
    if photo:
        spectra = spectra.clip(max=_ceilings(components, step)[:, None])
    return spectra * (spectra.max(axis=1, keepdims=True) > LEAST_LEVEL)
