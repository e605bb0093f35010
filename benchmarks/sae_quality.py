"""Time to sparsify's held-out FVU, on real activations: eight features for each dimension, k = 32.

sparsify makes one pass over centred and scaled rows, in batches of 1,024, with warm-up and decay, at three rates.
A default fewbits fit is measured every 100 steps, with the clock stopped, for when it first does as well as the best.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from harness import alone, header, row, timed
from sae_peers import sparsify_step

K, BATCH, RATES = 32, 1024, (3e-4, 1e-3, 3e-3)
CASES = {"EleutherAI/pythia-70m": "books", "distilbert/distilgpt2": "wikitext2_valid.txt"}


def harvest(model, text):
    import fewbits as fb

    activations = fb.harvest(model, text, tokens=275_000, verbose=False)
    return activations.train, activations.held_out


def quality(held_out, rebuilt, n_used, n_features):
    fvu = np.sum((held_out - rebuilt) ** 2, dtype=float) / np.sum((held_out - held_out.mean(0)) ** 2, dtype=float)
    return fvu, 1 - n_used / n_features


def ours(train, held_out, target):
    import fewbits as fb
    from fewbits.sae.step import Trainer

    train, held_out = train[:], held_out[:]
    sae, step = fb.SparseAutoencoder(8 * train.shape[1], K, random_state=0), Trainer.step
    paused, reached = 0, None

    def measure():
        codes = sae.transform(held_out)
        return quality(held_out, sae.inverse_transform(codes), len(np.unique(codes.indices)), sae.n_components)

    def watched(trainer, *arguments):
        nonlocal paused, reached
        figures, now = step(trainer, *arguments), time.perf_counter()
        if not reached and trainer.n_steps % 100 == 0:
            sae._publish(trainer.weights(), trainer.scaling, 1)
            sae.n_features_in_ = train.shape[1]
            if all(np.less_equal(found := measure(), target)):
                reached = now - began - paused, *found
            paused += time.perf_counter() - now
        return figures

    Trainer.step, began = watched, time.perf_counter()
    sae.fit(train)
    whole = time.perf_counter() - began - paused, *measure()
    return {"fewbits, on reaching the best": reached or (np.nan,) * 3, "fewbits, whole fit": whole}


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
            optimiser.param_groups[0]["lr"] = rate * min(1, (i + 1) / (0.05 * n_steps), (n_steps - i) / (0.2 * n_steps))
            step(train[i * BATCH : (i + 1) * BATCH])

    seconds, _ = timed(fit)
    with torch.no_grad():
        outs = [sae(block) for block in torch.from_numpy(held_out).split(BATCH)]
    used = torch.cat([out.latent_indices[out.latent_acts > 0] for out in outs]).unique()
    return seconds, *quality(held_out, torch.cat([out.sae_out for out in outs]).numpy(), len(used), n_features)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds text/books and text/wikitext2_valid.txt")
    data = parser.parse_args().data
    header("model", "trainer", "seconds", "held-out FVU", "silent")
    for model, text in CASES.items():
        rows = alone(harvest, model, data / "text" / text)
        results = {f"sparsify, {rate:g}": alone(theirs, *rows, rate) for rate in RATES}
        results |= alone(ours, *rows, min(result[1:] for result in results.values()))
        for name, (seconds, fvu, dead) in results.items():
            row(model.split("/")[1], name, f"{seconds:.1f}", f"{fvu:.4f}", f"{dead:.2%}")
