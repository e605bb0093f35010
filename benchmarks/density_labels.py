"""Class-conditional models on binarised MNIST: accuracy by Bayes' rule, and whether samples are of the class asked for.

A small convolutional classifier, trained on the real digits, judges the samples.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import header, row, timed
from torch import nn

import fewbits as fb


def binarised(grey, seed):
    return (np.random.default_rng(seed).random(grey.shape, np.float32) < grey / 255).astype(np.uint8)


def trained_judge(images, labels):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
    network = nn.Sequential(*layers)
    inputs, targets = torch.tensor(images[:, None]), torch.tensor(labels).long()
    optimiser = torch.optim.Adam(network.parameters())
    batches = torch.randperm(2 * len(images)).remainder(len(images)).split(100)
    for step, batch in enumerate(batches):
        optimiser.param_groups[0]["lr"] = 0.01 * (1 - step / len(batches))
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(inputs[batch].float()), targets[batch]).backward()
        optimiser.step()
    return lambda X: network(torch.tensor(X[:, None]).float()).argmax(1).numpy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist.npz")
    parser.add_argument("--seconds", type=float, default=480, help="for PixelCNN")
    parser.add_argument("--tested", type=int, default=10_000, help="how many test images to classify")
    options = parser.parse_args()
    mnist = np.load(options.data / "mnist.npz")
    X, y = binarised(mnist["train_images"], 0), mnist["train_labels"]
    tested = np.random.default_rng(0).permutation(10_000)[: options.tested]
    X_test, y_test = binarised(mnist["test_images"], 1)[tested], mnist["test_labels"][tested]
    judge, asked = trained_judge(X, y), np.arange(500) % 10
    print(f"The judge is right on {np.mean(judge(X_test) == y_test):.1%} of the test images.\n")
    header("model", "seconds to fit", "nats given the label", "accuracy", "samples of their class")
    for model in fb.PixelCNN(max_seconds=options.seconds), fb.NADE(max_epochs=5), fb.MADE(max_epochs=5):
        model.set_params(random_state=0)
        seconds, _ = timed(partial(model.fit, X[:-400], X_valid=X[-400:], labels=y[:-400], valid_labels=y[-400:]))
        row(
            type(model).__name__,
            f"{seconds:.0f}",
            f"{-model.score(X_test, labels=y_test):.2f}",
            f"{np.mean(model.predict(X_test) == y_test):.1%}",
            f"{np.mean(judge(model.sample(len(asked), 0, labels=asked)) == asked):.1%}",
        )
