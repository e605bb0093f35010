"""Image files, with their depth, alpha and colour profile."""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from fewbits.io.folders import files_in
from fewbits.io.outputs import replacing
from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.memory import require_memory

FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
FORMATS |= {".bmp": "BMP", ".gif": "GIF", ".pgm": "PPM", ".ppm": "PPM"}
WRITTEN = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".webp", ".bmp")
_SAVING = {"JPEG": {"quality": 95, "subsampling": 0}, "WEBP": {"lossless": True, "exact": True}}


@dataclass
class Picture:
    pixels: np.ndarray  # (height, width) or (height, width, channels)
    profile: bytes | None = None


def without_alpha(pixels: np.ndarray) -> np.ndarray:
    """A view of (height, width, channels) without alpha, which is the last of two or of four."""
    return pixels[:, :, :-1] if pixels.shape[2] % 2 == 0 else pixels


def is_pictures(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in FORMATS


def picture_files(path: Path) -> list[Path]:
    return files_in(path, tuple(FORMATS))


def _deep_colour(path: Path, image: Image.Image) -> np.ndarray:
    """Pillow would cut 16-bit colour to 8 bits."""
    import imagecodecs

    pixels = getattr(imagecodecs, f"{str(image.format).lower()}_decode")(path.read_bytes())
    if pixels.shape[:2] not in (image.size, image.size[::-1]):
        pixels = np.moveaxis(pixels, 0, 2)  # stored a plane at a time
    turn = image.getexif().get(ExifTags.Base.Orientation, 1)
    pixels = pixels.swapaxes(0, 1) if turn > 4 else pixels
    return pixels[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]


def _decode(path: Path, image: ImageFile.ImageFile) -> Picture:
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # a camera's JPEG with a preview
        raise InputError(f"{path} has several frames. Save each as a file of its own.")
    profile = image.info.get("icc_profile") if image.mode != "CMYK" else None
    if image.mode in ("RGB", "RGBA") and image.tile and ";16" in str(image.tile[0].args) and image.format != "BMP":
        return Picture(_deep_colour(path, image), profile)
    if image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name != "raw":
        raise InputError(f"{path} is not a plain 8-bit PPM. Save it as PNG or TIFF.")
    upright = ImageOps.exif_transpose(image)
    if upright.mode == "F" or upright.mode.startswith("I"):
        pixels = np.asarray(upright)
        return Picture(pixels.astype(np.uint16) if ";16" in upright.mode or image.format == "PPM" else pixels, profile)
    mode = "L" if upright.mode in ("1", "L", "LA") else "RGB"
    return Picture(np.asarray(upright.convert(mode + "A" * upright.has_transparency_data)), profile)


def read_picture(path: Path) -> Picture:
    """Upright, as uint8, uint16, int32 or float32. Palettes and CMYK become RGB."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=sorted(set(FORMATS.values()))) as image,
        ):
            return _decode(path, image)
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image ({first_line(error)}).") from error


def read_stack(path: Path) -> np.ndarray:
    """Images of one size as one array, without alpha. Grey ones are made colour if any other is."""
    files = picture_files(path)
    first = read_picture(files[0]).pixels
    require_memory(len(files) * 6 * first.shape[0] * first.shape[1] * first.itemsize, f"{len(files):,} images")
    images = []
    for file in files:
        pixels = np.atleast_3d(read_picture(file).pixels)
        if pixels.shape[:2] != first.shape[:2] or pixels.dtype != first.dtype:
            raise InputError(f"{file} differs from {files[0]} in size or depth. Make all the images alike.")
        images.append(without_alpha(pixels))
    if all(image.shape[2] == 1 for image in images):
        return np.stack(images)[..., 0]
    return np.stack([np.broadcast_to(image, (*first.shape[:2], 3)) for image in images])


def check_writable(path: Path, pixels: np.ndarray) -> None:
    """Refuse a format that would lose depth or alpha."""
    kind, channels = FORMATS[path.suffix.lower()], pixels.shape[2] if pixels.ndim == 3 else 1
    holds = {"uint8": FORMATS.values(), "uint16": ("PNG", "TIFF")}.get(pixels.dtype.name, ("TIFF",))
    if kind not in holds or (channels % 2 == 0 and kind in ("JPEG", "BMP")) or pixels.ndim == 1:
        better = ".npy" if pixels.ndim == 1 else ".png" if "PNG" in holds else ".tif"
        raise InputError(f"{path.suffix} cannot hold {pixels.dtype} values of shape {pixels.shape}. Write {better}.")


def write_picture(path: Path, picture: Picture) -> None:
    pixels, kind = picture.pixels, FORMATS[path.suffix.lower()]
    check_writable(path, pixels)
    pixels = pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels
    with replacing(path) as temporary:
        if pixels.dtype == np.uint8 or (pixels.ndim == 2 and pixels.dtype in (np.uint16, np.int32, np.float32)):
            encoded = io.BytesIO()  # Pillow does not notice when a write to a file falls short
            Image.fromarray(pixels).save(encoded, kind, icc_profile=picture.profile, **_SAVING.get(kind, {}))  # type: ignore[arg-type]
            temporary.write_bytes(encoded.getvalue())
        else:
            import imagecodecs

            pixels = np.ascontiguousarray(pixels)
            if kind == "PNG":
                temporary.write_bytes(imagecodecs.png_encode(pixels))
            else:
                layout = {"photometric": "rgb" if pixels.shape[2:] >= (3,) else "minisblack", "planarconfig": "contig"}
                layout |= {"extrasample": "unassalpha"} if pixels.shape[2:] in ((2,), (4,)) else {}
                temporary.write_bytes(imagecodecs.tiff_encode(pixels, iccprofile=picture.profile, **layout))  # type: ignore[arg-type]
