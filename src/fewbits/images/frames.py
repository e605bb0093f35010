"""Cutting a picture into patches, and adding them up again. A 1-D signal is a picture one pixel wide."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, DTypeLike

from fewbits.io.rows import as_rows, checked_rows, float_type
from fewbits.kernels.overlap import add_patches
from fewbits.runtime.errors import InputError, check_amount, check_count
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks, map_blocks

TILE_PATCHES = 4096
TILES_AT_ONCE = 64
Size = int | tuple[int, int]
Shape = tuple[int, int]
Change = Callable[..., tuple[np.ndarray, np.ndarray]]  # from patches to new patches and their weights


def as_picture(image: ArrayLike, name: str = "image", ignored: np.ndarray | None = None) -> np.ndarray:
    """A view of (height, width, channels), with finite values except where `ignored`."""
    array = np.asarray(image)
    if not 1 <= array.ndim <= 3 or not array.size or (array.ndim == 3 and array.shape[2] > 4):
        raise InputError(f"{name} has shape {array.shape}. Give (n,), (height, width) or (height, width, 1 to 4).")
    picture = as_rows(array.reshape(len(array), -1), name)[:].reshape(_three_sides(array.shape))
    faults = ~np.isfinite(picture).all(axis=2) if picture.dtype.kind == "f" else np.zeros((1, 1), bool)
    if (faults := faults if ignored is None else faults & ~ignored).any():
        row, column = np.unravel_index(faults.argmax(), faults.shape)
        raise InputError(f"{name} has NaN or infinity in row {row}, column {column}. Fill it in with inpaint.")
    return picture


def _three_sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape, 1, 1)[:3]


def patch_shape(size: Size, shape: tuple[int, ...]) -> Shape:
    """A number means a square, or for a 1-D signal a length."""
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size if len(shape) > 1 else 1)
    for side in sides:
        check_count("size", side)
    if len(sides) != 2 or np.any(np.greater(sides, _three_sides(shape)[:2])):
        raise InputError(f"a patch of size {size} does not fit in an image of shape {shape}.")
    return sides[0], sides[1]


def grid(sides: Sequence[int], patch: Sequence[int], stride: int, offset: Sequence[int] = (0, 0)) -> list[np.ndarray]:
    """Where patches start, down and across. The first and last always do, so that every pixel is covered."""
    return [
        np.unique(np.r_[0, np.arange(first % min(stride, size), side - size, min(stride, size)), side - size])
        for side, size, first in zip(sides, patch, offset)
    ]


def _corners(tops: np.ndarray, lefts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(tops, len(lefts)), np.tile(lefts, len(tops))


def cut(picture: np.ndarray, patch: Shape, tops: np.ndarray, lefts: np.ndarray) -> np.ndarray:
    channels = picture.shape[2]
    windows = sliding_window_view(picture.reshape(len(picture), -1), (patch[0], patch[1] * channels))
    return windows[tops, lefts * channels].reshape(len(tops), math.prod(patch) * channels)


def random_patches(picture: np.ndarray, patch: Shape, n: int, generator: np.random.Generator) -> np.ndarray:
    """n different patches, or all that there are."""
    down, across = (side - size + 1 for side, size in zip(picture.shape, patch))
    chosen = np.sort(generator.choice(down * across, min(n, down * across), replace=False))
    return cut(picture, patch, *np.divmod(chosen, across))


def channel_means(rows: np.ndarray, channels: int) -> np.ndarray:
    """Patches that are flat, at each patch's mean in each channel."""
    members = np.tile(np.eye(channels, dtype=rows.dtype), rows.shape[1] // channels)
    return (rows @ (members.T * (channels / rows.shape[1]))) @ members


class Canvas:
    """The weighted sum of the patches laid over each pixel."""

    def __init__(self, shape: tuple[int, ...], patch: Shape, dtype: DTypeLike) -> None:
        self.total, self.corners, self.patch = np.zeros(shape, dtype), np.zeros(shape[:2], dtype), patch

    def add(self, rows: np.ndarray, weights: np.ndarray, tops: np.ndarray, lefts: np.ndarray) -> None:
        stack = np.array(rows, self.total.dtype, order="C").reshape(len(rows), self.patch[0], -1)
        add_patches(
            self.total.reshape(len(self.total), -1), self.corners, stack, weights.astype(stack.dtype), tops, lefts
        )

    def mean(self, picture: np.ndarray, weight: float) -> np.ndarray:
        """The average of the patches and of `picture`, which has this weight. It uses up the canvas."""
        cover = self.corners
        for axis, size in enumerate(self.patch):
            before = np.moveaxis(cover.copy(), axis, 0)
            for shift in range(1, size):
                np.moveaxis(cover, axis, 0)[shift:] += before[:-shift]
        self.total += weight * picture
        self.total /= cover[:, :, None] + weight
        return self.total


def rebuild(
    picture: np.ndarray,
    patch: Shape,
    starts: list[np.ndarray],
    change: Change,
    *guides: np.ndarray,
    wanted: np.ndarray | None = None,
) -> Canvas:
    """Lay change(patches), which gives new patches and their weights, on a canvas. It works a few tiles at a time.

    `wanted` picks the patches, by their corners. `change` also gets the same patches of any `guides`.
    """
    across = min(len(starts[1]), math.isqrt(TILE_PATCHES))
    tiles = list(product(blocks(len(starts[0]), TILE_PATCHES // across), blocks(len(starts[1]), across)))
    canvas = Canvas(picture.shape, patch, picture.dtype)

    def work(some: list[tuple[slice, slice]], one: slice) -> tuple[tuple[slice, slice], Canvas] | None:
        down, along = some[one.start]
        tops, lefts = _corners(starts[0][down], starts[1][along])
        region = np.s_[tops[0] : tops[-1] + patch[0], lefts[0] : lefts[-1] + patch[1]]
        kept = slice(None) if wanted is None else wanted[tops, lefts]
        tops, lefts = (tops - tops[0])[kept], (lefts - lefts[0])[kept]
        if not len(tops):
            return None
        tile = Canvas(picture[region].shape, patch, picture.dtype)
        tile.add(*change(*(cut(source[region], patch, tops, lefts) for source in (picture, *guides))), tops, lefts)
        return region, tile

    for group in blocks(len(tiles), TILES_AT_ONCE):
        done = map_blocks(partial(work, tiles[group]), len(tiles[group]), 1)
        for region, tile in filter(None, done):
            canvas.total[region] += tile.total
            canvas.corners[region] += tile.corners
    return canvas


def patches(
    image: ArrayLike,
    size: Size = 8,
    *,
    stride: int = 1,
    n: int | None = None,
    centre: bool = False,
    random_state: int | None = None,
) -> np.ndarray:
    """Flattened patches of an image, or frames of a 1-D signal, one in each row.

    They start every `stride` pixels, and at the last place that fits; or, given `n`, at that many random places.
    `centre` takes away each patch's mean in each channel.
    """
    check_count("stride", stride)
    check_count("n", n, optional=True)
    picture, patch = as_picture(image), patch_shape(size, np.shape(image))
    if n is None:
        starts = grid(picture.shape, patch, stride)
        require_memory(8 * math.prod([*map(len, starts), *patch, picture.shape[2]]), "so many patches")
        rows = cut(picture, patch, *_corners(*starts))
    else:
        rows = random_patches(picture, patch, n, np.random.default_rng(random_state))
    rows = rows.astype(float_type(rows), copy=False)
    return rows - channel_means(rows, picture.shape[2]) if centre else rows


def overlap_add(rows: ArrayLike, shape: tuple[int, ...], size: Size = 8, *, stride: int = 1) -> np.ndarray:
    """The image or signal of this shape whose `patches` are the rows. Where they overlap, they are averaged."""
    check_count("stride", stride)
    rows = np.asarray(checked_rows(rows, "the patches")[:])
    sides, patch = _three_sides(shape), patch_shape(size, shape)
    tops, lefts = _corners(*grid(sides, patch, stride))
    if rows.shape != (expected := (len(tops), math.prod(patch) * sides[2])):
        raise InputError(f"the patches have shape {rows.shape}, but this shape, size and stride call for {expected}.")
    canvas = Canvas(sides, patch, float_type(rows))
    canvas.add(rows, np.ones(len(rows)), tops, lefts)
    return canvas.mean(canvas.total, 0).reshape(shape)


def whiten(image: ArrayLike, cutoff: float = 0.4) -> np.ndarray:
    """Flatten a photo's spectrum with Olshausen and Field's filter f·exp(−(f/cutoff)⁴), and scale it to variance 1.

    `cutoff` is in cycles a pixel. The image is mirrored at its edges, so that they do not ring.
    """
    check_amount("cutoff", cutoff)
    picture = as_picture(image)
    picture = picture.astype(float_type(picture)) - picture[0, 0]
    frequency = np.hypot(*np.ix_(*(np.arange(side) / (2 * side) for side in picture.shape[:2])))
    spectrum = scipy.fft.dctn(picture, axes=(0, 1))
    spectrum *= (frequency * np.exp(-((frequency / cutoff) ** 4)))[:, :, None]
    white = scipy.fft.idctn(spectrum, axes=(0, 1), overwrite_x=True)
    return (white / (float(white.std(dtype=np.float64)) or 1)).reshape(np.shape(image))
