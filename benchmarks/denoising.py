"""Denoising: PSNR in dB and seconds, beside BM3D, K-SVD and non-local means."""

import argparse
import io
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from harness import alone, header, ratio, row, timed
from PIL import Image
from scipy import ndimage

GREY = "barbara", "house", "boat", "peppers", "cameraman"
COLOUR = "astronaut", "coffee", "chelsea"  # scikit-image's


def photo(name, data=None, side=None):
    if name in GREY:
        return np.asarray(Image.open(data / "images" / f"{name}.png"), float)
    import skimage.data

    pixels = getattr(skimage.data, name)().astype(float)
    if side is None:
        return pixels
    top, left = ((length - side) // 2 for length in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]


def psnr(result, clean):
    return 10 * np.log10(255**2 / np.mean((result - clean) ** 2))


def as_bytes(image):
    return np.rint(image).clip(0, 255).astype(np.uint8)


def cells(values):
    return [f"{value:.2f}" for value in (*values, np.mean(values))]


def denoiser(side):
    if side in ("BM3D", "CBM3D"):
        import bm3d

        return bm3d.bm3d if side == "BM3D" else bm3d.bm3d_rgb
    if side == "non-local means":
        from skimage.restoration import denoise_nl_means

        return lambda image, sigma: denoise_nl_means(image, 7, 4, h=0.4 * sigma, sigma=sigma)  # the best of ten tried
    from fewbits import denoise

    return {
        "fewbits": denoise,
        "fewbits, σ estimated": lambda image, _: denoise(image),
        "fewbits, high": partial(denoise, effort="high"),
        "fewbits, K-SVD": partial(denoise, method="ksvd"),
        "fewbits, slice by slice": lambda image, sigma: np.stack([denoise(one, sigma) for one in image]),
    }[side]


def run(side, images, sigma):
    """The results on unclipped Gaussian noise, and the seconds for all."""
    denoise, rng = denoiser(side), np.random.default_rng(0)
    denoise(np.random.default_rng(1).normal(0, 9, np.minimum(images[0].shape, 24)), 5)  # loads the kernels
    noisy = [clean + rng.normal(0, sigma, clean.shape) for clean in images]
    seconds, results = timed(lambda: [denoise(image, sigma) for image in noisy])
    return results, seconds


def compare(job, names, images, sides, sigmas):
    """The first side is the peer."""
    header("σ", "method", *names, "mean", "seconds", "times as fast")
    for sigma in sigmas:
        times = {}
        for side in sides:
            results, times[side] = alone(run, side, images, sigma)
            speed = times[sides[0]] / times[side]
            speed = ratio(job, sides[0], speed) if side == "fewbits" else f"{speed:.1f}"
            row(sigma, side, *cells(list(map(psnr, results, images))), f"{times[side]:.1f}", speed)


def grey(data):
    sides = "BM3D", "fewbits", "fewbits, σ estimated", "fewbits, high"
    compare("Denoising, grey", GREY, [photo(name, data) for name in GREY], sides, (10, 30, 50))


def colour(_):
    images = [photo(name, side=288) for name in COLOUR]
    compare("Denoising, colour", COLOUR, images, ("CBM3D", "fewbits"), (10, 30, 50))


def volume(_):
    from nilearn.datasets import load_mni152_template

    brain = load_mni152_template(resolution=1).get_fdata()[40:120, 70:150, 70:118].T * 255
    sides = "non-local means", "fewbits, slice by slice", "fewbits"
    compare("Denoising, a volume", ["brain"], [brain], (*sides, "fewbits, σ estimated"), [25])


def saved_as_jpeg(image, quality):
    buffer = io.BytesIO()
    Image.fromarray(as_bytes(image)).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def demosaiced(image):
    """Bilinearly, from a Bayer pattern."""
    sites = np.zeros(image.shape)
    sites[::2, ::2, 0] = sites[::2, 1::2, 1] = sites[1::2, ::2, 1] = sites[1::2, 1::2, 2] = 1
    tent, cross = np.outer([1, 2, 1], [1, 2, 1]) / 4, np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4
    planes = zip(np.moveaxis(image * sites, 2, 0), (tent, cross, tent))
    return as_bytes(np.dstack([ndimage.convolve(plane, weights, mode="mirror") for plane, weights in planes]))


def cameras(_):
    from fewbits import denoise

    rng, images = np.random.default_rng(0), [photo(name) for name in COLOUR]
    white = [clean + rng.normal(0, 15, clean.shape) for clean in images]
    kinds = {f"JPEG {quality}": [saved_as_jpeg(image, quality) for image in white] for quality in (75, 90)}
    kinds["demosaiced"] = list(map(demosaiced, white))
    kinds["Poisson"] = [as_bytes(2 * rng.poisson(clean / 2)) for clean in images]
    header("noise", "method", *COLOUR, "mean")
    for kind, noisy in kinds.items():
        sigmas = [(image - clean).std() if kind == "Poisson" else 15 for image, clean in zip(noisy, images)]
        sides = {
            "as it is": noisy,
            "K-SVD, given σ": map(partial(denoise, method="ksvd"), noisy, sigmas),
            "fewbits": map(denoise, noisy),
        }
        for side, results in sides.items():
            row(kind, side, *cells(list(map(psnr, results, images))))
    row("none", "fewbits", *cells([psnr(denoise(as_bytes(clean)), clean) for clean in images]))


def with_noises(images):
    """The images under each of several faint noises, by its name."""
    kinds = {}
    for sigma, quality in (2, None), (5, None), (5, 90), (15, 75):
        rng = np.random.default_rng(0)
        noisy = [as_bytes(clean + rng.normal(0, sigma, clean.shape)) for clean in images]
        if quality:
            kinds[f"σ = {sigma}, JPEG {quality}"] = [saved_as_jpeg(image, quality) for image in noisy]
        else:
            kinds[f"σ = {sigma}"] = noisy
    return kinds


def textures(_):
    """What the default gains where texture fills the image, so that no block is flat."""
    from sklearn.datasets import load_sample_image

    from fewbits import denoise

    roofs = load_sample_image("china.jpg")[120:248, 150:278].astype(float)
    images = {"grass": photo("grass", side=256), "gravel": photo("gravel", side=256)}
    images |= {"fur": photo("chelsea")[:128, 150:278], "roofs": roofs, "roofs, grey": roofs.mean(axis=2)}
    header("noise", "method", *images, "mean")
    for kind, noisy in with_noises(images.values()).items():
        for side, results in {"as it is": noisy, "fewbits": map(denoise, noisy)}.items():
            row(kind, side, *cells(list(map(psnr, results, images.values()))))


def most_textured(image, side=128):
    """The crop whose flattest twentieth is roughest."""
    roughness = ndimage.uniform_filter(ndimage.laplace(image.mean(axis=2)) ** 2, 8)
    tops, lefts = range(3, image.shape[0] - side, 29), range(5, image.shape[1] - side, 29)
    crops = [np.s_[top : top + side, left : left + side] for top in tops for left in lefts]
    return image[max(crops, key=lambda crop: np.quantile(roughness[crop][::4, ::4], 0.05))]


def crops(data):
    """The default's gain on the hardest crop of every second photo in DATA/CBSD68, by name."""
    from fewbits import denoise

    paths = sorted((data / "CBSD68").iterdir())[1::2]
    coloured = [most_textured(np.asarray(Image.open(path).convert("RGB"), float)) for path in paths]
    header("crops", "noise", "median gain", "least gain", "losing over 0.1 dB")
    for name, images in {"grey": [image @ [0.299, 0.587, 0.114] for image in coloured], "colour": coloured}.items():
        for kind, noisy in with_noises(images).items():
            gains = np.array([psnr(denoise(image), clean) - psnr(image, clean) for image, clean in zip(noisy, images)])
            row(name, kind, f"{np.median(gains):.2f}", f"{gains.min():.2f}", f"{sum(gains < -0.1)} of {len(gains)}")


def large(_):
    """The whole command, on a noisy JPEG of 6,000 × 4,000 pixels."""
    clean = np.tile(as_bytes(photo("coffee")), (10, 10, 1))
    noisy = as_bytes(clean + 15 * np.random.default_rng(0).standard_normal(clean.shape, np.float32))
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "noisy.jpg"), Path(folder, "clean.jpg")
        Image.fromarray(noisy).save(source, quality=90)
        command = [sys.executable, "-m", "fewbits", "denoise", source, "--out", out]
        seconds, peak = timed(lambda: peak_of(subprocess.Popen(command)))
        saved, result = (np.asarray(Image.open(path), np.float32) for path in (source, out))
    header("megapixels", "dB before", "dB after", "seconds", "peak GiB")
    row(24, f"{psnr(saved, clean):.2f}", f"{psnr(result, clean):.2f}", f"{seconds:.0f}", f"{peak / 2**30:.2f}")


