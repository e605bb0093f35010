"""How well a dictionary stands in for the activations, on held-out text, beside two baselines."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import torch

from fewbits.dictionary.metrics import Reconstruct, measure, pca_coder
from fewbits.io.rows import block_rows, sample_rows
from fewbits.lm.activations.store import Activations
from fewbits.runtime.progress import progress
from fewbits.runtime.threads import blocks, serial_blas
from fewbits.sae.autoencoder import SparseAutoencoder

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
    for ids, rows in corpus.batches(windows, SPLICED_BATCH):
        real, inputs = torch.from_numpy(rows >= 0), torch.from_numpy(ids)
        scored = real & real.roll(-1, 1)  # position 0 is never real, so the last one predicts nothing
        targets = inputs.roll(-1, 1).masked_fill(~scored, -100).flatten()
        for name, replace in replacements.items():
            rebuilt = torch.from_numpy(np.asarray(replace(activations[rows[rows >= 0]]), np.float32))

            def splice(
                values: torch.Tensor, rebuilt: torch.Tensor = rebuilt, real: torch.Tensor = real
            ) -> torch.Tensor:
                return values.index_put((real.to(values.device),), rebuilt.to(values.device))

            logits = model.run(inputs, edits={activations.site: splice}).logits.flatten(0, 1)
            for part in blocks(len(logits), 32):  # a block's softmax stays in cache
                losses = torch.nn.functional.cross_entropy(
                    logits[part], targets[part].to(logits.device), reduction="sum"
                )
                sums[name] += float(losses)
        count += int(scored.sum())
        update(count / max(total, 1))
    return {name: value / max(count, 1) for name, value in sums.items()}, count


class Evaluation:
    """Measures dictionaries on one harvest. What does not depend on the dictionary is computed once."""

    def __init__(self, activations: Activations) -> None:
        self.activations = activations
        self._losses: dict[str, float] = {}

    def _mean(self) -> np.ndarray:
        train = self.activations.train
        return sum(train[p].sum(axis=0, dtype=np.float64) for p in blocks(len(train), block_rows(train))) / len(train)  # type: ignore[return-value]

    def _coders(self, dictionary: Any, k: int) -> dict[str, Reconstruct]:
        train, coders = self.activations.train, {"dictionary": dictionary.reconstruct}
        sample = sample_rows(train, max(BASELINE_VALUES // train.shape[1], 8192), np.random.default_rng(0))
        if not isinstance(like := dictionary, SparseAutoencoder):
            like = SparseAutoencoder(dictionary.n_components, min(k, dictionary.n_components))
        elif dictionary.coder != "encoder":
            coders["encoder"] = copy(dictionary).set_params(coder="encoder").reconstruct
        like = copy(like).set_params(random_state=like.random_state or 0)
        return coders | {"pca": pca_coder(sample, k)[0], "random": like.untrained(sample).reconstruct}

    def of(self, dictionary: Any, verbose: bool) -> dict[str, Any]:
        held_out, losses = self.activations.held_out, self._losses
        with progress("Evaluating", verbose) as update:
            figures: dict[str, Any] = {"dictionary": measure(dictionary.reconstruct, held_out)}
            k = getattr(dictionary, "k", None) or max(1, round(figures["dictionary"]["l0"]))
            coders = self._coders(dictionary, k)
            figures |= {name: measure(coder, held_out) for name, coder in coders.items() if name not in figures}
            replacements: dict[str, Any] = {name: lambda x, coder=coder: coder(x)[1] for name, coder in coders.items()}
            if not losses:
                mean = self._mean()
                replacements |= {"clean": lambda x: x, "mean": lambda x: np.tile(mean, (len(x), 1))}
            with serial_blas():
                found, count = cross_entropies(self.activations, replacements, update)
        losses |= found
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
