"""What taking a node away does in the real model, where attention and the later MLPs respond."""

import numpy as np
import torch
from torch import Tensor

from fewbits.lm.analysis.interventions import PlacedDictionary
from fewbits.lm.analysis.trace.attribution import Attribution
from fewbits.lm.models.protocol import LanguageModel
from fewbits.runtime.threads import blocks

BATCH_TOKENS = 2048


def _without(placed: PlacedDictionary, ids: Tensor, stream: Tensor, positions: Tensor, vectors: Tensor) -> Tensor:
    """The last position's final stream, with each vector in turn taken from the MLP's output at its position."""

    def take_away(outputs: Tensor) -> Tensor:
        return outputs.index_put((torch.arange(len(vectors)), positions), -vectors, accumulate=True)

    copies = len(vectors)
    return placed.rerun(ids.repeat(copies, 1), stream.repeat(copies, 1, 1), {placed.writes: take_away})[:, -1]


def measure(model: LanguageModel, ids: Tensor, attribution: Attribution, nodes: np.ndarray) -> np.ndarray:
    """For each of these features and errors: the fall in log p(the likeliest token), and the KL divergence."""
    effects, clean = np.zeros((len(nodes), 2)), attribution.log_probabilities
    n_tokens, top = len(ids), attribution.logit_tokens[0]
    for layer, sources in enumerate(attribution.layers):
        numbers = np.concatenate(
            [
                attribution.first_node(layer) + np.arange(len(sources)),
                attribution.n_features + layer * n_tokens + np.arange(n_tokens),
            ]
        )
        positions = torch.tensor(np.concatenate([sources.positions, np.arange(n_tokens)]))
        vectors = torch.cat([sources.written, sources.errors])
        _, in_nodes, in_layer = np.intersect1d(nodes, numbers, return_indices=True)
        placed = PlacedDictionary(model, attribution.transcoders[layer], layer, "transcoder")
        for part in blocks(len(in_layer), max(1, BATCH_TOKENS // n_tokens)):
            chosen = in_layer[part]
            final = _without(
                placed, ids, attribution.frozen.streams[placed.first_layer], positions[chosen], vectors[chosen]
            )
            falls = (clean - model.head(final).log_softmax(1)).double()
            divergences = (falls * clean.exp()).nansum(1).clamp(min=0)
            effects[in_nodes[part]] = torch.stack([falls[:, top], divergences], 1).cpu().numpy()
    return effects
