"""Three lines through the origin: sparse atoms find them, PCA cannot, and a bad start needs the escape moves."""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.decomposition import PCA

import fewbits as fb


def directions(*degrees):
    return np.c_[np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]


rng = np.random.default_rng(4)
X = directions(0, 60, 120).repeat(100, 0) * rng.uniform(-1, 1, (300, 1)) + rng.normal(0, 0.03, (300, 2))
bad_start = directions(27, 117, 121.7)
models = {
    "PCA, one component": PCA(1),
    "two atoms": fb.KSVD(2, k=1),
    "three atoms": fb.KSVD(3, k=1),
    "four atoms": fb.KSVD(4, k=1),
    "bad start, escape=False": fb.KSVD(3, k=1, init=bad_start, escape=False),
    "bad start, default": fb.KSVD(3, k=1, init=bad_start),
}
figure = Figure(figsize=(8, 5.6), layout="constrained")
for axes, (name, model) in zip(figure.subplots(2, 3).flat, models.items()):
    codes = model.set_params(random_state=0).fit_transform(X)
    error = np.sum((X - model.inverse_transform(codes)) ** 2) / np.sum(X**2)
    print(f"{name}: relative squared error {error:.4f}")
    axes.scatter(*X.T, s=5, color="grey")
    for atom in model.components_:
        axes.plot(*np.outer(atom, [-1.1, 1.1]), color="C1")
    axes.set(
        title=f"{name}\nerror {error:.4f}", aspect="equal", xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), xticks=[], yticks=[]
    )
figure.savefig(sys.argv[1] if sys.argv[1:] else "star.png", dpi=80)
