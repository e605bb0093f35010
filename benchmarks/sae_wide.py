"""Wide TopK dictionaries: step time and peak memory beside the size of the weights and Adam's state, and sparsify.

k = 32 and a batch has 1,024 Gaussian rows. With --device cuda, sparsify uses its Triton kernels and bfloat16.
"""

import argparse
import os
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np
from harness import alone, best_seconds, header, peak_gib, ratio, row, timed
from sae_peers import BATCH, sparsify_step

K = 32


def step_seconds(step, rows, device):
    batches = cycle(np.split(rows, len(rows) // BATCH))
    if device == "cpu":
        return best_seconds(lambda: step(next(batches)))
    import torch

    def several():
        for _ in range(20):
            step(next(batches))
        torch.accelerator.synchronize()

    return best_seconds(several) / 20


def ours(rows, n_features, device):
    import fewbits as fb

    sae = fb.SparseAutoencoder(n_features, K, device=device, random_state=0).partial_fit(rows[:BATCH])
    return step_seconds(lambda batch: sae._trainer.step((batch, None)), rows, device), peak_gib()


def theirs(rows, n_features, device):
    os.environ["SPARSIFY_DISABLE_TRITON"] = str(int(device == "cpu"))
    return step_seconds(sparsify_step(rows[:BATCH], n_features, K, 1e-3, device=device)[0], rows, device), peak_gib()


def whole_life(dim, n_features, device):
    """Fit with checkpoints, measure, save, load and encode."""
    import fewbits as fb

    rows = np.random.default_rng(0).standard_normal((16 * BATCH, dim), np.float32)
    sae = fb.SparseAutoencoder(n_features, K, max_epochs=1, batch_size=BATCH, device=device, random_state=0)
    with tempfile.TemporaryDirectory() as folder:
        fit = timed(lambda: sae.fit(rows, checkpoint=Path(folder, "checkpoint")))[0]
        sae.metrics(rows[:BATCH])
        codes, save = sae.transform(rows[:BATCH]), timed(lambda: sae.save(Path(folder, "model")))[0]
        load, loaded = timed(lambda: fb.load(Path(folder, "model")))
        encode, again = timed(lambda: loaded.transform(rows[:BATCH]))
    assert abs(again - codes).sum() < 0.01 * codes.sum()
    return *(f"{seconds:.1f}" for seconds in (fit, save, load, encode)), f"{peak_gib():.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    rows = np.random.default_rng(0).standard_normal((4 * BATCH, 512), np.float32)
    header("shape", "state, GiB", "step, s", "peak, GiB", "sparsify: step, s", "peak, GiB", "ratio")
    for n_features in 8192, 32_768, 131_072:
        mine, peer = (alone(side, rows, n_features, device) for side in (ours, theirs))
        cells = (f"{value:.3g}" for value in (24 * 512 * n_features / 2**30, *mine, *peer))
        row(f"512 → {n_features:,}", *cells, ratio("A step with up to 131,072 features", "sparsify", peer[0] / mine[0]))
    print()
    header("shape", "fit of 16 steps, s", "save", "load", "encode 1,024 rows", "peak, GiB")
    for dim, n_features in (512, 2**17), (256, 2**20):
        row(f"{dim} → {n_features:,}", *alone(whole_life, dim, n_features, device))
