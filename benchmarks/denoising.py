"""PSNR in dB on five test images with unclipped Gaussian noise of known level, and the total seconds, beside BM3D."""

import numpy as np
from harness import alone, header, row, timed
from photos import data_folder
from PIL import Image

NAMES = "barbara", "house", "boat", "peppers", "cameraman"


def scores(side, data, sigma):
    if side == "BM3D":
        from bm3d import bm3d as denoise
    else:
        from fewbits import denoise
    rng = np.random.default_rng(0)
    denoise(rng.normal(0, 9, (48, 48)), 5)  # loads the kernels
    found, total = [], 0
    for name in NAMES:
        clean = np.asarray(Image.open(data / "images" / f"{name}.png"), float)
        noisy = clean + rng.normal(0, sigma, clean.shape)
        seconds, result = timed(lambda noisy=noisy: denoise(noisy, None if "estimated" in side else sigma))
        found.append(10 * np.log10(255**2 / np.mean((result - clean) ** 2)))
        total += seconds
    return *(f"{psnr:.2f}" for psnr in (*found, np.mean(found))), f"{total:.1f}"


if __name__ == "__main__":
    data = data_folder(__doc__)
    header("σ", "method", *NAMES, "mean", "seconds")
    for sigma in 10, 30, 50:
        for side in "fewbits", "fewbits, σ estimated", "BM3D":
            row(sigma, side, *alone(scores, side, data, sigma))
