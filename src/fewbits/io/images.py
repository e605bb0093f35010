"""Image files, with their depth, alpha, pixel size and colour profile."""

import io
import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin

from fewbits.io.folders import files_in
from fewbits.io.media.picture import Picture, upright
from fewbits.io.outputs import write_bytes
from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.memory import require_memory

FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
FORMATS |= {".bmp": "BMP", ".gif": "GIF", ".pgm": "PPM", ".ppm": "PPM"}
WRITTEN = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".webp", ".bmp")
_SAVING: dict[str, dict[str, object]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
}
TIFF_MARKS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
LONGEST_SIDE = {"JPEG": 65_500, "WEBP": 16_383}
PNG_HEADER = 33  # bytes, with the first chunk


def is_pictures(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in FORMATS


def picture_files(path: Path) -> list[Path]:
    return files_in(path, tuple(FORMATS))


def _pixels(path: Path, image: ImageFile.ImageFile) -> np.ndarray:
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # a camera's JPEG with a preview
        raise InputError(f"{path} has several frames. Save each as a file of its own, or all as a grey or RGB TIFF.")
    if image.format == "PNG" and image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[0].args):
        import imagecodecs  # Pillow would cut 16-bit colour to 8 bits

        return upright(imagecodecs.png_decode(path.read_bytes()), image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name != "raw":
        raise InputError(f"{path} is not a plain 8-bit PPM. Save it as PNG or TIFF.")
    turned = ImageOps.exif_transpose(image)
    if turned.mode == "F":
        return np.array(turned)
    if turned.mode.startswith("I"):
        return np.array(turned).astype(np.uint16)
    mode = "L" if turned.mode in ("1", "L", "LA") else "RGB"
    return np.array(turned.convert(mode + "A" * turned.has_transparency_data))


def _read_with_pillow(path: Path) -> Picture:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=sorted(set(FORMATS.values()))) as image,
        ):
            pixels = _pixels(path, image)
            profile = image.info.get("icc_profile") if image.mode not in ("CMYK", "LAB") else None
            gamma = image.info.get("gamma")
            across, down = map(float, image.info.get("dpi", (0, 0)))
            dpi = (across, down) if pixels.shape[1] == image.width else (down, across)
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image ({first_line(error)}).") from error
    alpha = pixels.shape[2:] in ((2,), (4,))
    return Picture(pixels, "YXS"[: pixels.ndim], alpha, profile, dpi if across > 0 and down > 0 else None, gamma=gamma)


def read_picture(path: Path) -> Picture:
    """Upright. Palettes and CMYK become RGB."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    with path.open("rb") as file:
        is_tiff = file.read(4) in TIFF_MARKS
    if not is_tiff:
        return _read_with_pillow(path)
    from fewbits.io.media.tiff import read_tiff

    return read_tiff(path) or _read_with_pillow(path)


def read_photo(path: Path) -> np.ndarray:
    """One grey or RGB image as (height, width, channels), without alpha."""
    picture = read_picture(path)
    pixels = picture.flat()
    if pixels is None or pixels.shape[2] - picture.alpha not in (1, 3):
        raise InputError(f"{path} has several frames or channels. Save each as a file of its own.")
    return pixels[:, :, :-1] if picture.alpha else pixels


def read_stack(path: Path) -> np.ndarray:
    """Images of one size as one array, without alpha. Grey ones are made colour if any other is."""
    files = picture_files(path)
    first = read_photo(files[0])
    require_memory(len(files) * 6 * first.shape[0] * first.shape[1] * first.itemsize, f"{len(files):,} images")
    images = []
    for file in files:
        pixels = read_photo(file)
        if pixels.shape[:2] != first.shape[:2] or pixels.dtype != first.dtype:
            raise InputError(f"{file} differs from {files[0]} in size or depth. Make all the images alike.")
        images.append(pixels)
    if all(image.shape[2] == 1 for image in images):
        return np.stack(images)[..., 0]
    return np.stack([np.broadcast_to(image, (*first.shape[:2], 3)) for image in images])


def check_writable(path: Path, picture: Picture) -> None:
    """Refuse a format that would lose depth, channels or alpha."""
    kind, pixels, flat = FORMATS[path.suffix.lower()], picture.pixels, picture.flat()
    if pixels.ndim == 1 or pixels.dtype == bool:
        kinds = set()
    elif flat is None or flat.shape[2] - picture.alpha not in (1, 3) or pixels.dtype.name not in ("uint8", "uint16"):
        kinds = {"TIFF"}
    elif pixels.dtype.name == "uint16":
        kinds = {"PNG", "TIFF"}
    else:
        kinds = {"PNG", "TIFF", "WEBP"} if picture.alpha else set(FORMATS.values())
    if kind not in kinds or max(pixels.shape) > LONGEST_SIDE.get(kind, 2**31):
        better = ".png" if "PNG" in kinds else ".tif" if kinds else ".npy"
        raise InputError(f"{path.suffix} cannot hold {pixels.dtype} values of shape {pixels.shape}. Write {better}.")


def _png(pixels: np.ndarray, picture: Picture) -> bytes:
    import imagecodecs  # Pillow cannot write 16-bit colour

    encoded = bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels, pixels.dtype.name)))
    chunks = io.BytesIO()
    if picture.gamma:
        PngImagePlugin.putchunk(chunks, b"gAMA", struct.pack(">I", round(picture.gamma * 100_000)))
    if picture.profile:
        PngImagePlugin.putchunk(chunks, b"iCCP", b"ICC profile\0\0" + zlib.compress(picture.profile))
    if picture.dpi:
        PngImagePlugin.putchunk(chunks, b"pHYs", struct.pack(">IIB", *(round(dpi / 0.0254) for dpi in picture.dpi), 1))
    return encoded[:PNG_HEADER] + chunks.getvalue() + encoded[PNG_HEADER:]


def _encode(picture: Picture, kind: str) -> bytes:
    pixels = picture.flat()
    if kind == "TIFF" or pixels is None:
        from fewbits.io.media.tiff import encode_tiff

        return encode_tiff(picture)
    pixels = pixels[:, :, 0] if pixels.shape[2] == 1 else pixels
    if kind == "PNG":
        return _png(pixels, picture)
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    options = _SAVING.get(kind, {}) | ({"dpi": picture.dpi} if picture.dpi else {})
    image.save(buffer, kind, icc_profile=picture.profile, **options)
    return buffer.getvalue()


def write_picture(path: Path, picture: Picture) -> None:
    check_writable(path, picture)
    write_bytes(path, _encode(picture, FORMATS[path.suffix.lower()]))  # Pillow ignores a short write to a real file
