"""Olshausen and Field (1996): sparse atoms of photo patches are localised and oriented, and PCA's are not."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_sample_images
from sklearn.decomposition import PCA

import fewbits as fb
from fewbits.reports.sheets import shades, tiled

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", nargs="?", default="photo_atoms.png")
parser.add_argument("--photos", nargs="+", help="by default the two that scikit-learn ships")
parser.add_argument("--patches", type=int, default=200_000)
options = parser.parse_args()

photos = [np.asarray(Image.open(file).convert("L")) for file in options.photos or load_sample_images().filenames]
each = options.patches // len(photos)
X = np.vstack([fb.patches(fb.whiten(photo), 12, n=each, centre=True, random_state=0) for photo in photos])
models = {"sparse atoms": fb.LassoDictionary(144, alpha=2.0, random_state=0), "PCA": PCA(144)}

figure = Figure(figsize=(9, 4.8), layout="constrained")
for axes, (name, model) in zip(figure.subplots(1, 2), models.items()):
    axes.imshow(tiled(shades(model.fit(X).components_.reshape(-1, 12, 12))), interpolation="nearest")
    axes.set_title(name)
    axes.set_axis_off()
figure.savefig(options.out, dpi=80)
