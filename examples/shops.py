"""Where should two shops stand on a road with six houses? k-means, a step at a time, from two starts."""

import sys

import numpy as np
from matplotlib.figure import Figure

import fewbits as fb

houses = np.array([[1.0], [2], [3], [10], [11], [20]])
figure = Figure(figsize=(8, 2.6), layout="constrained")
for axes, start in zip(figure.subplots(1, 2), ([2, 3], [1, 20])):
    errors = [step["squared_error"] for step in fb.KMeans(2, init=start).fit(houses).history_]
    later = [fb.KMeans(2, init=start, max_iter=n).fit(houses).components_.ravel() for n in range(1, len(errors))]
    print(f"from {start}: shops {np.round(later, 2).tolist()}, squared errors {np.round(errors, 2).tolist()}")
    axes.vlines(houses, -0.5, len(errors) - 0.5, color="lightgrey")
    axes.plot([start, *later], range(len(errors)), "o-", color="C1")
    axes.set_yticks(range(len(errors)), [f"error {error:.2f}" for error in errors])
    axes.set(title=f"shops start at {start[0]} and {start[1]}", xlabel="houses, km", xticks=[1, 3, 10, 20])
    axes.invert_yaxis()
figure.savefig(sys.argv[1] if sys.argv[1:] else "shops.png", dpi=80)
