import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d, reconstruct_from_patches_2d

import fewbits as fb
from fewbits.images import frames
from fewbits.io.images import read_picture

COLOUR = load_sample_image("flower.jpg")[120:211, 200:303]
GREY = COLOUR.mean(axis=2)
WAVE = np.sin(np.arange(3000) / 9) + 0.5 * np.sin(np.arange(3000) / 2.3)


def noisy(clean, sigma):
    return clean + np.random.default_rng(0).normal(0, sigma, clean.shape)


def rms(a, b):
    return np.sqrt(np.mean((a.astype(float) - b) ** 2))


def test_framing_agrees_with_scikit_learn():
    image = COLOUR[:20, :17].astype(float)
    rows = fb.patches(image, (4, 5))
    assert np.array_equal(rows.reshape(-1, 4, 5, 3), extract_patches_2d(image, (4, 5)))
    rows = noisy(rows, 9)
    expected = reconstruct_from_patches_2d(rows.reshape(-1, 4, 5, 3), image.shape)
    np.testing.assert_allclose(fb.overlap_add(rows, image.shape, (4, 5)), expected)


@given(st.lists(st.integers(5, 23), min_size=1, max_size=2), st.integers(1, 5), st.integers(1, 7), st.integers(0, 4))
def test_every_pixel_is_covered_at_any_stride(sides, size, stride, channels):
    image = noisy(np.zeros(sides + [channels] * (channels > 0 and len(sides) == 2)), 1)
    np.testing.assert_allclose(
        fb.overlap_add(fb.patches(image, size, stride=stride), image.shape, size, stride=stride), image
    )


def test_whitening_flattens_a_photos_spectrum():
    def tilt(image):
        power = np.abs(np.fft.rfft((image - image.mean()) * np.hanning(image.shape[1]))) ** 2
        return power[:, 3:8].mean() / power[:, 20:30].mean()

    assert tilt(GREY) > 5 > 2.5 > tilt(fb.whiten(GREY)) and fb.whiten(GREY).std() == pytest.approx(1)


@pytest.mark.parametrize(("clean", "sigma"), [(GREY, 25), (COLOUR, 25), (WAVE, 0.3), (GREY * 1e-9 + 5, 25e-9)])
def test_denoising_with_an_estimated_level(clean, sigma):
    image = noisy(clean, sigma)
    assert fb.estimate_sigma(image) == pytest.approx(sigma, rel=0.2)
    assert rms(fb.denoise(image), clean) < 0.72 * sigma


def test_tiles_leave_no_seams(monkeypatch):
    whole = fb.denoise(noisy(GREY, 20), 20, max_iter=0)
    monkeypatch.setattr(frames, "TILE_PATCHES", 50)
    assert rms(fb.denoise(noisy(GREY, 20), 20, max_iter=0), whole) < 0.02


@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (2, 300), (9, 9, 2), (7,)])
def test_tiny_and_flat_images(shape):
    image = noisy(np.zeros(shape), 1)
    assert fb.denoise(image, 1).shape == shape and np.abs(fb.denoise(image, 1)).max() <= 1.2 * np.abs(image).max()
    assert np.array_equal(fb.denoise(np.full(shape, 7, np.uint8), 3), np.full(shape, 7))


@pytest.mark.parametrize("clean", [GREY, COLOUR, WAVE], ids=["grey", "colour", "signal"])
def test_inpainting_beats_the_nearest_pixel_and_keeps_the_rest(clean):
    from scipy.ndimage import distance_transform_edt

    missing = np.random.default_rng(0).random(clean.shape[:2]) < 0.5
    damaged = clean.copy()
    damaged[missing] = 0 if clean.dtype == np.uint8 else np.nan
    filled = fb.inpaint(damaged, missing)
    nearest = clean[tuple(distance_transform_edt(missing, return_indices=True)[1])]
    assert filled.dtype == clean.dtype and np.array_equal(filled[~missing], clean[~missing])
    assert rms(filled, clean) < 0.8 * rms(nearest, clean)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fb.denoise(np.where(np.eye(20, k=3), np.nan, 1)), "row 0, column 3"),
        (lambda: fb.denoise(np.ones((3, 40, 40))), "shape"),
        (lambda: fb.denoise(GREY, -1), "sigma"),
        (lambda: fb.denoise(np.ones((3, 3))), "too small"),
        (lambda: fb.inpaint(GREY, np.ones(GREY.shape, bool)), "every pixel"),
        (lambda: fb.inpaint(GREY, np.ones((4, 4), bool)), "missing has shape"),
        (lambda: fb.patches(GREY, 200), "does not fit"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(fb.InputError, match=message):
        call()


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_the_command_keeps_size_depth_and_alpha(command, tmp_path, suffix, dtype, channels):
    unit = np.iinfo(dtype).max / 255
    clean = (
        np.dstack([COLOUR[:37, :41, : 1 if channels < 3 else 3], GREY[-37:, -41:]])[:, :, :channels].squeeze() * unit
    )
    image = noisy(clean, 20 * unit).clip(0, 255 * unit).astype(dtype)
    (tmp_path / "in.PNG").write_bytes(imagecodecs.png_encode(image))
    out = tmp_path / f"out.{suffix}"
    assert command("denoise", tmp_path / "in.PNG", "--out", out, "--sigma", 20 * unit)[0] == 0
    result = imagecodecs.imread(out, codec={"tif": "tiff"}.get(suffix, suffix))
    assert result.dtype == dtype and result.shape == image.shape and rms(result, clean) < rms(image, clean)
    assert channels % 2 or np.array_equal(result[:, :, -1], image[:, :, -1])
    if (suffix, dtype, channels) != ("tif", np.uint16, 2):  # Pillow cannot open that one
        assert np.array_equal(read_picture(out).pixels, result)


def test_photos_are_read_upright_and_palettes_as_colour(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(COLOUR).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(read_picture(tmp_path / "turned.png").pixels, np.rot90(COLOUR, -1))
    Image.fromarray(COLOUR).quantize().save(tmp_path / "palette.gif")
    assert rms(read_picture(tmp_path / "palette.gif").pixels, COLOUR) < 6


def test_the_inpaint_command_and_its_refusals(command, tmp_path):
    photo, mask, out = (tmp_path / name for name in ("photo.png", "mask.png", "out.png"))
    missing = np.zeros(GREY.shape, bool)
    missing[40:43] = True
    Image.fromarray(np.where(missing, 0, GREY * 257).astype(np.uint16)).save(photo)
    Image.fromarray(missing).save(mask)
    assert "--missing" in command("inpaint", photo, "--out", out)[2]
    assert "cannot hold uint16" in command("inpaint", photo, "--missing", mask, "--out", tmp_path / "out.jpg")[2]
    assert command("inpaint", photo, "--missing", mask, "--out", out)[0] == 0
    assert rms(np.asarray(Image.open(out))[missing] / 257, GREY[missing]) < 45
    photo.write_bytes(photo.read_bytes()[:300])
    before = out.read_bytes()
    assert "cannot be read as an image" in command("denoise", photo, "--out", out, "--overwrite")[2]
    assert out.read_bytes() == before
