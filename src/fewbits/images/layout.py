"""Which of an array's axes are space, and which holds channels."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fewbits.runtime.errors import InputError

ChannelAxis = int | Literal["auto"] | None
MOST_COLOURS = 4
MOST_CHANNELS = 512
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # the brightness of red, green and blue


@dataclass(frozen=True)
class Layout:
    channel_axis: int | None
    alpha: bool = False  # the last channel, which is left as it is

    def planes(self, array: np.ndarray) -> np.ndarray:
        """A view of (channels, depth, height, width), without alpha. The axes of space that are missing come first."""
        planes = array[None] if self.channel_axis is None else np.moveaxis(array, self.channel_axis, 0)
        planes = planes[:-1] if self.alpha else planes
        sides = [axis for axis in range(1, planes.ndim) if planes.shape[axis] == 1]
        planes = planes.squeeze(tuple(sides))
        planes = np.expand_dims(planes, tuple(range(1, 5 - planes.ndim)))
        if planes.shape[3] < min(16, planes.shape[2]):  # the kernels take their vectors along the last axis
            planes = planes.swapaxes(2, 3)
        return planes


def without_alpha(picture: np.ndarray) -> np.ndarray:
    """A view of (height, width, channels) without alpha, which is the last of two or of four."""
    return picture[:, :, :-1] if picture.shape[2] % 2 == 0 else picture


def channel_number(channel_axis: object, shape: tuple[int, ...]) -> int:
    """An axis that the user gave, counted from 0."""
    if isinstance(channel_axis, bool) or not isinstance(channel_axis, Integral):
        raise InputError(f'channel_axis must be "auto", None or the number of an axis, not {channel_axis!r}.')
    axis = int(channel_axis)
    if not -len(shape) <= axis < len(shape) or len(shape) == 1:
        raise InputError(f"an image of shape {shape} cannot have channels along axis {axis}. Check channel_axis.")
    if shape[axis] > MOST_CHANNELS:
        raise InputError(f"axis {axis} of shape {shape} would be over {MOST_CHANNELS} channels. Check channel_axis.")
    return axis % len(shape)


def _layout(shape: tuple[int, ...], channel_axis: ChannelAxis) -> Layout:
    if channel_axis != "auto":
        return Layout(None if channel_axis is None else channel_number(channel_axis, shape))
    if len(shape) >= 3 and shape[-1] <= MOST_COLOURS:
        return Layout(len(shape) - 1, alpha=shape[-1] % 2 == 0)
    return Layout(None)


def checked_image(image: ArrayLike, channel_axis: ChannelAxis) -> tuple[np.ndarray, Layout]:
    """A signal, image or volume of finite real numbers, and its layout."""
    try:
        array = np.asarray(image)
    except ValueError as error:
        raise InputError("image has rows of different lengths. Give a rectangular array.") from error
    if array.dtype.kind not in "buif":
        raise InputError(f"image holds values of type {array.dtype}. Give real numbers.")
    if not array.ndim or not array.size:
        raise InputError(f"image has shape {array.shape}. Give a signal, an image or a volume.")
    layout = _layout(array.shape, channel_axis)
    if sum(side > 1 for axis, side in enumerate(array.shape) if axis != layout.channel_axis) > 3:
        raise InputError(
            f"image has shape {array.shape}: more than three axes besides channels. "
            "Give channel_axis, or denoise one volume at a time."
        )
    if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
        place = np.unravel_index(np.isfinite(array).argmin(), array.shape)
        where = {1: "at sample {}", 2: "in row {}, column {}"}.get(array.ndim - (layout.channel_axis == array.ndim - 1))
        where = where.format(*place) if where else f"at index {tuple(map(int, place))}"
        raise InputError(f"image has NaN or infinity {where}. Fill it in with inpaint.")
    return array, layout


def rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats as the nearest values of another type. It may overwrite them."""
    if dtype.kind == "f":
        return values.clip(np.finfo(dtype).min, np.finfo(dtype).max, out=values).astype(dtype, copy=False)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    top = np.nextafter(float(high), 0) if float(high) > high else high  # 2⁶³ − 1 rounds up, and would wrap
    return np.rint(values, out=values).clip(low, top, out=values).astype(dtype)
