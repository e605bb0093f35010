"""FVSBN on Caltech 101 Silhouettes, or NADE on binarised MNIST: the test likelihood, and samples beside the data.

Each MNIST pixel is drawn once, with its grey level as the probability. Published figures use another such draw.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import fewbits as fb
from fewbits.reports.sheets import tiled

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", help="the picture to write")
parser.add_argument("--data", type=Path, required=True, help="caltech_silhouettes.npz or mnist.npz")
options = parser.parse_args()

data = np.load(options.data)
if "train_images" in data:
    rng = np.random.default_rng(0)
    train, test = (rng.random(data[key].shape) < data[key] / 255 for key in ("train_images", "test_images"))
    model, (train, valid) = fb.NADE(hidden=500), np.split(train, [len(train) * 5 // 6])
else:
    model, train, valid, test = fb.FVSBN(), data["train"], data["valid"], data["test"]
model.set_params(random_state=0, verbose=True).fit(train, X_valid=valid)
title = f"{type(model).__name__}: {-model.score(test):.2f} nats a test image"
print(title)

figure = Figure(figsize=(9, 3.4), layout="constrained")
shown = {"data": np.random.default_rng(0).permutation(test)[:54], title: model.sample(54, random_state=0)}
for axes, (name, images) in zip(figure.subplots(1, 2), shown.items()):
    axes.imshow(tiled(images.astype(float), columns=9), interpolation="antialiased")
    axes.set_title(name)
    axes.set_axis_off()
figure.savefig(options.out, dpi=80)
