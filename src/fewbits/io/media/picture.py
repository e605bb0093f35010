"""An image file's pixels, and what the file says about them."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

MOST_PIXELS = 178_956_970  # Pillow's limit


@dataclass
class Page:
    plane: int  # its number among the planes of the pixels
    tags: list[tuple[int | str, int | str, int | None, object, bool]]  # tifffile's extratags


@dataclass
class TiffTags:
    page_shape: tuple[int, ...]
    options: dict[str, object]  # for TiffWriter.write
    pages: list[Page]  # in the file's order. A lone page stands for all the planes, which are stored in one piece
    byteorder: Literal["<", ">"] = "<"  # of the tags' values
    imagej: dict[str, object] = field(default_factory=dict)
    no_data: float | None = None  # GeoTIFF's mark for a pixel with no value


@dataclass
class Picture:
    pixels: np.ndarray
    axes: str  # tifffile's letters: Y and X; S for a pixel's samples, C for channels; others for depth or time
    alpha: bool = False  # the last sample
    profile: bytes | None = None
    dpi: tuple[float, float] | None = None
    tiff: TiffTags | None = None
    gamma: float | None = None  # PNG's

    def flat(self) -> np.ndarray | None:
        """A view of (height, width, channels), or None for a stack."""
        spare = tuple(n for n, axis in enumerate(self.axes) if self.pixels.shape[n] == 1 and axis not in "YX")
        axes = "".join(axis for n, axis in enumerate(self.axes) if n not in spare)
        pixels = self.pixels.squeeze(spare)
        if axes in ("YX", "YXS", "YXC"):
            return np.atleast_3d(pixels)
        return np.moveaxis(pixels, 0, 2) if axes in ("SYX", "CYX") else None


def upright(pixels: np.ndarray, orientation: int, down: int = 0) -> np.ndarray:
    """Turned as an Exif or TIFF orientation says. The axis `down` is followed by the one across."""
    pixels = pixels.swapaxes(down, down + 1) if orientation > 4 else pixels
    flipped = [down] * (orientation in (3, 4, 7, 8)) + [down + 1] * (orientation in (2, 3, 6, 7))
    return np.flip(pixels, tuple(flipped))
