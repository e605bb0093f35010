"""Filling missing pixels, by K-SVD denoising at a falling level."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from fewbits.images.frames import as_picture, grid, random_patches, rebuild
from fewbits.images.ksvd import (
    MOST_PATCHES,
    TRAINING_PATCHES,
    allowed_error,
    default_patch,
    first_atoms,
    learn_atoms,
    sparse_cleaner,
    standardised,
)
from fewbits.images.layout import rounded, without_alpha
from fewbits.runtime.errors import InputError, check_count
from fewbits.runtime.progress import progress

ROUNDS, FIRST_LEVEL, LAST_LEVEL = 24, 0.6, 0.03  # levels are shares of the image's standard deviation


def _fill_smoothly(picture: np.ndarray, missing: np.ndarray) -> None:
    """Fill missing pixels, in place, from a copy of half the size whose own are filled in the same way."""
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


def _missing_pixels(missing: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.asarray(missing)
    if mask.shape not in (shape, shape[:2]):
        raise InputError(f"missing has shape {mask.shape}, but the image has {shape[:2]}.")
    if mask.dtype.kind not in "buif" or (mask.dtype != bool and not np.isin(mask, (0, 1, 255)).all()):
        raise InputError("missing must be True at the pixels to fill, and False elsewhere.")
    return np.count_nonzero(mask.reshape(*(*shape, 1)[:2], -1), axis=2) > 0


def inpaint(
    image: ArrayLike,
    missing: ArrayLike,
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
        The side of a patch. By default 8, or 6 in colour, or a length of 64 for a signal. Wide gaps want more.
    n_components
        The number of atoms.
    random_state
        The seed.
    """
    check_count("n_components", n_components)
    mask = _missing_pixels(missing, np.shape(image)) if np.ndim(image) else None
    picture = as_picture(image, ignored=mask)
    if mask is None or mask.all():
        raise InputError("every pixel is missing, so there is nothing to fill them from.")
    if not mask.any():
        return np.array(image)
    colours, patch = without_alpha(picture), default_patch(picture, size, np.ndim(image))
    known = colours[~mask]
    sample = known[:: max(1, len(known) // 2**16)].astype(np.float64)
    centre, scale, channels = float(sample.mean()), float(sample.std()) or 1.0, colours.shape[2]
    guess = standardised(np.where(mask[:, :, None], known[0], colours), centre, scale)
    _fill_smoothly(guess, mask)
    wanted = ndimage.maximum_filter(mask, patch, mode="constant", origin=[-(side // 2) for side in patch])
    atoms, generator = first_atoms(patch, channels, n_components), np.random.default_rng(random_state)
    stride = 2 if wanted.sum() < MOST_PATCHES / 4 else max(2, max(patch) // 2)
    with progress("Inpainting", verbose) as update:
        for number, level in enumerate(np.geomspace(FIRST_LEVEL, LAST_LEVEL, ROUNDS)):
            max_error, seed = allowed_error(patch, channels, level), int(generator.integers(2**31))
            atoms = learn_atoms(
                random_patches(guess, patch, TRAINING_PATCHES // 3, generator), channels, atoms, max_error, 1, seed
            )
            starts = grid(guess.shape, patch, stride, (number, number // stride))
            canvas = rebuild(
                guess, patch, starts, sparse_cleaner(atoms, channels, max_error, lambda _: None), wanted=wanted
            )
            np.copyto(guess, canvas.mean(guess, 1e-6), where=mask[:, :, None])
            update((number + 1) / ROUNDS)
    result, filled = picture.copy(), picture[mask]
    filled[:, :channels] = rounded(guess[mask].astype(np.float64) * scale + centre, picture.dtype)
    filled[:, channels:] = np.nan_to_num(filled[:, channels:], nan=1)
    result[mask] = filled
    return result.reshape(np.shape(image))
