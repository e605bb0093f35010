"""A file as parts that can be restored in place, one at a time, before it is written back."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from fewbits.images.layout import MOST_COLOURS, ChannelAxis, channel_number
from fewbits.io.arrays import ARRAY_SUFFIXES, CsvOptions, read_named, write_array
from fewbits.io.images import FORMATS, WRITTEN, check_writable, read_picture, write_picture
from fewbits.io.media.picture import Picture
from fewbits.io.media.series import LEAST_ROWS
from fewbits.io.media.sounds import WAV, read_sound, write_sound
from fewbits.io.suffixes import NUMPY, PARQUET
from fewbits.runtime.errors import InputError

if TYPE_CHECKING:
    from fewbits.io.media.signals import SignalTable

TEXT_SUFFIXES = ".csv", ".tsv", ".txt", ".dat"
SUFFIXES = *WRITTEN, WAV, ".npy", *TEXT_SUFFIXES


@dataclass
class Part:
    values: np.ndarray  # a view of the file's values
    channel_axis: int | None
    name: str = ""
    no_data: float | None = None  # marks values that are absent, and stay so, as NaN and infinity do

    def gaps(self) -> np.ndarray:
        gaps = ~np.isfinite(self.values) if self.values.dtype.kind == "f" else np.zeros((), bool)
        return gaps if self.no_data is None else gaps | (self.values == self.no_data)


class Restorable(Protocol):
    note: str  # what the user should know of how the file was read

    def parts(self) -> list[Part]: ...

    def check_writable(self, out: Path) -> None: ...

    def write(self, out: Path) -> None: ...


def _check_suffix(source: Path, out: Path, suffixes: tuple[str, ...]) -> None:
    if out.suffix.lower() not in suffixes:
        raise InputError(f"{source} cannot be written as {out.suffix}. Write {' or '.join(suffixes)}.")


def _array_picture(array: np.ndarray) -> Picture:
    coloured = array.ndim >= 3 and array.shape[-1] <= MOST_COLOURS
    axes = "YX".rjust(array.ndim - coloured, "Q")[-max(1, array.ndim - coloured) :] + "S" * coloured
    return Picture(array, axes)


class ImageFile:
    """An image, a stack or an array. Beyond three axes of space and one of channels, each volume is a part."""

    def __init__(self, path: Path, picture: Picture, channel_axis: ChannelAxis) -> None:
        self.path, self.picture, self.channel_axis = path, picture, channel_axis
        self.keeps_alpha = picture.alpha and channel_axis == "auto"
        self.note = "The file marks its last channel as alpha, which is kept." if self.keeps_alpha else ""

    def parts(self) -> list[Part]:
        pixels, axes = self.picture.pixels, self.picture.axes
        if self.keeps_alpha:
            pixels = pixels[(slice(None),) * axes.index("S") + (slice(-1),)]
        if self.channel_axis == "auto":
            channel_axis = next((axes.index(letter) for letter in "SC" if letter in axes), None)
        elif self.channel_axis is None:
            channel_axis = None
        else:
            channel_axis = channel_number(self.channel_axis, pixels.shape)
        if channel_axis is not None:
            pixels, channel_axis = np.moveaxis(pixels, channel_axis, -1), -1
        outer = pixels.shape[: max(0, pixels.ndim - 3 - (channel_axis is not None))]
        numbered = enumerate(np.ndindex(outer), 1)
        no_data = self.picture.tiff.no_data if self.picture.tiff else None
        return [
            Part(pixels[(*index, ...)], channel_axis, f"Volume {n}" * bool(outer), no_data) for n, index in numbered
        ]

    def _for(self, out: Path) -> Picture:
        """Outside TIFF, an array's second or fourth channel can only be stored as alpha."""
        picture = self.picture
        is_array = self.path.suffix.lower() not in FORMATS
        if is_array and picture.pixels.shape[2:] in ((2,), (4,)) and FORMATS[out.suffix.lower()] != "TIFF":
            return replace(picture, alpha=True)
        return picture

    def check_writable(self, out: Path) -> None:
        _check_suffix(self.path, out, (*WRITTEN, *ARRAY_SUFFIXES))
        if out.suffix.lower() in WRITTEN:
            check_writable(out, self._for(out))

    def write(self, out: Path) -> None:
        if out.suffix.lower() in WRITTEN:
            write_picture(out, self._for(out))
        else:
            write_array(out, self.picture.pixels)


class SoundFile:
    note = ""

    def __init__(self, path: Path) -> None:
        self.path, self.sound = path, read_sound(path)

    def parts(self) -> list[Part]:
        return [Part(self.sound.samples, -1)]

    def check_writable(self, out: Path) -> None:
        _check_suffix(self.path, out, (WAV, *ARRAY_SUFFIXES))

    def write(self, out: Path) -> None:
        if out.suffix.lower() == WAV:
            write_sound(out, self.sound)
        else:
            write_array(out, without_lone_column(self.sound.samples))


class SignalsFile:
    def __init__(self, table: "SignalTable") -> None:
        self.table = table
        changed = {table.numeric[signal] for signal in table.signals}
        kept = [repr(name) for place, name in enumerate(table.names) if place not in changed]
        self.note = f"Kept as they are: {', '.join(kept)}. Choose the signals with --column." if kept else ""
        keys, series = table.series()
        self._order = np.argsort(series, kind="stable")
        self._values = table.values[self._order]
        self._series = np.split(self._values, np.bincount(series).cumsum()[:-1])
        if keys:
            self._series = [values for values in self._series if len(values) >= LEAST_ROWS]
            self.note += f" The rows are {len(self._series):,} series, told apart by {' and '.join(map(repr, keys))}."
            if n_stray := len(series) - sum(map(len, self._series)):
                self.note += f" Rows of shorter series are kept as they are: {n_stray:,}."

    def parts(self) -> list[Part]:
        return [
            Part(values[:, signal], None, repr(self.table.name(signal)) + f", series {n}" * (len(self._series) > 1))
            for signal in self.table.signals
            for n, values in enumerate(self._series, 1)
        ]

    def check_writable(self, out: Path) -> None:
        _check_suffix(self.table.grid.path, out, (*TEXT_SUFFIXES, ".npy"))

    def write(self, out: Path) -> None:
        self.table.values[self._order] = self._values
        if out.suffix.lower() == ".npy":
            write_array(out, without_lone_column(self.table.values))
        else:
            self.table.write(out)


def without_lone_column(array: np.ndarray) -> np.ndarray:
    return array[:, 0] if array.shape[1:] == (1,) else array


def open_file(
    path: Path, key: str | None, reading: CsvOptions, columns: list[str], channel_axis: ChannelAxis = "auto"
) -> Restorable:
    suffix = path.suffix.lower()
    if suffix not in (*FORMATS, WAV, *NUMPY, *PARQUET):
        from fewbits.io.media.signals import SignalTable, is_image, open_grid  # loads Arrow and pandas

        grid = open_grid(path, reading)
        is_one_row = len(grid.head) == 1
        if columns or not (is_image(grid) or is_one_row):
            return SignalsFile(SignalTable(grid, reading, columns))
    if columns:
        raise InputError(f"{path} has no named columns. Leave out --column.")
    if suffix in PARQUET:
        raise InputError(f"{path} is a Parquet file. Save the signals as CSV, or an array as .npy.")
    if suffix == WAV:
        return SoundFile(path)
    if suffix in FORMATS:
        return ImageFile(path, read_picture(path), channel_axis)
    array = without_lone_column(np.array(read_named(path, key, options=reading)[0]))
    return ImageFile(path, _array_picture(array), channel_axis)
