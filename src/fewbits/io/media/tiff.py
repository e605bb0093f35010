"""TIFF files of any type and number of axes, and what it takes to write them back as they were."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from fewbits.io.media.picture import MOST_PIXELS, Page, Picture, TiffTags, upright
from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.memory import require_memory

DESCRIPTION = 270
CREDIT_TAGS = 269, 271, 272, 285, 306, 315, 33432  # document, make, model, page name, date and time, artist, copyright
GEOTIFF_TAGS = 33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113
KEPT_TAGS = {*CREDIT_TAGS, *GEOTIFF_TAGS}
MOST_CLASSIC_BYTES = 2**32 - 2**25  # of pixels; beyond, offsets need BigTIFF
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


def _pages(series: list[tifffile.TiffPageSeries], codes: set[int]) -> list[Page]:
    """With their tags of these codes. OME describes planes by their place in the file, so that order is kept."""
    frames = [frame for one in series for frame in one.pages]
    stored = sorted((frame.index, plane, frame) for plane, frame in enumerate(frames) if frame is not None)
    return [
        Page(plane, [tag.astuple() for tag in frame.aspage().tags if tag.code in codes]) for _, plane, frame in stored
    ]


def _no_data(page: tifffile.TiffPage) -> float | None:
    """tifffile's own `nodata` is 0 where the mark is a rounded float32 minimum, -3.4028235e+38."""
    try:
        return float(page.tags.valueof("GDAL_NODATA", "").replace(",", "."))
    except ValueError:
        return None


def _tags(file: tifffile.TiffFile, series: list[tifffile.TiffPageSeries], axes: str, orientation: int) -> TiffTags:
    page = series[0].keyframe
    options: dict[str, object] = {
        "photometric": PHOTOMETRIC.RGB if page.photometric == PHOTOMETRIC.YCBCR else page.photometric,
        "planarconfig": page.planarconfig if page.samplesperpixel > 1 else None,
        "extrasamples": page.extrasamples or None,
        "colormap": page.colormap,
        "compression": None if page.compression == COMPRESSION.NONE else "zlib",
    }
    if resolution := _resolution(page, orientation):
        options |= {"resolution": resolution, "resolutionunit": page.resolutionunit}
    if page.bitspersample % 8:
        options |= {"bitspersample": page.bitspersample, "compression": None}  # tifffile cannot compress packed bits
    shape = upright(np.broadcast_to(0, page.shape), orientation, page.axes.index("Y")).shape
    no_data = _no_data(page)
    if series[0].kind == "imagej":  # tifffile writes its description
        pages = [Page(0, [tag.astuple() for tag in page.tags if tag.code in KEPT_TAGS])]
        return TiffTags(shape, options, pages, file.byteorder, (file.imagej_metadata or {}) | {"axes": axes}, no_data)
    gives_old_shape = shape != page.shape and (file.is_shaped or file.is_ome)
    gives_old_pages = file.is_shaped and series[0].is_truncated
    pages = _pages(series, KEPT_TAGS if gives_old_shape or gives_old_pages else KEPT_TAGS | {DESCRIPTION})
    return TiffTags(shape, options, pages, file.byteorder, no_data=no_data)


def _resolution(page: tifffile.TiffPage, orientation: int) -> list[tuple[int, int]]:
    """Pixels to a unit, across and down the upright image, as fractions. Empty if the file does not say."""
    fractions = [page.tags.valueof(name, (0, 0)) for name in ("XResolution", "YResolution")]
    if not all(count and length for count, length in fractions):
        return []
    return fractions[::-1] if orientation > 4 else fractions


def _dpi(page: tifffile.TiffPage, orientation: int) -> tuple[float, float] | None:
    resolution = _resolution(page, orientation)
    if not resolution or page.resolutionunit not in INCHES:
        return None
    across, down = (count / length / INCHES[page.resolutionunit] for count, length in resolution)
    return across, down


def _check_series(path: Path, series: list[tifffile.TiffPageSeries]) -> None:
    first = series[0]
    if any(one.shape != first.shape or one.dtype != first.dtype or one.is_multifile for one in series):
        raise InputError(f"{path} holds several images that differ, or spans files. Save each as a file of its own.")
    if first.dtype.kind not in "uif":
        raise InputError(f"{path} holds values of type {first.dtype}. Save it with real numbers.")
    if first.keyframe.imagelength * first.keyframe.imagewidth > MOST_PIXELS:
        raise InputError(f"{path} has over {MOST_PIXELS:,} pixels in a plane. Cut it into parts.")
    require_memory(3 * first.nbytes * len(series), f"{path}'s pixels")


def read_tiff(path: Path) -> Picture | None:
    """None for palettes, inks and bitmaps, which are not intensities until they are converted."""
    with _refusing_damage(path), tifffile.TiffFile(path) as file:
        series = [one for one in file.series if not one.keyframe.is_reduced] or list(file.series)
        page = series[0].keyframe
        if not _holds_intensities(file, page):
            return None
        _check_series(path, series)
        pixels, axes = series[0].asarray(), series[0].axes
        if len(series) > 1:
            pixels, axes = np.stack([pixels, *(one.asarray() for one in series[1:])]), "I" + axes
        orientation = page.tags.valueof("Orientation", 1)
        tags = _tags(file, series, axes, orientation)
        if orientation != 1:
            pixels = upright(pixels, orientation, axes.index("Y"))
        alpha = bool(page.extrasamples) and page.extrasamples[-1] in ALPHA
        return Picture(_in_polarity(pixels, tags), axes, alpha, page.iccprofile, _dpi(page, orientation), tags)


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
    return TiffTags(picture.pixels.shape, options, [Page(0, [])])


def encode_tiff(picture: Picture) -> bytes:
    tags = picture.tiff or _new_tags(picture)
    pixels = _in_polarity(picture.pixels, tags)
    if isinstance(n_bits := tags.options.get("bitspersample"), int):
        pixels = pixels.clip(max=2**n_bits - 1)
    planes = pixels.reshape(-1, *tags.page_shape)
    options: dict[str, Any] = tags.options | {"iccprofile": picture.profile}
    if picture.tiff:  # otherwise tifffile describes the shape
        options["metadata"] = tags.imagej or None
    buffer = io.BytesIO()
    bigtiff = pixels.nbytes > MOST_CLASSIC_BYTES and not tags.imagej
    with tifffile.TiffWriter(buffer, bigtiff=bigtiff, byteorder=tags.byteorder, imagej=bool(tags.imagej)) as writer:
        if tags.imagej:
            writer.write(pixels, extratags=tags.pages[0].tags, **options)
        elif len(tags.pages) == 1:
            writer.write(planes if len(planes) > 1 else planes[0], extratags=tags.pages[0].tags, **options)
        else:
            for page in tags.pages:
                writer.write(planes[page.plane], extratags=page.tags, **options)
    return buffer.getvalue()
