import io
import subprocess
import sys
import wave

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import soundfile
import tifffile
from PIL import Image, PngImagePlugin
from sklearn.datasets import load_sample_image

import fewbits as fb
from fewbits.io.images import read_photo, read_picture

COLOUR = load_sample_image("flower.jpg")[120:211, 200:303]
GREY = COLOUR.mean(axis=2)
SMALL = GREY[:48, :56]
WAVE = np.sin(np.arange(1500) / 9) + 0.5 * np.sin(np.arange(1500) / 2.3)


def noisy(clean, sigma):
    return clean + np.random.default_rng(0).normal(0, sigma, clean.shape)


def rms(a, b):
    return np.sqrt(np.mean((np.asarray(a, float) - b) ** 2))


@pytest.fixture
def denoised(command, tmp_path):
    """Denoises a file of tmp_path, and returns the output's path and the notes."""

    def run(name, *options, out=None):
        out = tmp_path / (out or f"clean-{name}")
        status, _, notes = command("denoise", tmp_path / name, "--out", out, *options)
        assert status == 0, notes
        return out, notes

    return run


@pytest.mark.parametrize(
    ("dtype", "unit", "zero"),
    [("i1", 0.5, -70), ("i2", 100, -15000), (">u2", 100, 9000), ("i4", 1e6, -1e8), ("f4", 0.01, -1), ("f8", 1e-3, 1e6)],
)
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite", "rgb"])
def test_a_tiff_keeps_its_type_sign_polarity_and_pixel_size(denoised, tmp_path, dtype, unit, zero, photometric):
    clean = (COLOUR[:48, :56] if photometric == "rgb" else SMALL) * float(unit) + zero
    tags = {"photometric": photometric, "resolution": ((4000, 3), (2500, 1)), "resolutionunit": "centimeter"}
    tifffile.imwrite(tmp_path / "in.tif", noisy(clean, 20 * unit).astype(dtype), compression="lzw", **tags)
    with tifffile.TiffFile(denoised("in.tif")[0]) as file:
        page, result = file.pages[0], file.asarray()
        assert result.dtype.name == np.dtype(dtype).name and rms(result, clean) < 0.75 * 20 * unit
        assert page.photometric.name.lower() == photometric and page.resolutionunit == 3
        assert (page.tags["XResolution"].value, page.tags["YResolution"].value) == tags["resolution"]


PLANES = np.stack([SMALL, SMALL[::-1], SMALL[:, ::-1], GREY[-48:, -56:]]) * 10 + 2000
HYPERSTACK = np.stack([[PLANES[:2, z : z + 30, t : t + 32] for z in range(5)] for t in range(2)])
SIZES = {"axes": "TZCYX", "spacing": 0.35, "unit": "um", "finterval": 2.5}


