"""fewbits denoise and fewbits inpaint"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import fewbits
from fewbits.cli.options import CsvReading, Key, Overwrite, Quiet, options_of
from fewbits.images.files import SUFFIXES, ImageFile, Part, Restorable, open_file, without_lone_column
from fewbits.images.layout import ChannelAxis
from fewbits.io.arrays import CsvOptions, read_named
from fewbits.io.folders import files_in, matching
from fewbits.io.images import FORMATS, read_picture
from fewbits.io.media.sounds import WAV
from fewbits.io.output_folders import claim_folder
from fewbits.io.outputs import claim, resolved
from fewbits.runtime.errors import InputError
from fewbits.runtime.progress import console


@contextmanager
def _naming(path: Path, part: Part) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{', '.join(filter(None, (str(path), part.name)))}: {error}") from error


def _say(quiet: bool, text: str) -> None:
    if text and not quiet:
        console.print(text)


def _channel_axis(text: str) -> ChannelAxis:
    if text.removeprefix("-").isdecimal():
        return int(text)
    if text.lower() not in ("auto", "none"):
        raise InputError(f"--channel-axis must be auto, none or the number of an axis, not {text!r}.")
    return "auto" if text.lower() == "auto" else None


def _bridged(values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """With straight lines across a signal's gaps, and an image's at one plain value, which does not pass for noise."""
    known = values[~gaps]
    if values.ndim == 1:
        return np.interp(np.arange(len(values)), np.flatnonzero(~gaps), known).astype(values.dtype)
    return np.where(gaps, np.median(known).astype(values.dtype), values)


def _denoise_file(path: Path, file: Restorable, quiet: bool, options: dict[str, Any]) -> None:
    _say(quiet, file.note)
    for part in file.parts():
        _say(quiet, part.name and f"{part.name}:")
        gaps = part.gaps()
        if gaps.all():
            continue
        noisy = _bridged(part.values, gaps) if gaps.any() else part.values
        with _naming(path, part):
            clean = fewbits.denoise(noisy, channel_axis=part.channel_axis, verbose=not quiet, **options)
        np.copyto(part.values, clean, where=~gaps)


def _output_names(source: Path, out: Path) -> dict[Path, str]:
    """For each image or sound in a folder, or that a pattern matches, its name under `out`."""
    files = files_in(source, (*FORMATS, WAV))
    if resolved(source) in resolved(out).parents:  # earlier results are not denoised again
        files = [file for file in files if resolved(out) not in resolved(file).parents] or files
    names = {file: file.relative_to(source).as_posix() if source.is_dir() else file.name for file in files}
    names = {file: name if file.suffix.lower() in SUFFIXES else f"{name}.png" for file, name in names.items()}
    name, count = Counter(names.values()).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} files of {source} would be written as {name}. Rename one.")
    return names


@options_of(fewbits.denoise, channel_axis=str)
def denoise(
    image: Path,
    /,
    *,
    out: Path,
    column: list[str] | None = None,
    key: Key = None,
    reading: CsvReading | None = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Remove noise from photos, stacks, volumes, signals or sound.

    Parameters
    ----------
    image
        An image or TIFF stack, a WAV file, or a folder of those; a CSV file of signals; or an array as .npy or .npz.
    out
        A file of the same kind, or .npy. For a folder, a folder.
    column
        For a CSV file: a column to denoise; repeat it for more. By default, all but times, text, counters and markers.
    """
    channel_axis = _channel_axis(options.pop("channel_axis", "auto"))

    def opened(path: Path, target: Path) -> Restorable:
        file = open_file(path, key, reading or CsvOptions(), column or [], channel_axis)
        file.check_writable(target)
        return file

    if not image.is_dir() and matching(image) == [image]:
        with claim(out, [image], overwrite=overwrite, suffixes=SUFFIXES) as out:
            file = opened(image, out)
            _denoise_file(image, file, quiet, options)
            file.write(out)
        return
    if out.suffix.lower() in SUFFIXES and not out.is_dir():
        raise InputError(f"{image} stands for several files, so --out must be a folder, not {out}.")
    names = _output_names(image, out)
    with claim_folder(out, names, overwrite=overwrite, names=names.values()) as staging:
        for path, name in names.items():  # a bad file is refused before any work is spent
            opened(path, Path(name))
        for number, (path, name) in enumerate(names.items(), 1):
            _say(quiet, f"{name!r} ({number} of {len(names)})")
            file = opened(path, Path(name))
            _denoise_file(path, file, quiet, options)
            file.write(staging / name)


