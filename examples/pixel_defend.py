"""PixelDefend on Fashion-MNIST: attack a small classifier, detect the attacks, purify them, and attack the defence."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score
from torch import nn

import fewbits as fb
from fewbits.reports.sheets import tiled

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", help="the picture to write")
parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="the four IDX files")
parser.add_argument("--model", type=Path, default=Path("fashion.safetensors"), help="trained and saved if absent")
parser.add_argument("--seconds", type=float, default=300, help="to train the PixelCNN for")
parser.add_argument("-n", type=int, default=500, help="test images to attack")
parser.add_argument("--steps", type=int, default=40, help="of PGD; BPDA takes a quarter as many")
options = parser.parse_args()


def read(part):
    images, labels = (
        gzip.decompress(next(options.data.glob(f"{part}-{k}*")).read_bytes()) for k in ("images", "labels")
    )
    shape = np.frombuffer(images, ">i4", 3, 4)
    return np.frombuffer(images, np.uint8, offset=16).reshape(shape), torch.tensor(list(labels[8:]))


def inputs(images):
    return torch.tensor(images[:, None] / np.float32(255), dtype=torch.float32)


def trained_classifier(images, labels):
    torch.manual_seed(0)
    layers = []
    for inward, outward, stride in (1, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1):
        layers += nn.Conv2d(inward, outward, 3, stride, 1, bias=False), nn.BatchNorm2d(outward), nn.ReLU()
    network = nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(10))
    network(inputs(images[:2]))
    network.to(memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(network.parameters())
    for _ in range(3):
        for batch in torch.randperm(len(images)).split(128):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(inputs(images[batch.numpy()])), labels[batch]).backward()
            optimiser.step()
    return network.eval()


def attack(images, labels, epsilon, steps, defence=lambda images: images):
    """FGSM with one step, and PGD with more. Given the defence, BPDA: its gradient is taken to be the identity."""
    attacked, (low, high) = images, np.clip([images - np.int16(epsilon), images + np.int16(epsilon)], 0, 255)
    for _ in range(steps):
        seen = inputs(defence(attacked)).requires_grad_()
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(classifier(seen), labels), seen)
        attacked = (attacked + np.ceil(2.5 * epsilon / steps) * gradient[:, 0].sign().numpy()).clip(low, high)
    return attacked.astype(np.uint8)


def accuracy(images):
    return f"{(classifier(inputs(images)).argmax(1) == labels).float().mean():.1%}"


(train, train_labels), (test, test_labels) = read("train"), read("t10k")
if not options.model.exists():
    fb.PixelCNN(max_seconds=options.seconds, random_state=0, verbose=True).fit(train).save(options.model)
model, classifier = fb.load(options.model), trained_classifier(train, train_labels)
test, calibration = np.array_split(test, 2)
defence, clean, labels = fb.PixelDefend(model).fit(calibration), test[: options.n], test_labels[: options.n]
clean_p = {detector: detector.p_values(test) for detector in (model, defence)}
flagged = ", ".join(f"{np.mean(own <= 0.05):.1%}" for own in clean_p.values())
print(f"{model.bits_per_dimension(clean):.3f} bits a pixel; clean images flagged: {flagged}")

cases = {"clean": clean}
for epsilon in 8, 25:
    cases[f"FGSM, ε = {epsilon}"] = attack(clean, labels, epsilon, 1)
    cases[f"PGD, ε = {epsilon}"] = attack(clean, labels, epsilon, options.steps)
cases["BPDA, ε = 25"] = attack(clean, labels, 25, -(-options.steps // 4), defence.purify)

figure = Figure(figsize=(11, 3.8), layout="constrained")
histogram, sheet = figure.subplots(1, 2)
print(
    "| images | AUROC, likelihood | AUROC, with excess | accuracy | purified, ε = 32 | purified, by default |\n"
    + "|---" * 6
    + "|"
)
shown = []
for name, images in cases.items():
    scores, purified = model.score_samples(images), defence.purify(images)
    odd = np.arange(len(test) + len(images)) >= len(test)
    aurocs = [f"{roc_auc_score(odd, -np.r_[p, own.p_values(images)]):.3f}" for own, p in clean_p.items()]
    accuracies = map(accuracy, (images, defence.purify(images, 32), purified))
    print("|", " | ".join([name, *aurocs, *accuracies]), "|", flush=True)
    histogram.hist(-scores / np.log(2) / images[0].size, 30, histtype="step", label=name)
    shown += [images[:8], purified[:8]] if name in ("clean", "PGD, ε = 25") else []
histogram.set(xlabel="bits a pixel", ylabel="images")
figure.legend(loc="outside lower left", ncols=6, frameon=False, fontsize=9)
sheet.imshow(tiled(np.concatenate(shown) / 255, columns=8))
sheet.set_title("clean, purified; PGD, purified")
sheet.set_axis_off()
figure.savefig(options.out, dpi=80)