@pytest.mark.parametrize(
    ("clean", "options"),
    [
        (PLANES, {"photometric": "minisblack"}),
        (PLANES, {"photometric": "minisblack", "metadata": None}),
        (PLANES, {"photometric": "minisblack", "planarconfig": "separate"}),
        (np.dstack(PLANES), {"photometric": "minisblack", "planarconfig": "contig"}),
        (np.dstack(PLANES), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (PLANES, {"imagej": True, "metadata": {"axes": "CYX", "Labels": ["DAPI", "GFP", "RFP", "Cy5"]}}),
        (HYPERSTACK, {"imagej": True, "metadata": SIZES, "resolution": (7.7, 7.7)}),
        (HYPERSTACK, {"ome": True, "metadata": {"axes": "TZCYX", "PhysicalSizeX": 0.13, "PhysicalSizeXUnit": "µm"}}),
        (PLANES[0], {"extratags": [(33550, "d", 3, (30.0, 30.0, 0.0), True), (42113, "s", 0, "-9999", True)]}),
    ],
)
def test_every_plane_of_a_stack_is_denoised_and_its_description_kept(denoised, tmp_path, clean, options):
    def described(path):
        with tifffile.TiffFile(path) as file:
            page, series = file.pages[0], file.series[0]
            tags = [page.tags.valueof(code) for code in (282, 284, 338, 33550, 42113)]
            return series.axes, series.shape, series.dtype, tags, file.imagej_metadata, file.ome_metadata

    tifffile.imwrite(tmp_path / "in.tif", noisy(clean, 250).astype(np.uint16), **options)
    out, _ = denoised("in.tif")
    assert described(out) == described(tmp_path / "in.tif")
    errors = tifffile.imread(out) - clean
    errors = np.moveaxis(errors, -1, 0) if errors.shape[-1] == 4 else errors
    assert errors.std(axis=(-2, -1)).max() < 0.75 * 250


def test_pages_saved_one_by_one_are_a_stack_and_a_cut_one_is_refused(denoised, command, tmp_path):
    for plane in noisy(PLANES, 250).astype(np.uint16):
        tifffile.imwrite(tmp_path / "in.tif", plane, append=True)
    assert rms(tifffile.imread(denoised("in.tif")[0], key=range(4)), PLANES) < 0.75 * 250
    whole = (tmp_path / "in.tif").read_bytes()
    for size in 6, 100, len(whole) // 2, len(whole) - 3000:
        (tmp_path / "cut.tif").write_bytes(whole[:size])
        assert "cannot be read as an image" in command("denoise", tmp_path / "cut.tif", "--out", tmp_path / "o.tif")[2]
    assert "Write .tif" in command("denoise", tmp_path / "in.tif", "--out", tmp_path / "o.png")[2]


@pytest.mark.parametrize("byteorder", "<>")
def test_each_page_keeps_its_description_time_and_place(denoised, tmp_path, byteorder):
    def described(path):
        with tifffile.TiffFile(path) as file:
            return [[page.tags.valueof(code) for code in (270, 306, 315, 33550)] for page in file.pages]

    tags = [(315, "s", 0, "Laboratoire d'écologie".encode(), True), (33550, "d", 3, (30.0, 30.0, 0.0), True)]
    with tifffile.TiffWriter(tmp_path / "in.tif", byteorder=byteorder) as file:
        for n, plane in enumerate(noisy(PLANES, 250).astype(np.uint16)):
            file.write(
                plane, description=f"frame {n}", datetime=f"2024:05:01 10:00:0{n}", extratags=tags, metadata=None
            )
    out, _ = denoised("in.tif")
    assert described(out) == described(tmp_path / "in.tif") and rms(tifffile.imread(out), PLANES) < 0.75 * 250


def test_ome_planes_that_are_stored_out_of_order_keep_their_meaning(denoised, tmp_path):
    places = "".join(f'<TiffData IFD="{3 - z}" FirstZ="{z}" PlaneCount="1"/>' for z in range(4))
    sizes = 'SizeX="56" SizeY="48" SizeZ="4" SizeC="1" SizeT="1" DimensionOrder="XYZCT" Type="uint16"'
    xml = f'<?xml version="1.0"?><OME><Image><Pixels {sizes}><Channel/>{places}</Pixels></Image></OME>'
    stored = PLANES[::-1].astype(np.uint16)
    tifffile.imwrite(tmp_path / "in.tif", stored, description=xml, photometric="minisblack", metadata=None)
    assert np.array_equal(tifffile.imread(denoised("in.tif", "--sigma", 0)[0]), stored[::-1])


@pytest.mark.parametrize("mark", ["-9999", "nan"])
def test_a_maps_absent_pixels_stay_absent(denoised, tmp_path, mark):
    heights = noisy(GREY, 20).astype(np.float32)
    heights[:20, :30] = float(mark)
    tifffile.imwrite(tmp_path / "in.tif", heights, extratags=[(42113, "s", 0, mark, True)])
    result = tifffile.imread(denoised("in.tif")[0])
    assert np.array_equal(result[:20, :30], heights[:20, :30], equal_nan=True) and rms(result[20:], GREY[20:]) < 14


def test_other_tiffs_look_as_they_do_in_pillow(tmp_path):
    path = tmp_path / "in.tif"
    tifffile.imwrite(path, COLOUR[:, :, 0], photometric="miniswhite")
    assert np.array_equal(read_photo(path)[:, :, 0], Image.open(path))
    for mode, options in ("P", {}), ("CMYK", {}), ("1", {}), ("RGB", {"compression": "jpeg"}), ("RGBA", {}):
        Image.fromarray(COLOUR).convert(mode).save(path, **options)
        assert rms(read_photo(path), np.asarray(Image.open(path).convert("RGB"))) < 1
    tifffile.imwrite(path, COLOUR, extratags=[(274, "H", 1, 6, True)])
    assert np.array_equal(read_photo(path), np.rot90(COLOUR, -1))


def test_an_arrays_file_has_no_alpha(denoised, tmp_path):
    np.save(tmp_path / "last.npy", noisy(np.dstack(PLANES), 250))
    assert rms(np.load(denoised("last.npy")[0])[:, :, 3], PLANES[3]) < 0.75 * 250
    np.save(tmp_path / "first.npy", noisy(PLANES, 250))
    assert rms(tifffile.imread(denoised("first.npy", "--channel-axis", -3, out="o.tif")[0]), PLANES) < 0.75 * 250


def test_a_folder_of_photos(denoised, command, tmp_path):
    (tmp_path / "photos/trip").mkdir(parents=True)
    image = Image.fromarray(noisy(COLOUR, 20).clip(0, 255).astype(np.uint8))
    for name in "a.JPG", "trip/b.png", "c.ppm":
        image.save(tmp_path / "photos" / name, dpi=(300, 300))
    (tmp_path / "photos/notes.txt").write_text("mine")
    out, notes = denoised("photos", out="photos/clean")
    assert notes.count("Estimated noise") == 3
    denoised("photos", "--overwrite", out="photos/clean")
    names = sorted(path.relative_to(out).as_posix() for path in out.rglob("*.*"))
    assert names == ["a.JPG", "c.ppm.png", "trip/b.png"]
    assert rms(Image.open(out / "trip/b.png"), COLOUR) < 12
    assert Image.open(out / "a.JPG").info["dpi"] == (300, 300)
    assert "also an input" in command("denoise", tmp_path / "photos", "--out", tmp_path / "photos", "--overwrite")[2]
    (tmp_path / "photos/z.png").write_text("not a picture")
    status, _, errors = command("denoise", tmp_path / "photos", "--out", tmp_path / "other")
    assert status and "z.png" in errors and "Denoising" not in errors and not (tmp_path / "other").exists()


@pytest.mark.parametrize("options", [(), ("--sigma", 0.3)])
@pytest.mark.parametrize(("separator", "mark", "end"), [(",", ".", "\n"), (";", ",", "\r\n"), ("\t", ".", "\r")])
def test_only_the_signals_of_a_csv_change(denoised, tmp_path, options, separator, mark, end):
    table = pd.DataFrame({"elapsed": [f"{n / 250:.4f}".replace(".", mark) for n in range(len(WAVE))]})
    table = table.assign(mv=noisy(WAVE, 0.3).round(3), beat=np.arange(len(WAVE)) // 200 % 2, note="007 a,b")
    table.loc[40:42, "mv"] = np.nan
    above = f"Recorder 7{end}{end}"
    text = above + table.to_csv(index=False, sep=separator, decimal=mark, lineterminator=end)
    (tmp_path / "in.csv").write_bytes(text.encode())
    out, notes = denoised("in.csv", *options)
    assert out.read_bytes().count(end.encode()) == text.count(end)
    assert out.read_bytes().decode().startswith(above + separator.join(table.columns) + end) and "'beat'" in notes
    result = pd.read_csv(io.StringIO(out.read_text()), sep=separator, decimal=mark, skiprows=2, dtype={"elapsed": str})
    assert result.drop(columns="mv").equals(table.drop(columns="mv"))
    assert result.mv.isna().equals(table.mv.isna()) and (result.mv - WAVE).std() < 0.15
    assert result.mv.round(3).equals(result.mv)


def test_csvs_without_names_and_chosen_columns(denoised, command, tmp_path):
    rows = np.c_[np.arange(len(WAVE)), noisy(np.c_[WAVE, -WAVE], 0.3)]
    np.savetxt(tmp_path / "bare.txt", rows)
    result = np.loadtxt(denoised("bare.txt")[0])
    assert np.array_equal(result[:, 0], rows[:, 0]) and rms(result[:, 1:], np.c_[WAVE, -WAVE]) < 0.15
    np.savetxt(tmp_path / "image.csv", noisy(GREY, 25), delimiter=",")
    assert rms(np.loadtxt(denoised("image.csv")[0], delimiter=","), GREY) < 0.6 * 25
    table = pd.DataFrame(rows, columns=["time", "a", "b"]).round(4)
    table.to_csv(tmp_path / "named.csv", index=False)
    result = pd.read_csv(denoised("named.csv", "--column", "b")[0])
    assert result.a.equals(table.a) and rms(result.b, -WAVE) < 0.15

    table.loc[100:104, "a"] = np.nan
    table.to_csv(tmp_path / "gaps.csv", index=False)
    assert command("inpaint", tmp_path / "gaps.csv", "--out", tmp_path / "whole.csv")[0] == 0
    result = pd.read_csv(tmp_path / "whole.csv")
    assert result.where(table.notna()).equals(table) and rms(result.a[100:105], WAVE[100:105]) < 0.7
    (tmp_path / "typo.csv").write_text(table.to_csv(index=False).replace("\n9.0,", "\n9.O,"))
    assert "line 11, column 1" in command("denoise", tmp_path / "typo.csv", "--out", tmp_path / "o.csv")[2]


@pytest.mark.parametrize("encoding", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "ULAW"])
def test_a_wav_keeps_its_rate_depth_and_channels(denoised, tmp_path, encoding):
    clean = np.c_[WAVE, WAVE[::-1]].clip(-1.4, 1.4) / 1.4  # loud enough to overshoot
    soundfile.write(tmp_path / "in.wav", noisy(clean, 0.1).clip(-1, 1), 22050, encoding)
    out, _ = denoised("in.wav")
    assert soundfile.info(out).subtype == encoding and rms(soundfile.read(out)[0], clean) < 0.06
    if encoding.startswith("PCM"):
        with wave.open(str(tmp_path / "in.wav")) as before, wave.open(str(out)) as after:
            assert before.getparams() == after.getparams()


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_a_short_write_is_an_error_and_leaves_the_old_file(tmp_path, suffix):
    Image.fromarray(load_sample_image("china.jpg")[200:]).save(tmp_path / "in.png")
    out = tmp_path / f"out.{suffix}"
    out.write_bytes(b"an earlier result")
    words = [
        sys.executable,
        "-m",
        "fewbits",
        "denoise",
        tmp_path / "in.png",
        "--out",
        out,
        "--sigma",
        "0",
        "--overwrite",
    ]
    done = subprocess.run(["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", *words], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error:") and "too large" in done.stderr
    assert out.read_bytes() == b"an earlier result" and len(list(tmp_path.iterdir())) == 2


def test_a_png_keeps_its_gamma(denoised, tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", (100_000).to_bytes(4))
    Image.fromarray(COLOUR).save(tmp_path / "in.png", pnginfo=chunks)
    assert Image.open(denoised("in.png", "--sigma", 0)[0]).info["gamma"] == 1


def test_a_twelve_bit_tiff_stays_so(denoised, tmp_path):
    clean = (SMALL * 40).clip(max=4095)
    tifffile.imwrite(tmp_path / "in.tif", noisy(clean, 300).clip(0, 4095).astype(np.uint16), bitspersample=12)
    with tifffile.TiffFile(denoised("in.tif")[0]) as file:
        assert file.pages[0].bitspersample == 12 and rms(file.asarray(), clean) < 0.75 * 300


def test_a_wav_with_an_empty_tag(denoised, tmp_path):
    with soundfile.SoundFile(tmp_path / "in.wav", "w", 8000, 1) as file:
        file.title, file.artist = "???", "me"
        file.write(WAVE / 2)
    (tmp_path / "in.wav").write_bytes((tmp_path / "in.wav").read_bytes().replace(b"???", bytes(3), 1))
    with soundfile.SoundFile(denoised("in.wav", "--sigma", 0)[0]) as file:
        assert file.copy_metadata() == {"artist": "me"}


def test_sixteen_bit_png_keeps_its_pixel_size_and_profile(denoised, tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", COLOUR * np.uint16(257), resolution=(600, 300), iccprofile=b"profile")
    with Image.open(denoised("in.tif", "--sigma", 0, out="out.png")[0]) as image:
        assert image.info["dpi"] == pytest.approx((600, 300), abs=0.02) and image.info["icc_profile"] == b"profile"
        assert np.array_equal(image, COLOUR)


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
    result = imagecodecs.imread(out)
    assert result.dtype == dtype and result.shape == image.shape and rms(result, clean) < rms(image, clean)
    assert channels % 2 or np.array_equal(result[:, :, -1], image[:, :, -1])
    assert read_picture(out).alpha == (channels % 2 == 0)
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


def test_codes_and_jittery_times_are_kept_and_a_drifting_signal_is_not(denoised, tmp_path):
    rows = np.arange(len(WAVE))
    times = noisy(1.7e9 + rows / 100, 0.02).round(3)
    kept = pd.DataFrame({"stim": np.random.default_rng(0).integers(0, 4, len(rows)), "ts": times, "received": times})
    kept["gain"] = np.random.default_rng(1).choice([0.5, 1, 2], len(rows))
    kept["Event Code"] = np.random.default_rng(2).integers(0, 15, len(rows))
    kept.assign(counts=noisy(20 * WAVE + rows, 6).round()).to_csv(tmp_path / "in.csv", index=False)
    result = pd.read_csv(denoised("in.csv")[0])
    assert result[kept.columns].equals(kept) and rms(result.counts, 20 * WAVE + rows) < 4


def test_erased_pixels_become_visible_and_a_mask_may_be_0_and_1(command, tmp_path):
    photo, mask, out = (tmp_path / name for name in ("photo.png", "mask.png", "out.png"))
    clean, missing = SMALL[:20, :20].astype(np.uint8), np.zeros((20, 20), np.uint8)
    missing[9:11, 4:16] = 1
    Image.fromarray(np.dstack([clean, np.full_like(clean, 255)]) * (1 - missing[:, :, None])).save(photo)
    Image.fromarray(missing).save(mask)
    assert command("inpaint", photo, "--missing", mask, "--components", 64, "--out", out)[0] == 0
    filled, alpha = np.moveaxis(np.asarray(Image.open(out)), 2, 0)
    assert alpha.min() == 255 and rms(filled, clean) < 5


@pytest.mark.parametrize("mark", ["-3.4028235e+38", "nan", "inf"])
def test_an_images_absent_values_stay(command, tmp_path, mark):
    image = noisy(SMALL, 20).astype(np.float32)
    image[:9] = np.float32(mark)
    tifffile.imwrite(tmp_path / "in.tif", image, extratags=[(42113, "s", 0, mark, True)] * mark.startswith("-"))
    assert command("denoise", tmp_path / "in.tif", "--out", tmp_path / "out.npy")[0] == 0
    result = np.load(tmp_path / "out.npy")
    assert np.array_equal(result[:9], image[:9], equal_nan=True) and rms(result[9:], SMALL[9:]) < 14


@pytest.mark.parametrize("order", [["time", "site", "sensor"], ["site", "sensor", "time"]])
def test_each_series_of_a_long_table_is_denoised_as_if_alone(denoised, tmp_path, order):
    table = pd.MultiIndex.from_product([["x", "y"], [1, 2], range(len(WAVE))], names=["site", "sensor", "time"])
    table = table.to_frame(index=False).assign(value=np.concatenate([WAVE, 9 - WAVE, 3 * WAVE, WAVE[::-1]]))
    table["value"] = noisy(table.value.to_numpy(), 0.2).round(4)
    table.sort_values(order).to_csv(tmp_path / "in.csv", index=False)
    result = pd.read_csv(denoised("in.csv")[0])
    for (_, before), (_, after) in zip(table.groupby(["site", "sensor"]), result.groupby(["site", "sensor"])):
        assert np.allclose(after.value, fb.denoise(before.value.to_numpy()), atol=1e-4)


def test_a_long_table_may_have_padded_names_and_a_row_of_totals(denoised, tmp_path):
    values = noisy(np.column_stack([WAVE, 9 - WAVE]), 0.2).round(4)
    names = ["east", "west"] * len(WAVE)
    names[2] = " East "
    pd.DataFrame({"sensor": [*names, "Total"], "value": [*values.ravel(), 99]}).to_csv(tmp_path / "in.csv", index=False)
    expected = np.column_stack([fb.denoise(column) for column in values.T])
    assert np.allclose(pd.read_csv(denoised("in.csv")[0]).value, [*expected.ravel(), 99], atol=1e-4)


def test_a_calendar_does_not_split_a_signal(denoised, tmp_path):
    days = pd.date_range("2020-01-01", periods=len(WAVE))
    table = pd.DataFrame({"week": days.strftime("%G-%V"), "name": days.day_name(), "value": noisy(WAVE, 0.2).round(4)})
    table.to_csv(tmp_path / "in.csv", index=False)
    assert np.allclose(pd.read_csv(denoised("in.csv")[0]).value, fb.denoise(table.value.to_numpy()), atol=1e-4)
