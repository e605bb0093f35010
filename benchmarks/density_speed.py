"""Rows a second on binarised MNIST (784 bits, 500 hidden units), beside pytorch-generative at its best batch size.

Its MADE and FVSBN sample with one whole pass for each bit, so their best rate of passes, over 784, is their ceiling.
"""

import argparse
import importlib
import os
import sys
import types
from pathlib import Path

import numpy as np
from harness import AVX2, alone, best_seconds, header, ratio, row

MODELS = "NADE", "MADE", "FVSBN"
BATCHES = 64, 256, 1024, 4096


def ours(name, X):
    import fewbits as fb

    model = getattr(fb, name)(max_epochs=3, random_state=0).fit(X, X_valid=X[:200])
    epoch = np.diff([entry["seconds"] for entry in model.history_]).min()
    return (
        len(X) / epoch,
        len(X) / best_seconds(lambda: model.score_samples(X)),
        8000 / best_seconds(lambda: model.sample(8000)),
    )


def theirs(name, X, folder):
    import torch

    for package in "pytorch_generative", "pytorch_generative.models":  # their __init__ files need torchvision
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(folder.joinpath(*package.split(".")))]
    module = importlib.import_module(
        f"pytorch_generative.models.autoregressive.{name.lower().replace('fvsbn', 'fvbn')}"
    )
    model = {
        "NADE": lambda: module.NADE(784, 500),
        "MADE": lambda: module.MADE(784, [500]),
        "FVSBN": lambda: module.FullyVisibleBeliefNetwork(784),
    }[name]()
    optimiser, X = torch.optim.Adam(model.parameters()), torch.from_numpy(X).float().view(-1, 1, 28, 28)
    masks = model._sample_masks()[0] if name == "MADE" else None

    def loss(x):
        return torch.nn.functional.binary_cross_entropy_with_logits(model(x), x, reduction="sum")

    def train(x):
        optimiser.zero_grad()
        loss(x).backward()
        optimiser.step()

    def one_pass(x):
        return model(x) if masks is None else model._forward(x.flatten(1), masks)

    def rate(work, batches=BATCHES):
        return max(n / best_seconds(lambda n=n: work(X[:n]), least=2, seconds=0.5) for n in batches)

    training = rate(train, BATCHES[:3] if name == "NADE" else BATCHES)  # at 4,096 its NADE holds 13 GiB
    with torch.no_grad():
        return training, rate(loss), rate(lambda x: model.sample(len(x))) if name == "NADE" else rate(one_pass) / 784


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist.npz")
    parser.add_argument("--peer", type=Path, required=True, help="a checkout of pytorch-generative")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    options = parser.parse_args()
    if options.avx2:
        os.environ.update(AVX2)
    grey = np.load(options.data / "mnist.npz")["train_images"][:20_000].reshape(-1, 784)
    X = (np.random.default_rng(0).random(grey.shape) < grey / 255).astype(np.uint8)
    header("model", "job", "fewbits", "pytorch-generative", "ratio")
    for name in options.models:
        peer_rates = alone(theirs, name, X, options.peer)
        for job, rate, peer_rate in zip(("train", "score", "sample"), alone(ours, name, X), peer_rates):
            heading = f"{name}: sampling" if job == "sample" else f"{name}: training and scoring"
            row(name, job, f"{rate:,.0f}", f"{peer_rate:,.0f}", ratio(heading, "pytorch-generative", rate / peer_rate))
