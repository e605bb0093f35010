"""Denoising and inpainting with atoms learned from the damaged image itself (Elad and Aharon 2006)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage

from fewbits.dictionary.coders import Coder
from fewbits.dictionary.dct import dct_dictionary
from fewbits.dictionary.ksvd import KSVD
from fewbits.images.frames import Shape, as_picture, channel_means, drawn, grid, patch_shape, rebuild
from fewbits.io.images import without_alpha
from fewbits.kernels.sparse import add_decoded
from fewbits.runtime.errors import InputError, check_amount, check_count
from fewbits.runtime.progress import progress

TRAINING_PATCHES = 60_000
MARGIN = 1.6  # standard deviations above the noise's mean energy; the paper's 64·(1.15σ)² is 1.9
OWN_WEIGHT = 0.3  # of the noisy pixel, beside patches of weight at most 1
MOST_PATCHES = 4_000_000  # past this the default stride grows
ROUNDS, FIRST_LEVEL, LAST_LEVEL = 24, 0.6, 0.03  # inpainting; levels are shares of the image's standard deviation


def _patch(picture: np.ndarray, size: int | None, ndim: int) -> Shape:
    if size is not None:
        return patch_shape(size, picture.shape[: min(ndim, 2)])
    side = 8 if picture.shape[2] < 3 else 6
    width = min(picture.shape[1], side**2 // min(len(picture), side))  # a narrow image gets long patches
    return min(len(picture), side**2 // min(width, side)), width


def _like(image: Any, picture: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """`picture` with new colours, in the shape and type of `image`."""
    if picture.dtype.kind != "f":
        limits = (0, 1) if picture.dtype == bool else (np.iinfo(picture.dtype).min, np.iinfo(picture.dtype).max)
        colours = np.rint(colours, out=colours).clip(*limits, out=colours)
    result = picture.copy()
    without_alpha(result)[:] = colours
    return result.reshape(np.shape(image))


def _standardised(colours: np.ndarray, centre: float, scale: float) -> np.ndarray:
    result = np.empty(colours.shape, np.float32)
    np.subtract(colours, np.float64(centre), out=result, casting="same_kind")
    result /= scale
    return result


def _first_atoms(patch: Shape, channels: int, n_components: int) -> np.ndarray:
    """Cosines in brightness and in two opponent colours."""
    waves = dct_dictionary(patch, -(-n_components // channels))
    return np.kron(waves, dct_dictionary(channels, channels))[:n_components]


def _allowed_error(patch: Shape, channels: int, level: float) -> float:
    freedom = max(1, (math.prod(patch) - 1) * channels)
    return level**2 * (freedom + MARGIN * math.sqrt(2 * freedom))


def _learn(rows: np.ndarray, channels: int, atoms: np.ndarray, max_error: float, max_iter: int, seed: int) -> Any:
    rows = rows - channel_means(rows, channels)
    rows = rows[np.einsum("ij,ij->i", rows, rows) > max_error]  # the others' codes are empty
    if not max_iter or len(rows) < len(atoms):
        return atoms
    learner = KSVD(len(atoms), None, max_iter=max_iter, init=atoms, max_error=max_error, random_state=seed)
    return learner.fit(rows).components_


def _cleaner(atoms: np.ndarray, channels: int, max_error: float, report: Callable[[int], None]) -> Any:
    atoms = np.ascontiguousarray(atoms, np.float32)
    code = Coder("omp", max_error=max_error).prepare(atoms, np.float32, n_rows=2**20)

    def clean(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rebuilt = channel_means(rows, channels)
        counts, indices, values = code(rows - rebuilt, None)
        add_decoded(rebuilt, np.r_[0, counts.cumsum()].astype(np.int32), indices, values, atoms)
        report(len(rows))
        return rebuilt, 1 / (1 + counts)  # each atom lets some noise through

    return clean


def _wiener(patch: Shape, channels: int) -> Any:
    """Keeps each cosine of a noisy patch in proportion to its power in the first estimate, for noise of variance 1."""
    waves = _first_atoms(patch, channels, math.prod(patch) * channels).astype(np.float32)

    def clean(rows: np.ndarray, estimates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gains = np.square(estimates @ waves.T)
        gains /= gains + 1
        gains[:, :channels] = 1  # the means
        return ((rows @ waves.T) * gains) @ waves, 1 / np.einsum("ij,ij->i", gains, gains)

    return clean


def estimate_sigma(image: Any) -> float:
    """The standard deviation of white noise in an image or signal, in its own units.

    The smallest eigenvalues of the patches' covariance are noise alone. They are taken to be the longest run whose
    mean is at its median (Chen, Zhu and Heng 2015).
    """
    colours = without_alpha(as_picture(image))
    patch = _patch(colours, None, 3)
    if colours.shape[0] * colours.shape[1] < 40 * math.prod(patch) * colours.shape[2]:  # too few for so many values
        patch = (min(patch[0], 8), 1) if patch[1] == 1 else (min(patch[0], 3), min(patch[1], 3))
    rows = drawn(colours, patch, TRAINING_PATCHES, np.random.default_rng(0)).astype(np.float64)
    if len(rows) < 4 * rows.shape[1]:
        raise InputError(f"an image of shape {np.shape(image)} is too small to estimate its noise from. Give sigma.")
    values = np.linalg.eigvalsh(np.atleast_2d(np.cov(rows.T))).clip(min=0)
    while len(values) > 1 and values.mean() > np.median(values):
        values = values[:-1]
    return float(np.sqrt(values.mean()))


def denoise(
    image: Any,
    sigma: float | None = None,
    *,
    size: int | None = None,
    stride: int | None = None,
    n_components: int = 256,
    max_iter: int = 10,
    random_state: int | None = 0,
    verbose: bool = False,
) -> np.ndarray:
    """Remove white noise from a grey or colour image, or a 1-D signal. Shape, type and alpha are kept.

    Parameters
    ----------
    sigma
        The noise's standard deviation, in the image's own units. By default it is estimated.
    size
        The side of a patch. By default 8, or 6 in colour, or a length of 64 for a signal.
    stride
        Pixels between patches. By default 1, and more from four megapixels up.
    n_components
        The number of atoms.
    max_iter
        K-SVD iterations. With 0 the atoms stay cosines.
    random_state
        The seed.
    """
    check_amount("sigma", sigma, zero=True, optional=True)
    check_count("stride", stride, optional=True)
    check_count("n_components", n_components)
    check_count("max_iter", max_iter, least=0)
    picture = as_picture(image)
    colours, patch = without_alpha(picture), _patch(picture, size, np.ndim(image))
    sigma = estimate_sigma(image) if sigma is None else sigma
    low, high, channels = float(colours.min()), float(colours.max()), colours.shape[2]
    if sigma <= 1e-6 * (high - low) or low == high:
        return np.array(image)
    centre = (low + high) / 2
    noisy, max_error = _standardised(colours, centre, sigma), _allowed_error(patch, channels, 1)
    stride = stride or min(3, math.ceil(math.sqrt(noisy[:, :, 0].size / MOST_PATCHES)))
    starts, generator = grid(noisy.shape, patch, stride), np.random.default_rng(random_state)
    with progress("Denoising", verbose) as update:
        sample, seed = drawn(noisy, patch, TRAINING_PATCHES, generator), int(generator.integers(2**31))
        atoms = _learn(sample, channels, _first_atoms(patch, channels, n_components), max_error, max_iter, seed)
        done = max_iter * len(sample)
        total = done + math.prod(map(len, starts))

        def report(n_patches: int) -> None:
            nonlocal done
            update((done := done + n_patches) / total)

        canvas = rebuild(noisy, patch, starts, _cleaner(atoms, channels, max_error, report))
        clean = canvas.mean(noisy, OWN_WEIGHT / stride**2)
        clean = rebuild(noisy, patch, starts, _wiener(patch, channels), clean).mean(noisy, 0)
    clean = clean.astype(np.result_type(picture.dtype, np.float32), copy=False)
    clean *= sigma
    clean += centre
    return _like(image, picture, clean)


def _fill_smoothly(picture: np.ndarray, missing: np.ndarray) -> None:
    """Fill the holes, in place, from a copy of half the size whose own holes are filled in the same way."""
    if not missing.any():
        return
    picture[missing] = 0
    sums, counts = picture, (~missing).astype(np.float32)
    for axis in 0, 1:
        sums, counts = (np.add.reduceat(a, np.arange(0, a.shape[axis], 2), axis) for a in (sums, counts))
    sums /= counts.clip(min=1)[:, :, None]
    _fill_smoothly(sums, counts == 0)
    guess = sums.repeat(2, 0).repeat(2, 1)[: len(picture), : picture.shape[1]]
    for _ in range(4):
        np.copyto(picture, guess, where=missing[:, :, None])
        guess = ndimage.uniform_filter(picture, (3, 3, 1))


def _missing_pixels(missing: Any, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.asarray(missing)
    if mask.shape not in (shape, shape[:2]):
        raise InputError(f"missing has shape {mask.shape}, but the image has {shape[:2]}.")
    if mask.dtype.kind not in "buif" or (mask.dtype != bool and not np.isin(mask, (0, 1, 255)).all()):
        raise InputError("missing must be True at the pixels to fill, and False elsewhere.")
    return np.count_nonzero(mask.reshape(*(*shape, 1)[:2], -1), axis=2) > 0


def inpaint(
    image: Any,
    missing: Any,
    *,
    size: int | None = None,
    n_components: int = 256,
    random_state: int | None = 0,
    verbose: bool = False,
) -> np.ndarray:
    """Fill the pixels where `missing` is true. The others, and shape, type and alpha, are kept exactly.

    A smooth first guess is denoised again and again, at a falling level, while the atoms adapt to the image.

    Parameters
    ----------
    size
        The side of a patch. By default 8, or 6 in colour, or a length of 64 for a signal. Wide holes want more.
    n_components
        The number of atoms.
    random_state
        The seed.
    """
    check_count("n_components", n_components)
    holes = _missing_pixels(missing, np.shape(image)) if np.ndim(image) else None
    picture = as_picture(image, ignored=holes)
    if holes is None or holes.all():
        raise InputError("every pixel is missing, so there is nothing to fill them from.")
    if not holes.any():
        return np.array(image)
    colours, patch = without_alpha(picture), _patch(picture, size, np.ndim(image))
    known = colours[~holes]
    sample = known[:: max(1, len(known) // 2**16)].astype(np.float64)
    centre, scale, channels = float(sample.mean()), float(sample.std()) or 1.0, colours.shape[2]
    guess = _standardised(np.where(holes[:, :, None], known[0], colours), centre, scale)
    _fill_smoothly(guess, holes)
    wanted = ndimage.maximum_filter(holes, patch, mode="constant", origin=[-(side // 2) for side in patch])
    atoms, generator = _first_atoms(patch, channels, n_components), np.random.default_rng(random_state)
    stride = 2 if wanted.sum() < MOST_PATCHES / 4 else max(2, max(patch) // 2)
    with progress("Inpainting", verbose) as update:
        for number, level in enumerate(np.geomspace(FIRST_LEVEL, LAST_LEVEL, ROUNDS)):
            max_error, seed = _allowed_error(patch, channels, level), int(generator.integers(2**31))
            atoms = _learn(drawn(guess, patch, TRAINING_PATCHES // 3, generator), channels, atoms, max_error, 1, seed)
            starts = grid(guess.shape, patch, stride, (number, number // stride))
            canvas = rebuild(guess, patch, starts, _cleaner(atoms, channels, max_error, lambda _: None), wanted=wanted)
            np.copyto(guess, canvas.mean(guess, 1e-6), where=holes[:, :, None])
            update((number + 1) / ROUNDS)
    result, filled = picture.copy(), picture[holes][:, None]
    filled[:, :, channels:] = np.nan_to_num(filled[:, :, channels:], nan=1)
    result[holes] = _like(filled, filled, guess[holes][:, None].astype(np.float64) * scale + centre)[:, 0]
    return result.reshape(np.shape(image))
