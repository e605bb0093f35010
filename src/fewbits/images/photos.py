"""Rows for a dictionary, from image files."""

from dataclasses import dataclass
from math import ceil
from pathlib import Path

import numpy as np

from fewbits.images.frames import patches, whiten
from fewbits.images.layout import LUMA
from fewbits.io.images import picture_files, read_photo
from fewbits.runtime.errors import InputError


@dataclass
class Patching:
    """How photos become rows: values from 0 to 1, perhaps whitened, in patches that have their means taken away."""

    size: int
    whiten: bool
    channels: int | None = None  # until it is known, three if any photo is in colour

    def _rows(self, path: Path, n: int | None, seed: int) -> np.ndarray:
        pixels = read_photo(path)
        unit = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
        pixels = pixels / np.float32(unit)
        pixels = pixels @ LUMA[:, None] if self.channels == 1 and pixels.shape[2] == 3 else pixels
        try:
            pixels = (whiten(pixels) / self.size if self.whiten else pixels).astype(np.float32)  # patches of length ≈ 1
            return patches(pixels, self.size, stride=self.size, n=n, centre=True, random_state=seed)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def rows(self, path: Path, n: int | None = None) -> np.ndarray:
        """About n patches sampled evenly from the files, or without n those that tile each file."""
        files = picture_files(path)
        parts = [self._rows(file, n and ceil(n / len(files)), number) for number, file in enumerate(files)]
        self.channels = self.channels or max(part.shape[1] for part in parts) // self.size**2
        return np.concatenate([part.repeat(self.size**2 * self.channels // part.shape[1], axis=1) for part in parts])
