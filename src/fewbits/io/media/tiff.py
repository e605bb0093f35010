"""TIFF files of any type and number of axes, and what it takes to write them back as they were."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from fewbits.io.media.picture import MOST_PIXELS, Picture, TiffTags, upright
from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.memory import require_memory

GEOTIFF_TAGS = 33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113
ALPHA = EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA
INCHES = {2: 1, 3: 1 / 2.54}  # in each unit of resolution


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    """tifffile logs some damage, such as a stack that is cut short, and goes on with what is left."""
    errors: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            errors.append(record.getMessage().rpartition("> ")[2])
        return False

    tifffile.logger().addFilter(note)
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each codec has its own, and a damaged header can cause any
        errors.append(first_line(error))
    finally:
        tifffile.logger().removeFilter(note)
    if errors:
        raise InputError(f"{path} cannot be read as an image ({errors[0]}).")


def _holds_intensities(file: tifffile.TiffFile, page: tifffile.TiffPage) -> bool:
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression == COMPRESSION.JPEG  # whose decoder gives RGB
    if page.photometric == PHOTOMETRIC.PALETTE:
        return file.is_imagej  # whose palette only tints the intensities
    return page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB) and page.dtype != bool


def _tags(file: tifffile.TiffFile, page: tifffile.TiffPage) -> TiffTags:
    options: dict[str, object] = {
        "photometric": PHOTOMETRIC.RGB if page.photometric == PHOTOMETRIC.YCBCR else page.photometric,
        "planarconfig": page.planarconfig if page.samplesperpixel > 1 else None,
        "extrasamples": page.extrasamples or None,
        "colormap": page.colormap,
        "compression": None if page.compression == COMPRESSION.NONE else "zlib",
        "extratags": [tag.astuple() for tag in page.tags if tag.code in GEOTIFF_TAGS],
    }
    return TiffTags(page.shape, options, no_data=page.nodata if "GDAL_NODATA" in page.tags else None)


def read_tiff(path: Path) -> Picture | None:
    """None for palettes, inks and bitmaps, which are not intensities until they are converted."""
    with _refusing_damage(path), tifffile.TiffFile(path) as file:
        series = [one for one in file.series if not one.keyframe.is_reduced] or file.series
        first, page = series[0], series[0].keyframe
        if not _holds_intensities(file, page):
            return None
        if any(one.shape != first.shape or one.dtype != first.dtype or one.is_multifile for one in series):
            raise InputError(
                f"{path} holds several images that differ, or spans files. Save each as a file of its own."
            )
        if first.dtype.kind not in "uif":
            raise InputError(f"{path} holds values of type {first.dtype}. Save it with real numbers.")
        if page.imagelength * page.imagewidth > MOST_PIXELS:
            raise InputError(f"{path} has over {MOST_PIXELS:,} pixels in a plane. Cut it into parts.")
        require_memory(3 * first.nbytes * len(series), f"{path}'s pixels")
        pixels, axes = first.asarray(), first.axes
        if len(series) > 1:
            pixels, axes = np.stack([pixels, *(one.asarray() for one in series[1:])]), "I" + axes

        tags = _tags(file, page)
        resolution = [page.tags.valueof(name, (1, 1)) for name in ("XResolution", "YResolution")]
        orientation = page.tags.valueof("Orientation", 1)
        if orientation != 1:
            pixels = upright(pixels, orientation, axes.index("Y"))
            resolution = resolution[:: -1 if orientation > 4 else 1]
            tags.page_shape = tuple(pixels.shape[axes.index(axis)] for axis in page.axes)
        if file.is_imagej:
            tags.imagej = (file.imagej_metadata or {}) | {"axes": axes}
        elif orientation == 1 and (len(series) == 1 or file.is_ome):  # it may give the shape
            tags.options["description"] = page.description.encode() or None
        dpi = None
        if all(count and length for count, length in resolution):
            tags.options |= {"resolution": tuple(resolution), "resolutionunit": page.resolutionunit}
            if page.resolutionunit in INCHES and "XResolution" in page.tags:
                across, down = (count / length / INCHES[page.resolutionunit] for count, length in resolution)
                dpi = across, down
        alpha = bool(page.extrasamples) and page.extrasamples[-1] in ALPHA
        return Picture(_in_polarity(pixels, tags), axes, alpha, page.iccprofile, dpi, tags)


def _in_polarity(pixels: np.ndarray, tags: TiffTags) -> np.ndarray:
    """Between a file in which 0 is white and an array in which it is black. Only unsigned values have an opposite."""
    inverted = tags.options["photometric"] == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == "u"
    return ~pixels if inverted else pixels


def _new_tags(picture: Picture) -> TiffTags:
    """For pixels that did not come from a TIFF file."""
    n_samples = picture.pixels.shape[-1] if picture.axes.endswith("S") else 1
    n_colours = 3 if n_samples - picture.alpha == 3 else 1
    options: dict[str, object] = {"photometric": "rgb" if n_colours == 3 else "minisblack"}
    if n_samples > 1:
        extra = [EXTRASAMPLE.UNASSALPHA] if picture.alpha else [EXTRASAMPLE.UNSPECIFIED] * (n_samples - n_colours)
        options |= {"planarconfig": "contig", "extrasamples": extra or None}
    if picture.dpi:
        options |= {"resolution": picture.dpi, "resolutionunit": "inch"}
    return TiffTags(picture.pixels.shape, options | {"metadata": {}})


def encode_tiff(picture: Picture) -> bytes:
    tags = picture.tiff or _new_tags(picture)
    pixels, options = _in_polarity(picture.pixels, tags), {"metadata": None} | tags.options
    if tags.imagej:
        options |= {"imagej": True, "metadata": tags.imagej}
    else:
        n_pages = pixels.size // math.prod(tags.page_shape)
        pixels = pixels.reshape((n_pages, *tags.page_shape) if n_pages > 1 else tags.page_shape)
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, pixels, iccprofile=picture.profile, **options)  # type: ignore[arg-type]
    return buffer.getvalue()