def _mask(path: Path) -> np.ndarray:
    if path.suffix.lower() not in FORMATS:
        return without_lone_column(read_named(path)[0])
    picture = read_picture(path)
    pixels = picture.flat()
    if pixels is None:
        raise InputError(f"{path} has several frames. Give one image, white on black.")
    white = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
    if picture.alpha:
        if pixels[:, :, -1].min() <= white / 2:
            raise InputError(f"{path} is partly transparent, which could mean either. Save it as white on black.")
        pixels = pixels[:, :, :-1]
    white = 1 if pixels.max() == 1 else white  # a segmenter writes 0 and 1
    return np.count_nonzero(pixels > white / 2, axis=2) > 0


def _fill_erased_alpha(file: Restorable, marked: np.ndarray, quiet: bool) -> None:
    """Pixels that were erased would be filled, and stay invisible."""
    pixels = file.picture.flat() if isinstance(file, ImageFile) and file.keeps_alpha else None
    if pixels is None:
        return
    alpha, mask = pixels[:, :, -1], np.atleast_3d(marked).any(axis=2)
    if np.mean(alpha[mask] == 0) > 0.5:
        _say(quiet, "Most of the marked pixels are transparent, so their alpha is filled too.")
        alpha[...] = fewbits.inpaint(alpha, mask)


def _planes(part: Part) -> list[np.ndarray]:
    """Views that `inpaint` takes whole: it would take the last of two or four channels for alpha."""
    if part.values.ndim - (part.channel_axis is not None) > 2:
        raise InputError("inpaint takes an image or a signal, not a stack. Save each slice as a file of its own.")
    if part.channel_axis is None or part.values.shape[2:] == (3,):
        return [part.values]
    return list(np.moveaxis(part.values, -1, 0))


@options_of(fewbits.inpaint)
def inpaint(
    image: Path,
    /,
    *,
    out: Path,
    missing: Path | None = None,
    column: list[str] | None = None,
    key: Key = None,
    reading: CsvReading | None = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Fill the missing pixels of an image, or the gaps in a signal.

    Parameters
    ----------
    image
        An image, a WAV file, a CSV file of signals, or an array as .npy or .npz.
    out
        A file of the same kind, or .npy.
    missing
        An image that is white at the pixels to fill, or an array that is 1 there. By default, NaNs and empty cells are
        filled.
    column
        For a CSV file: a column to fill; repeat it for more. By default, all but times, text, counters and markers.
    """
    with claim(out, [image, missing], overwrite=overwrite, suffixes=SUFFIXES) as out:
        file = open_file(image, key, reading or CsvOptions(), column or [])
        file.check_writable(out)
        marked = _mask(missing) if missing else None
        if marked is not None and not marked.any():
            raise InputError(f"{missing} marks no pixel.")
        if marked is None and not any(np.isnan(part.values).any() for part in file.parts()):
            raise InputError("nothing is NaN. Mark the pixels with --missing.")
        _say(quiet, file.note)
        if marked is not None and (share := np.count_nonzero(marked) / marked.size) > 0.5:
            _say(
                quiet,
                f"{missing} marks {share:.0%} of the pixels to be replaced. If it marks those to keep, invert it.",
            )
        for part in file.parts():
            with _naming(image, part):
                for plane in _planes(part):
                    mask = np.isnan(plane) if marked is None else marked
                    mask = mask.any(axis=-1) if mask.ndim > plane.ndim else mask
                    plane[...] = fewbits.inpaint(plane, mask, verbose=not quiet, **options)
        if marked is not None:
            _fill_erased_alpha(file, marked, quiet)
        file.write(out)
