import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d, reconstruct_from_patches_2d

import fewbits as fb
from fewbits.images import frames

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


def test_tiles_leave_no_seams(monkeypatch):
    whole = fb.denoise(noisy(GREY, 20), 20, max_iter=0)
    monkeypatch.setattr(frames, "TILE_PATCHES", 50)
    assert rms(fb.denoise(noisy(GREY, 20), 20, max_iter=0), whole) < 0.02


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
        (lambda: fb.denoise(np.ones((3, 5, 5, 5))), "channel_axis"),
        (lambda: fb.denoise(GREY, channel_axis=2), "along axis 2"),
        (lambda: fb.denoise(GREY, effort="most"), "normal, high"),
        (lambda: fb.denoise(GREY * 1j), "real numbers"),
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
