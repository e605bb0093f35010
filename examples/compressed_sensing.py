"""A signal of 512 samples, made of six cosines, comes back from 64 noisy random measurements."""

import sys

import numpy as np
from matplotlib.figure import Figure

import fewbits as fb

rng, noise = np.random.default_rng(0), 0.01
cosines = fb.dct_dictionary(512, 512)
signal = rng.uniform(1, 3, 6) @ cosines[rng.choice(80, 6, replace=False)]
sensor = rng.standard_normal((512, 64)) / 8
measured = signal @ sensor + rng.normal(0, noise, 64)

code = fb.sparse_code(measured, cosines @ sensor, "basis_pursuit", max_error=64 * noise**2)
estimates = {"least squares": np.linalg.lstsq(sensor.T, measured)[0], "basis pursuit": (code @ cosines)[0]}

figure = Figure(figsize=(8, 3.6), layout="constrained")
for axes, (name, estimate) in zip(figure.subplots(2, sharex=True), estimates.items()):
    title = f"{name}: relative error {np.linalg.norm(estimate - signal) / np.linalg.norm(signal):.3f}"
    print(title)
    axes.plot(signal, color="lightgrey", linewidth=4)
    axes.plot(estimate, color="C1", linewidth=1)
    axes.set_title(title)
figure.savefig(sys.argv[1] if sys.argv[1:] else "compressed_sensing.png", dpi=80)