def peak_of(process):
    """Its most resident memory, looked at twenty times a second until it ends."""
    peak, watched = 0, psutil.Process(process.pid)
    while True:
        peak = max(peak, watched.memory_info().rss)
        try:
            if process.wait(0.05):
                raise RuntimeError("the command failed")
            return peak
        except subprocess.TimeoutExpired:
            continue


def picture(_):
    """docs/pictures/denoising.png"""
    from matplotlib import pyplot as plt

    clean = photo("astronaut")[20:212, 130:322]
    panels = {"Noisy, σ = 30": clean + np.random.default_rng(0).normal(0, 30, clean.shape)}
    panels |= {name: run(side, [clean], 30)[0][0] for name, side in (("BM3D", "CBM3D"), ("fewbits", "fewbits"))}
    figure, axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
    for axis, (name, image) in zip(axes, panels.items()):
        axis.imshow(as_bytes(image), interpolation="nearest")
        axis.set_title(f"{name}: {psnr(image, clean):.2f} dB")
        axis.set_axis_off()
    figure.savefig(Path(__file__).parents[1] / "docs/pictures/denoising.png", dpi=130)


PARTS = {part.__name__: part for part in (grey, colour, cameras, textures, crops, volume, large, picture)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="holds images/barbara.png and the other four; for crops, CBSD68/"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["grey", "colour"])
    options = parser.parse_args()
    for name in options.parts:
        print()
        PARTS[name](options.data)
