"""Denoising with atoms learned from the noisy image itself (Elad and Aharon 2006)."""

import math
from collections.abc import Callable

import numpy as np

from fewbits.dictionary.coders import Coder
from fewbits.dictionary.dct import dct_dictionary
from fewbits.dictionary.ksvd import KSVD
from fewbits.images.frames import Change, Shape, channel_means, grid, patch_shape, random_patches, rebuild
from fewbits.kernels.sparse import add_decoded

TRAINING_PATCHES = 60_000
MARGIN = 1.6  # standard deviations above the noise's mean energy; the paper's 64·(1.15σ)² is 1.9
NOISY_WEIGHT = 0.3  # of the noisy pixel, beside patches of weight at most 1
MOST_PATCHES = 4_000_000  # past this the default stride grows


def default_patch(picture: np.ndarray, size: int | None, ndim: int) -> Shape:
    if size is not None:
        return patch_shape(size, picture.shape[: min(ndim, 2)])
    side = 8 if picture.shape[2] < 3 else 6
    width = min(picture.shape[1], side**2 // min(len(picture), side))  # a narrow image gets long patches
    return min(len(picture), side**2 // min(width, side)), width


def standardised(colours: np.ndarray, centre: float, scale: float) -> np.ndarray:
    result = np.empty(colours.shape, np.float32)
    np.subtract(colours, np.float64(centre), out=result, casting="same_kind")
    result /= scale
    return result


def first_atoms(patch: Shape, channels: int, n_components: int) -> np.ndarray:
    """Cosines in brightness and in two opponent colours."""
    waves = dct_dictionary(patch, math.ceil(n_components / channels))
    return np.kron(waves, dct_dictionary(channels, channels))[:n_components]


def allowed_error(patch: Shape, channels: int, level: float) -> float:
    freedom = max(1, (math.prod(patch) - 1) * channels)
    return level**2 * (freedom + MARGIN * math.sqrt(2 * freedom))


def learn_atoms(
    rows: np.ndarray, channels: int, atoms: np.ndarray, max_error: float, max_iter: int, seed: int
) -> np.ndarray:
    rows = rows - channel_means(rows, channels)
    rows = rows[np.einsum("ij,ij->i", rows, rows) > max_error]  # the others' codes are empty
    if not max_iter or len(rows) < len(atoms):
        return atoms
    learner = KSVD(len(atoms), None, max_iter=max_iter, init=atoms, max_error=max_error, random_state=seed)
    return learner.fit(rows).components_


def sparse_cleaner(atoms: np.ndarray, channels: int, max_error: float, report: Callable[[int], None]) -> Change:
    atoms = np.ascontiguousarray(atoms, np.float32)
    code = Coder("omp", max_error=max_error).prepare(atoms, np.float32, n_rows=2**20)

    def clean(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rebuilt = channel_means(rows, channels)
        counts, indices, values = code(rows - rebuilt, None)
        add_decoded(rebuilt, np.r_[0, counts.cumsum()].astype(np.int32), indices, values, atoms)
        report(len(rows))
        return rebuilt, 1 / (1 + counts)  # each atom lets some noise through

    return clean


def _wiener(patch: Shape, channels: int) -> Change:
    """Keeps each cosine of a noisy patch in proportion to its power in the first estimate, for noise of variance 1."""
    waves = first_atoms(patch, channels, math.prod(patch) * channels).astype(np.float32)

    def clean(rows: np.ndarray, estimates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gains = np.square(estimates @ waves.T)
        gains /= gains + 1
        gains[:, :channels] = 1  # the means
        return ((rows @ waves.T) * gains) @ waves, 1 / np.einsum("ij,ij->i", gains, gains)

    return clean


def denoise_picture(
    picture: np.ndarray,
    sigma: float,
    patch: Shape,
    stride: int | None,
    n_components: int,
    max_iter: int,
    generator: np.random.Generator,
    update: Callable[[float], None],
) -> np.ndarray:
    """Denoise (height, width, channels), as floats. `update` is told the share that is done."""
    centre, channels = float(picture.min()) / 2 + float(picture.max()) / 2, picture.shape[2]
    noisy, max_error = standardised(picture, centre, sigma), allowed_error(patch, channels, 1)
    stride = stride or min(3, math.ceil(math.sqrt(noisy[:, :, 0].size / MOST_PATCHES)))
    starts = grid(noisy.shape, patch, stride)
    sample, seed = random_patches(noisy, patch, TRAINING_PATCHES, generator), int(generator.integers(2**31))
    atoms = learn_atoms(sample, channels, first_atoms(patch, channels, n_components), max_error, max_iter, seed)
    done = max_iter * len(sample)
    total = done + math.prod(map(len, starts))

    def report(n_patches: int) -> None:
        nonlocal done
        done += n_patches
        update(done / total)

    canvas = rebuild(noisy, patch, starts, sparse_cleaner(atoms, channels, max_error, report))
    clean = canvas.mean(noisy, NOISY_WEIGHT / stride**2)
    clean = rebuild(noisy, patch, starts, _wiener(patch, channels), clean).mean(noisy, 0)
    clean = clean.astype(np.result_type(picture.dtype, np.float32), copy=False)
    clean *= sigma
    clean += centre
    return clean
