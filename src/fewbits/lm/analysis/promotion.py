"""What each feature does to the next token, through the whole model.

A feature is taken away from the stored activations of a few of its examples, and the rest of the model is run with and
without it. An example is one token after the start token, with no context. That keeps most of the effect in context,
at a small part of the cost. Unrelated examples in one row would be cheaper still, but disturb one another.
"""

import numpy as np
import torch
from torch import Tensor

from fewbits.lm.activations.store import Activations
from fewbits.lm.analysis.firings import Firings
from fewbits.lm.analysis.interventions import PlacedDictionary
from fewbits.runtime.threads import blocks

EXAMPLE_RANKS = [0, 3, 8]  # among a feature's strongest
CPU_BATCH, DEVICE_BATCH = 256, 4096  # examples


def _differences(placed: PlacedDictionary, ids: Tensor, stored: Tensor, removed: Tensor) -> Tensor:
    """The final site with `stored` written after each row's start token, less that with stored − removed."""
    model, values = placed.model, torch.cat([stored, stored - removed])
    if placed.entry == placed.writes:  # only the start token's stream is still needed
        stream = model.run(ids[:1], [placed.entry]).activations[placed.entry].expand(len(ids), -1, -1)
    else:
        stream = model.run(ids, [placed.entry]).activations[placed.entry]
    edits = {placed.writes: lambda written: torch.stack([written[:, 0], values], 1)}
    with_feature, without = placed.rerun(ids.repeat(2, 1), stream.repeat(2, 1, 1), edits)[:, 1].chunk(2)
    return with_feature - without


def final_effects(
    placed: PlacedDictionary, activations: Activations, firings: Firings, part: slice, features: np.ndarray
) -> Tensor:
    """(features, width): what each adds to the final site at its largest activation. `part` is their place."""
    model, strongest = placed.model, firings.strongest[part]
    ranks = np.minimum(EXAMPLE_RANKS, (strongest >= 0).sum(1, keepdims=True) - 1)
    tokens = np.take_along_axis(strongest, ranks, 1).T.flatten()
    owners = np.tile(np.arange(len(features)), len(EXAMPLE_RANKS))[tokens >= 0]
    tokens = tokens[tokens >= 0]
    strengths = firings.activations(owners + part.start, np.c_[tokens, tokens + 1])[:, 0]
    written = activations if activations.targets is None else activations.targets
    sums = torch.zeros(len(features), model.unembedding.shape[1], device=model.device)
    for batch in blocks(len(tokens), CPU_BATCH if model.device.type == "cpu" else DEVICE_BATCH):
        ids = torch.tensor([[model.start_token, token] for token in firings.corpus.ids[tokens[batch]].tolist()])
        removed = sums.new_tensor(strengths[batch])[:, None] * placed.atoms(features[owners[batch]])
        differences = _differences(placed, ids, sums.new_tensor(written[tokens[batch]]), removed)
        sums.index_put_((torch.from_numpy(owners[batch]).to(model.device),), differences, accumulate=True)
    totals = np.bincount(owners, strengths, len(features)).clip(min=1e-30)
    return sums * sums.new_tensor(firings.peaks[part] / totals)[:, None]
