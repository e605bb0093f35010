import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw
from scipy import ndimage
from sklearn.datasets import load_sample_image

import fewbits as fb
from fewbits.images import tiles
from fewbits.images.groups import Geometry
from fewbits.kernels.groups import filter_groups
from fewbits.kernels.matching import SLACK, match_patches

PHOTO = load_sample_image("china.jpg")[60:220, 100:330]
COLOUR = load_sample_image("flower.jpg")[120:211, 200:303]
GREY = COLOUR.mean(axis=2)
WAVE = np.sin(np.arange(3000) / 9) + 0.5 * np.sin(np.arange(3000) / 2.3)
VOLUME = np.stack([GREY[n : n + 40, n // 2 : n // 2 + 30] for n in range(14)])


def noisy(clean, sigma):
    return clean + np.random.default_rng(0).normal(0, sigma, clean.shape)


def rms(a, b):
    return np.sqrt(np.mean((a.astype(float) - b) ** 2))


def as_bytes(image):
    return np.rint(image).clip(0, 255).astype(np.uint8)


def flat(array):
    return np.r_[array.ravel(), np.zeros(SLACK)].astype(np.float32)


@given(st.tuples(st.integers(1, 4), st.integers(6, 12), st.integers(12, 40)), st.integers(1, 3), st.integers(1, 9))
def test_matching_finds_the_nearest_patches_even_among_ties(shape, side, levels):
    image = np.random.default_rng(0).integers(0, levels, shape).astype(np.float32)
    patch = (min(side, shape[0]), side, side + 1)
    geometry, windows = Geometry(shape, patch), sliding_window_view(image, patch)
    corners = geometry.corners((2, 3, 3), 1)
    groups = np.empty((len(corners), 16), np.int32)
    match_patches(flat(image), shape, patch, windows.shape[:3], geometry.offsets, corners, groups)
    for corner, group in zip(corners, groups):
        distances = ((windows - windows[np.unravel_index(corner, shape)]) ** 2).sum(axis=(3, 4, 5))
        assert corner in group and len(set(group)) == 16
        assert np.array_equal(np.sort(distances[np.unravel_index(group, shape)]), np.sort(distances, axis=None)[:16])


@given(st.sampled_from([16, 48, 128]), st.integers(1, 13), st.sampled_from([0.3, 3, 30]))
def test_a_groups_estimate_is_the_ridge_regression(count, side, contrast):
    rng, shape = np.random.default_rng(0), (1, 30, 31)
    guide = flat(ndimage.gaussian_filter(rng.normal(0, 4 * contrast, shape), 1))
    source = guide + flat(rng.normal(0, 1, shape))
    geometry = Geometry(shape, (1, side, side))
    group = rng.choice(geometry.corners((1, 1, 1), 0), (1, count), replace=False).astype(np.int32)
    sums = np.zeros((3, len(source)), np.float32)
    filter_groups(source, guide, 0 * guide + 1, 0 * guide, group, geometry.runs, geometry.masks, 1.0, 1.0, 1.0, 0, sums)

    pixels = group.T + geometry.offsets
    centring = np.eye(count) - 1 / count
    gram = centring @ guide[pixels] @ guide[pixels].T @ centring
    ridge = side**2 + 2e-6 * np.trace(gram)
    mix = np.eye(count) - side**2 * np.linalg.solve(gram + ridge * np.eye(count), centring)
    np.testing.assert_allclose(sums[1, group[0]], 1 / (mix**2).sum(axis=1).clip(1 / count, 1), rtol=0.03)
    expected = np.bincount(pixels.ravel(), (sums[1, group.T] * (mix @ source[pixels])).ravel(), len(source))
    assert np.abs((sums[0] - expected) / geometry.spread(sums[1]).clip(min=1)).max() < 0.05


@pytest.mark.parametrize("method", ["groups", "ksvd"])
@pytest.mark.parametrize(("clean", "sigma"), [(GREY, 25), (COLOUR, 25), (WAVE, 0.3), (GREY * 1e-9 + 5, 25e-9)])
def test_denoising_with_an_estimated_level(clean, sigma, method):
    image = noisy(clean, sigma)
    assert fb.estimate_sigma(image) == pytest.approx(sigma, rel=0.2)
    assert rms(fb.denoise(image, method=method), clean) < 0.72 * sigma


def test_more_effort_is_better_and_groups_beat_ksvd():
    clean = PHOTO.mean(axis=2)[:, :130]
    options = {"effort": "high"}, {}, {"method": "ksvd"}
    high, normal, ksvd = (rms(fb.denoise(noisy(clean, 30), 30, **chosen), clean) for chosen in options)
    assert high < normal < ksvd


def test_ksvds_options_choose_it():
    image = noisy(GREY[:40, :40], 20)
    assert np.array_equal(fb.denoise(image, 20, max_iter=10), fb.denoise(image, 20, method="ksvd"))


def saved_as_jpeg(image, quality=75):
    buffer = io.BytesIO()
    Image.fromarray(as_bytes(image)).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def demosaiced(image):
    sites = np.zeros(image.shape)
    sites[::2, ::2, 0] = sites[::2, 1::2, 1] = sites[1::2, ::2, 1] = sites[1::2, 1::2, 2] = 1
    tent = np.outer([1, 2, 1], [1, 2, 1])[:, :, None]
    return as_bytes(ndimage.convolve(image * sites, tent) / ndimage.convolve(sites, tent))


@pytest.mark.parametrize("camera", [saved_as_jpeg, demosaiced])
def test_a_cameras_noise_is_read_and_removed(camera):
    clean = load_sample_image("flower.jpg")[40:220, 130:330].clip(30, 225)
    image = camera(noisy(clean, 15))
    assert 7 < fb.estimate_sigma(image) < 15
    assert rms(fb.denoise(image), clean) < 0.7 * rms(image, clean)


def test_noise_that_grows_with_brightness(capsys):
    clean = ndimage.gaussian_filter(PHOTO.mean(axis=2), 1.5) ** 2 / 255
    image = np.random.default_rng(0).poisson(clean / 2) * 2.0
    result = fb.denoise(image, verbose=True)
    assert "in the shadows" in capsys.readouterr().err
    assert rms(result, clean) < 0.95 * rms(fb.denoise(image, rms(image, clean)), clean)


def test_each_channel_has_its_own_level_and_a_clean_one_is_kept():
    clean = np.stack([GREY, GREY[::-1] * 100, GREY[:, ::-1], GREY > 999, GREY[::-1, ::-1]])
    sigmas = np.array([30, 2000, 15, 0, 25])
    result = fb.denoise(noisy(clean, sigmas[:, None, None]), channel_axis=0)
    assert all(rms(a, b) <= 0.72 * sigma for a, b, sigma in zip(result, clean, sigmas))


def test_clean_pictures_stay_and_the_user_is_told(capsys):
    assert rms(fb.denoise(PHOTO), PHOTO) < 2.55  # 40 dB
    page = np.where(ndimage.gaussian_filter(noisy(np.zeros((90, 120)), 1), 2) > 0.1, 20, 240).astype(np.uint8)
    assert np.array_equal(fb.denoise(page, verbose=True), page)
    assert "Almost no noise" in capsys.readouterr().err


@pytest.mark.parametrize(("mode", "size"), [("L", 10), ("L", 16), ("1", 10)])
def test_dense_print_is_not_noise(mode, size):
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz   "), (20, 50))
    page = Image.new(mode, (160, 160), "white")
    ImageDraw.Draw(page).text((0, 0), "\n".join(map("".join, letters)), "black", spacing=0, font_size=size)
    pixels = np.asarray(page.convert("L"))
    assert np.array_equal(fb.denoise(pixels), pixels)


def test_a_border_and_a_no_data_value_do_not_hide_the_noise():
    image = np.pad(noisy(GREY, 25), 30, constant_values=128)
    assert fb.estimate_sigma(image) == pytest.approx(25, rel=0.2)
    image[:30] = -3e38
    result = fb.denoise(image.astype(np.float32), 25)
    assert rms(result[40:-30, 30:-30], GREY[10:]) < 0.72 * 25


@pytest.mark.parametrize("sigma", [None, 20])
def test_a_grey_photo_saved_as_rgb_is_as_the_grey_one(sigma):
    grey = as_bytes(noisy(GREY, 20))
    assert np.array_equal(fb.denoise(np.dstack([grey] * 3), sigma), np.dstack([fb.denoise(grey, sigma)] * 3))


def test_an_arrays_fourth_channel_is_alpha_unless_the_axis_is_given():
    image = noisy(np.dstack([COLOUR, GREY[::-1]]), 25)
    assert np.array_equal(fb.denoise(image)[:, :, 3], image[:, :, 3])
    assert rms(fb.denoise(image, channel_axis=-1)[:, :, 3], GREY[::-1]) < 0.72 * 25


def test_a_volume_is_better_than_its_slices_and_unrelated_slices_no_worse():
    for clean, share in (
        (VOLUME, 0.85),
        (PHOTO[:, :200, 0].reshape(4, 40, 4, 50).swapaxes(1, 2).reshape(-1, 40, 50), 1.03),
    ):
        image = noisy(clean, 25)
        assert rms(fb.denoise(image, 25), clean) < share * rms(np.stack([fb.denoise(one, 25) for one in image]), clean)


@pytest.mark.parametrize(("clean", "sigma"), [(PHOTO[:120, :, 0], 20), (VOLUME, 20), (PHOTO[:80, :, 0].ravel(), 20)])
def test_tiles_cost_no_quality_and_threads_change_nothing(monkeypatch, clean, sigma):
    image = noisy(clean, sigma)
    whole = fb.denoise(image, sigma)
    monkeypatch.setattr(tiles, "TILE_VALUES", 4000)
    monkeypatch.setattr(tiles, "LEAST_TILE", 4000)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    tiled = fb.denoise(image, sigma)
    assert rms(tiled, clean) < 1.05 * rms(whole, clean) < 0.95 * sigma
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert np.array_equal(fb.denoise(image, sigma), tiled)


@given(
    st.lists(st.integers(1, 19), min_size=1, max_size=3),
    st.sampled_from(["i1", "u1", ">i2", "i8", "u8", "f2", "f4", "f8", "?"]),
    st.sampled_from([{}, {"effort": "high"}, {"max_iter": 0}]),
)
def test_any_shape_and_type_come_back(shape, dtype, options):
    image = noisy(np.full(shape, 50), 8).astype(dtype)
    before = image.copy()
    result = fb.denoise(image, 8, channel_axis=None, **options)
    assert result.shape == image.shape and result.dtype == image.dtype and np.array_equal(image, before)
    assert rms(result, 50) <= 1.1 * rms(image, 50)
    assert np.array_equal(fb.denoise(np.full(shape, 7, dtype), 3, **options), np.full(shape, 7, dtype))


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_the_unit_does_not_matter(unit):
    image = noisy(GREY, 25)
    assert rms(fb.denoise(image * unit) / unit, fb.denoise(image)) < 0.5


@pytest.mark.parametrize("sigma", [5, 10])
def test_texture_that_covers_a_photo_is_not_read_as_noise(sigma):
    clean = load_sample_image("china.jpg")[120:248, 150:278]
    image = as_bytes(noisy(clean, sigma))
    assert fb.estimate_sigma(image) == pytest.approx(sigma, rel=0.3)
    assert rms(fb.denoise(image), clean) < 0.9 * rms(image, clean)


@pytest.mark.parametrize(("sigma", "quality"), [(2, None), (5, None), (5, 90)])
@pytest.mark.parametrize("corner", [(120, 150), (280, 20)])
def test_grey_texture_under_faint_noise_is_not_made_worse(corner, sigma, quality):
    top, left = corner
    clean = load_sample_image("china.jpg")[top : top + 128, left : left + 128].mean(axis=2)
    image = as_bytes(noisy(clean, sigma))
    image = saved_as_jpeg(image, quality) if quality else image
    assert rms(fb.denoise(image), clean) <= rms(image, clean)


@pytest.mark.parametrize("length", [300, 4000])
def test_steps_and_spikes_are_not_read_as_noise(length):
    rng = np.random.default_rng(1)
    steps = rng.normal(size=length).repeat(32)[:length]
    spikes = np.convolve(rng.random(length) < 0.02, np.exp(-np.arange(40) / 6))
    for clean in steps, spikes:
        signal = noisy(clean, 0.01)
        assert fb.estimate_sigma(signal) == pytest.approx(0.01, rel=0.5)
        assert rms(fb.denoise(signal), clean) < rms(signal, clean)


def test_noise_that_a_recorder_has_filtered_is_still_found():
    spectrum = np.fft.rfft(noisy(WAVE, 0.3))
    spectrum[1200:] = 0
    assert fb.estimate_sigma(np.fft.irfft(spectrum)) == pytest.approx(0.3, rel=0.25)


def test_the_colours_tell_sand_from_noise():
    rng = np.random.default_rng(1)
    sand = ndimage.gaussian_filter(rng.normal(0, 22, (128, 128)), 0.45)[:, :, None]
    shading = np.linspace(60, 190, 128)[:, None, None] * [1, 0.95, 0.8]
    assert fb.estimate_sigma(as_bytes(noisy(shading + sand, 2))) == pytest.approx(2, rel=0.2)
    assert fb.estimate_sigma(as_bytes(shading + sand)) > 7  # a toned print's grain: its colours hold only rounding
    shared = rng.normal(0, 8, sand.shape)
    assert fb.estimate_sigma(as_bytes(noisy(shading + shared, 3))) == pytest.approx(np.hypot(8, 3), rel=0.1)
