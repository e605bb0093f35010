"""The model's next-token loss on held-out text, with stand-ins spliced in for its activations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor

from fewbits.io.outputs import Json
from fewbits.lm.activations.corpus import Corpus
from fewbits.lm.analysis.interventions import PlacedDictionary
from fewbits.lm.analysis.losses import NextTokenLoss
from fewbits.lm.models.protocol import Edit, LanguageModel
from fewbits.lm.models.sites import FINAL, Site
from fewbits.runtime.threads import serial_blas

SPLICED_TOKENS = 12_000
BASELINE_TOKENS = 3000  # a baseline's rise in loss is large, so fewer tokens measure it well enough
CPU_BATCH_TOKENS, DEVICE_BATCH_TOKENS = 1024, 4096
StandIn = Callable[[Tensor], Tensor]  # from rows that a dictionary reads, to rows that it writes
Splice = Sequence[tuple[PlacedDictionary, StandIn]]  # in order of layer


@dataclass
class _Batch:
    ids: Tensor
    real: Tensor  # neither position 0 nor padding
    is_for_baselines: bool
    clean_loss: float | None = None

    def __post_init__(self) -> None:
        self.scored = self.real & self.real.roll(-1, 1)  # position 0 is never real, so the last one predicts nothing
        self.n_scored = int(self.scored.sum())

    def edits(self, splice: Splice) -> dict[Site, Edit]:
        def spliced(stand_in: StandIn) -> Callable[[Tensor, Tensor], Tensor]:
            return lambda inputs, outputs: outputs.index_put((self.real,), stand_in(inputs[self.real]))

        return {site: edit for placed, stand_in in splice for site, edit in placed.edits(spliced(stand_in)).items()}


class SplicedLoss:
    """One sample of held-out windows, and the model's own loss on it, serve every dictionary of a corpus."""

    def __init__(self, model: LanguageModel, corpus: Corpus) -> None:
        self.model, self._next_token_loss = model, NextTokenLoss(model)
        batch_tokens = CPU_BATCH_TOKENS if model.device.type == "cpu" else DEVICE_BATCH_TOKENS
        windows = np.random.default_rng(0).permutation(np.flatnonzero(corpus.starts[:-1] >= corpus.n_train))
        per_token = len(windows) / (len(corpus.ids) - corpus.n_train)
        groups = np.split(windows[: ceil(SPLICED_TOKENS * per_token)], [ceil(BASELINE_TOKENS * per_token)])
        self._batches = [
            _Batch(torch.from_numpy(ids), torch.from_numpy(rows >= 0).to(model.device), is_for_baselines)
            for group, is_for_baselines in zip(groups, (True, False))
            for ids, rows in corpus.batches(group, batch_tokens)
        ]

    def _loss(self, final: Tensor, batch: _Batch) -> float:
        return self._next_token_loss(final[batch.scored], batch.ids.to(final.device).roll(-1, 1)[batch.scored])

    def measure(self, splices: Mapping[str, Splice], update: Callable[[float], None]) -> tuple[Json, dict[str, Json]]:
        """The figures of the splice named dictionary, and those of the other splices, but for the one named mean."""
        rises, counts = dict.fromkeys(splices, 0.0), dict.fromkeys(splices, 0)
        lowest = splices["dictionary"][0][0]
        with serial_blas(), torch.no_grad(), self.model.many_batches():
            for number, batch in enumerate(self._batches):
                read = [lowest.entry] if batch.clean_loss is not None else [lowest.entry, FINAL]
                clean = self.model.run(batch.ids, read).activations
                if batch.clean_loss is None:
                    batch.clean_loss = self._loss(clean[FINAL], batch)
                for name in splices if batch.is_for_baselines else ["dictionary"]:
                    final = lowest.rerun(batch.ids, clean[lowest.entry], batch.edits(splices[name]))
                    rises[name] += self._loss(final, batch) - batch.clean_loss
                    counts[name] += batch.n_scored
                update((number + 1) / len(self._batches))
        rises = {name: total / max(counts[name], 1) for name, total in rises.items()}
        at_stake = rises.pop("mean")
        figures: dict[str, Json] = {
            name: {"delta_cross_entropy": rise, "loss_recovered": 1 - rise / at_stake if at_stake > 0 else None}
            for name, rise in rises.items()
        }
        loss = sum(batch.clean_loss or 0 for batch in self._batches) / max(counts["dictionary"], 1)
        shared = {"cross_entropy": loss, "cross_entropy_mean_ablated": loss + at_stake}
        return figures.pop("dictionary") | shared | {"spliced_tokens": counts["dictionary"]}, figures
