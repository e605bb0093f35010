"""PixelCNN on binarised MNIST or CIFAR-10: the test likelihood, samples, completions, and the speed of sampling."""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import fewbits as fb
from fewbits.reports.sheets import tiled

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", help="the picture to write")
parser.add_argument("--data", type=Path, required=True, help="a .npz file with train_images and test_images")
parser.add_argument("--binarise", action="store_true", help="draw each pixel once, with its level as the probability")
parser.add_argument("--seconds", type=float, default=1800, help="to train for")
options = parser.parse_args()

data, rng = np.load(options.data), np.random.default_rng(0)
train, test = (data[key] for key in ("train_images", "test_images"))
if options.binarise:
    train, test = (rng.random(images.shape) < images / 255 for images in (train, test))
model = fb.PixelCNN(max_seconds=options.seconds, random_state=0, verbose=True).fit(train)
nats = -model.score(test)
print(f"{nats:.2f} nats a test image, {nats / np.log(2) / test[0].size:.3f} bits a dimension")


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


for n in 1, 64:
    whole = min(seconds(model.surprise, test[:n]) for _ in range(5)) * test.shape[1] * test.shape[2]
    cached = min(seconds(model.sample, n) for _ in range(2))
    print(f"{n} images: {cached:.2f} s, against {whole:.1f} s for a whole pass at each pixel ({whole / cached:.0f}×)")

top, hidden = model.n_values_.max() - 1, test[:9].astype(float)
hidden[:, test.shape[1] // 2 :] = np.nan
completions = [np.nan_to_num(hidden, nan=top / 2), *(model.complete(hidden, seed) for seed in range(4)), test[:9]]
shown = {"samples": model.sample(54, 0), "half hidden, four completions, the truth": np.concatenate(completions)}
figure = Figure(figsize=(9, 3.4), layout="constrained")
for axes, (name, images) in zip(figure.subplots(1, 2), shown.items()):
    axes.imshow(tiled(images / top, columns=9))
    axes.set_title(name)
    axes.set_axis_off()
figure.savefig(options.out, dpi=80)
