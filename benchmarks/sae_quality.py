"""Time to sparsify's held-out FVU, on real activations: eight features for each dimension, k = 32.

sparsify makes one pass over centred and scaled rows, in batches of 1,024, with warm-up and decay, at three rates.
A default fewbits fit is measured every few steps, with the clock stopped, for when it first does as well as the best.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
from harness import AVX2, alone, header, ratio, row, timed
from sae_peers import sparsify_step, warm_up_and_decay

K, BATCH, RATES = 32, 1024, (3e-4, 1e-3, 3e-3)
CASES = {"EleutherAI/pythia-70m": "books", "distilbert/distilgpt2": "wikitext2_valid.txt"}


def harvest(model, text):
    import fewbits as fb

    activations = fb.harvest(model, text, tokens=275_000, verbose=False)
    return activations.train, activations.held_out


def quality(held_out, rebuilt, n_used, n_features):
    fvu = np.sum((held_out - rebuilt) ** 2, dtype=float) / np.sum((held_out - held_out.mean(0)) ** 2, dtype=float)
    return fvu, 1 - n_used / n_features


def race(model, data, inputs, targets, wanted):
    """Seconds, FVU and silent share: when a fit first has the `wanted` two on these rows, and at its end."""
    from sklearn.base import clone

    from fewbits.sae.step import Trainer

    clone(model).set_params(n_components=1024, max_epochs=1).fit(*(rows[:2048] for rows in data))  # loads the kernels
    step, paused, reached, interval = Trainer.step, 0, None, 20

    def measure():
        codes, predicted = model.reconstruct(inputs)
        return quality(targets, predicted, len(np.unique(codes.indices)), model.n_components)

    def watched(trainer, *arguments):
        nonlocal paused, reached, interval
        figures, now = step(trainer, *arguments), time.perf_counter()
        if not reached and trainer.n_steps % interval == 0:
            model._publish(trainer.weights(), trainer.scaling, 1)
            if all(np.less_equal(result := measure(), wanted)):
                reached = now - began - paused, *result
            interval = 5 if result[0] < 1.04 * wanted[0] else 20
            paused += time.perf_counter() - now
        return figures

    Trainer.step, began = watched, time.perf_counter()
    model.fit(*data)
    whole = time.perf_counter() - began - paused, *measure()
    return {"fewbits, on reaching the best": reached or (np.nan,) * 3, "fewbits, whole fit": whole}


def ours(train, held_out, wanted):
    import fewbits as fb

    held_out = held_out[:]
    return race(fb.SparseAutoencoder(8 * train.shape[1], K, random_state=0), [train[:]], held_out, held_out, wanted)


def theirs(train, held_out, rate):
    import torch

    train, held_out = train[:], held_out[:]
    centre, n_features = train.mean(0), 8 * train.shape[1]
    scale = (train - centre).std()
    train, held_out = np.random.default_rng(0).permutation((train - centre) / scale), (held_out - centre) / scale
    step, sae, optimiser = sparsify_step(train[:BATCH], n_features, K, rate)
    n_steps = len(train) // BATCH

    def fit():
        for i in range(n_steps):
            optimiser.param_groups[0]["lr"] = rate * warm_up_and_decay(i, n_steps)
            step(train[i * BATCH : (i + 1) * BATCH])

    seconds, _ = timed(fit)
    with torch.no_grad():
        outs = [sae(block) for block in torch.from_numpy(held_out).split(BATCH)]
    used = torch.cat([out.latent_indices[out.latent_acts > 0] for out in outs]).unique()
    return seconds, *quality(held_out, torch.cat([out.sae_out for out in outs]).numpy(), len(used), n_features)


def beside_sparsify(name, rows):
    results = {f"sparsify, {rate:g}": alone(theirs, *rows, rate) for rate in RATES}
    peer_seconds, *best = min(results.values(), key=lambda result: result[1])
    results |= alone(ours, *rows, best)
    for trainer, (seconds, fvu, silent) in results.items():
        times = ratio("An autoencoder of equal FVU", "sparsify", peer_seconds / seconds) if "best" in trainer else ""
        row(name, trainer, f"{seconds:.1f}", f"{fvu:.4f}", f"{silent:.2%}", times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds text/books and text/wikitext2_valid.txt")
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    parser.add_argument("--text", type=Path, help="for both models, in place of those two")
    options = parser.parse_args()
    if options.avx2:
        os.environ.update(AVX2)
    header("model", "trainer", "seconds", "held-out FVU", "silent", "ratio")
    for model, text in CASES.items():
        beside_sparsify(model.split("/")[1], alone(harvest, model, options.text or options.data / "text" / text))
