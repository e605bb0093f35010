"""fewbits denoise and fewbits inpaint"""

from pathlib import Path
from typing import Any

import numpy as np

import fewbits
from fewbits.cli.options import Key, Overwrite, Quiet, options_of
from fewbits.io.arrays import ARRAY_SUFFIXES, read_array, write_array
from fewbits.io.images import WRITTEN, Picture, check_writable, is_pictures, read_picture, write_picture
from fewbits.io.outputs import claim
from fewbits.runtime.errors import InputError
from fewbits.runtime.progress import console

SUFFIXES = (*WRITTEN, *ARRAY_SUFFIXES)


def _read(path: Path, key: str | None = None) -> Picture:
    if is_pictures(path):
        return read_picture(path)
    array = read_array(path, key)
    return Picture(array[:, 0] if array.shape[1:] == (1,) else array)


def _open(image: Path, key: str | None, out: Path) -> Picture:
    picture = _read(image, key)
    if is_pictures(out):
        check_writable(out, picture.pixels)
    return picture


def _write(out: Path, pixels: np.ndarray, source: Picture) -> None:
    if is_pictures(out):
        write_picture(out, Picture(pixels, source.profile))
    else:
        write_array(out, pixels)


@options_of(fewbits.denoise)
def denoise(
    image: Path, /, *, out: Path, key: Key = None, overwrite: Overwrite = False, quiet: Quiet = False, **options: Any
) -> None:
    """Remove white noise from an image or a signal.

    Parameters
    ----------
    image
        An image file, or an image or signal as .npy, .npz or CSV.
    out
        An image file, .npy or .csv.
    """
    with claim(out, [image], overwrite=overwrite, suffixes=SUFFIXES) as out:
        picture = _open(image, key, out)
        if options.get("sigma") is None:
            options["sigma"] = fewbits.estimate_sigma(picture.pixels)
            if not quiet:
                console.print(f"Estimated sigma: {options['sigma']:.3g}")
        _write(out, fewbits.denoise(picture.pixels, verbose=not quiet, **options), picture)


def _mask(path: Path) -> np.ndarray:
    mask = _read(path).pixels
    if not is_pictures(path):
        return mask
    mask = np.atleast_3d(mask) > (np.iinfo(mask.dtype).max / 2 if mask.dtype.kind == "u" else 0.5)
    if mask.shape[2] % 2 == 0:
        if not mask[:, :, -1].all():
            raise InputError(f"{path} is partly transparent, which could mean either. Save it as white on black.")
        mask = mask[:, :, :-1]
    return np.count_nonzero(mask, axis=2) > 0


@options_of(fewbits.inpaint)
def inpaint(
    image: Path,
    /,
    *,
    out: Path,
    missing: Path | None = None,
    key: Key = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Fill the missing pixels of an image, or the gaps in a signal.

    Parameters
    ----------
    image
        An image file, or an image or signal as .npy, .npz or CSV.
    out
        An image file, .npy or .csv.
    missing
        An image that is white at the pixels to fill, or an array that is 1 there. By default, NaNs are filled.
    """
    with claim(out, [image, missing], overwrite=overwrite, suffixes=SUFFIXES) as out:
        picture = _open(image, key, out)
        mask = _mask(missing) if missing else picture.pixels != picture.pixels
        if not mask.any():
            raise InputError(
                f"{missing} marks no pixel." if missing else "nothing is NaN. Mark the pixels with --missing."
            )
        _write(out, fewbits.inpaint(picture.pixels, mask, verbose=not quiet, **options), picture)
