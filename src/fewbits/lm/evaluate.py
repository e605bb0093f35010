"""How well a dictionary stands in for the activations, on held-out text, beside two baselines."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fewbits.data.rows import block_rows, sample_rows
from fewbits.dictionary.metrics import measure, pca_coder
from fewbits.lm.harvest import Activations
from fewbits.progress import progress
from fewbits.sae.estimator import SparseAutoencoder
from fewbits.threads import blocks, serial_blas

SPLICED_TOKENS = 12_000  # each is run through the whole model five times
SPLICED_BATCH = 512  # logits are large
BASELINE_VALUES = 2**24
Replace = Callable[[np.ndarray], np.ndarray]


def cross_entropies(
    activations: Activations, replacements: dict[str, Replace], update: Callable[[float], None]
) -> tuple[dict[str, float], int]:
    """Mean next-token loss in nats with each replacement spliced in, and the number of predictions."""
    model, corpus = activations.model, activations.corpus
    windows = np.flatnonzero(corpus.starts[:-1] >= corpus.n_train)
    wanted = -(-len(windows) * SPLICED_TOKENS // len(activations.held_out))
    windows = np.random.default_rng(0).permutation(windows)[:wanted]
    total = int(np.sum(np.diff(corpus.starts)[windows] - 1))
    sums, count = dict.fromkeys(replacements, 0.0), 0
    for ids, rows in corpus.batches(windows, SPLICED_BATCH, model.start_token):
        real, inputs = torch.from_numpy(rows >= 0), torch.from_numpy(ids)
        scored = real & real.roll(-1, 1)  # position 0 is never real, so the last one predicts nothing
        targets = inputs.roll(-1, 1).masked_fill(~scored, -100).flatten()
        for name, replace in replacements.items():
            rebuilt = torch.from_numpy(np.asarray(replace(activations[rows[rows >= 0]]), np.float32))

            def splice(
                values: torch.Tensor, rebuilt: torch.Tensor = rebuilt, real: torch.Tensor = real
            ) -> torch.Tensor:
                return values.index_put((real.to(values.device),), rebuilt.to(values.device))

            logits = model.logits(inputs, activations.site, splice).flatten(0, 1)
            for part in blocks(len(logits), 32):  # a block's softmax stays in cache
                losses = torch.nn.functional.cross_entropy(
                    logits[part], targets[part].to(logits.device), reduction="sum"
                )
                sums[name] += float(losses)
        count += int(scored.sum())
        update(count / max(total, 1))
    return {name: value / max(count, 1) for name, value in sums.items()}, count


def evaluate(dictionary: SparseAutoencoder, activations: Activations, verbose: bool) -> dict[str, Any]:
    train, held_out = activations.train, activations.held_out
    with progress("Evaluating", verbose) as update:
        sample = sample_rows(train, max(BASELINE_VALUES // train.shape[1], 8192), np.random.default_rng(0))
        mean = sum(train[part].sum(axis=0, dtype=np.float64) for part in blocks(len(train), block_rows(train))) / len(
            train
        )
        coders = {
            "dictionary": dictionary.reconstruct,
            "pca": pca_coder(sample, dictionary.k)[0],
            "random": dictionary.untrained(sample).reconstruct,
        }
        del sample
        figures: dict[str, Any] = {name: measure(coder, held_out) for name, coder in coders.items()}
        replacements: dict[str, Any] = {name: lambda x, coder=coder: coder(x)[1] for name, coder in coders.items()}
        replacements |= {"clean": lambda x: x, "mean": lambda x: np.tile(mean, (len(x), 1))}
        with serial_blas():
            losses, count = cross_entropies(activations, replacements, update)
    at_stake = losses["mean"] - losses["clean"]
    for name in coders:
        figures[name]["delta_cross_entropy"] = rise = losses[name] - losses["clean"]
        figures[name]["loss_recovered"] = 1 - rise / at_stake if at_stake > 0 else None
    return figures.pop("dictionary") | {
        "cross_entropy": losses["clean"],
        "cross_entropy_mean_ablated": losses["mean"],
        "held_out_tokens": len(held_out),
        "spliced_tokens": count,
        "baselines": figures,
    }
