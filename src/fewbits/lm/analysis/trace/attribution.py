"""The direct effects among a prompt's tokens, active features, errors and likely logits.

1. Each layer's MLP output is split into its transcoder's features, its skip and bias, and an error.
2. A target's direction (its encoder row, or its unembedding less the mean one) goes back through the frozen model.
3. An edge is the source's vector, dotted with that gradient where the source is written.

Nodes are in this order: features by layer, position and number; errors by layer and position; tokens; logits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fewbits.lm.analysis.trace.influence import shares
from fewbits.lm.analysis.trace.linear import LinearModel
from fewbits.lm.models.protocol import LanguageModel
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks
from fewbits.sae.transcoder import Transcoder

MOST_LOGITS, LOGIT_MASS = 10, 0.95
TARGETS = 64  # in one backward pass. It covers the positions up to its last target, so few targets waste little.
FORWARD_TOKENS = 128  # up to this length, taking the tokens forward through block 0 beats taking targets back


@dataclass
class Sources:
    """What one layer's MLP writes: its active features, in order of position and number, and the rest as errors."""

    positions: np.ndarray
    features: np.ndarray
    activations: np.ndarray
    written: Tensor  # (features, width)
    errors: Tensor  # (positions, width)

    @classmethod
    def of(cls, transcoder: Transcoder, inputs: Tensor, outputs: Tensor) -> Self:
        """The start token is an attention sink that no transcoder is trained on, so it has no features and no error."""
        rows = inputs[1:].cpu().numpy()
        codes, predicted = transcoder.reconstruct(rows)
        active = codes.tocoo()
        written = torch.tensor(transcoder.scaled_atoms(active.col) * active.data[:, None]).to(inputs)
        errors = torch.zeros_like(outputs)
        errors[1:] = outputs[1:] - torch.tensor(predicted).to(outputs)
        return cls(active.row.astype(np.int64) + 1, active.col.astype(np.int64), active.data, written, errors)

    def __len__(self) -> int:
        return len(self.features)

    def keeping(self, kept: np.ndarray) -> Self:
        """The features that are left out become part of the errors, so that edges still add up."""
        positions = torch.tensor(self.positions[~kept], device=self.errors.device)
        errors = self.errors.index_add(0, positions, self.written[~kept])
        return type(self)(self.positions[kept], self.features[kept], self.activations[kept], self.written[kept], errors)


class Attribution:
    """One prompt's nodes, and the edges into any of them."""

    def __init__(self, model: LanguageModel, transcoders: Sequence[Transcoder], ids: Tensor) -> None:
        self.transcoders, self.n_tokens, self.n_layers = transcoders, len(ids), model.n_layers
        skips = [None if t.skip_ is None else torch.tensor(t.skip_, device=model.device).float() for t in transcoders]
        self.frozen = frozen = LinearModel(model, ids, skips)
        self.layers = list(map(Sources.of, transcoders, frozen.mlp_inputs, frozen.mlp_outputs))
        self.n_active = self.n_features

        self.log_probabilities = model.head(frozen.final[-1:])[0].log_softmax(0)
        probabilities, tokens = self.log_probabilities.exp().topk(min(MOST_LOGITS, len(self.log_probabilities)))
        n_logits = int((probabilities.cumsum(0) < LOGIT_MASS).sum()) + 1
        self.probabilities, self.logit_tokens = probabilities[:n_logits].cpu().numpy(), tokens[:n_logits].tolist()
        self._logit_directions = model.unembedding[self.logit_tokens].float() - frozen.mean_unembedding
        is_short = len(ids) <= FORWARD_TOKENS
        self._tokens_after_first = frozen.blocks[0].forward_each(frozen.streams[0]) if is_short else None

    @property
    def n_features(self) -> int:
        return sum(map(len, self.layers))

    @property
    def n_nodes(self) -> int:
        return self.n_features + (self.n_layers + 1) * self.n_tokens + len(self.logit_tokens)

    def first_node(self, layer: int) -> int:
        return sum(map(len, self.layers[:layer]))

    def _fill_layer(self, edges: Tensor, layer: int, gradients: Tensor) -> None:
        sources, length = self.layers[layer], len(gradients)
        bounds = sources.positions.searchsorted(np.arange(length + 1)).tolist()
        of_features = edges[self.first_node(layer) :]
        for gradient, start, stop in zip(gradients.mT, bounds, bounds[1:]):
            torch.mm(sources.written[start:stop], gradient, out=of_features[start:stop])
        first_error = self.n_features + layer * self.n_tokens
        edges[first_error : first_error + length] = (gradients @ sources.errors[:length, :, None])[..., 0]

    def _incoming(self, layer: int, directions: Tensor, positions: Tensor) -> np.ndarray:
        """Edges (targets, nodes) into targets that read the input of a layer's MLP, or after the last, the head's."""
        linear_blocks, length = self.frozen.blocks, int(positions.max()) + 1
        edges = directions.new_zeros(self.n_nodes, len(directions))
        first_token = self.n_features + self.n_layers * self.n_tokens
        of_tokens = edges[first_token : first_token + length]

        reader = self.frozen.last_norm if layer == self.n_layers else linear_blocks[layer].mlp_in
        local = reader.back(directions, positions)
        is_local = layer == self.n_layers or not linear_blocks[layer].sequential
        if is_local:
            gradients = local.new_zeros(length, *local.shape)
            gradients[positions, torch.arange(len(local))] = local
        else:
            gradients = linear_blocks[layer].back_from(local, positions, length, through_mlp=False)
        for below in reversed(range(layer)):
            self._fill_layer(edges, below, gradients)
            if below == 0 and self._tokens_after_first is not None:
                of_tokens[:] = (self._tokens_after_first[:length, :length] @ gradients.mT).sum(0)
                break
            block = linear_blocks[below]
            gradients = block.back_from(local, positions, length) if is_local else block.back(gradients)
            is_local = False
        else:
            of_tokens[:] = (gradients @ self.frozen.streams[0][:length, :, None])[..., 0]
        return edges.T.cpu().numpy()

    def _into_logits(self) -> np.ndarray:
        positions = torch.full((len(self.logit_tokens),), self.n_tokens - 1, device=self._logit_directions.device)
        return self._incoming(self.n_layers, self._logit_directions, positions)

    def _into_features(self, layer: int, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Node numbers and their incoming edges, a few at a time. `chosen` counts within the layer, and rises."""
        sources, device = self.layers[layer], self._logit_directions.device
        for part in blocks(len(chosen), TARGETS):
            targets = chosen[part]
            directions = torch.tensor(self.transcoders[layer].encoder_[sources.features[targets]], device=device)
            positions = torch.tensor(sources.positions[targets], device=device)
            yield self.first_node(layer) + targets, self._incoming(layer, directions, positions)

    def keep_most_influential(self, count: int) -> None:
        """Leave `count` features. Influence is estimated from the top down, through each layer's leading features."""
        influence = self.probabilities @ shares(self._into_logits())
        for layer in reversed(range(self.n_layers)):
            of_layer = influence[self.first_node(layer) : self.first_node(layer + 1)]
            leading = np.sort(np.argsort(-of_layer)[: max(TARGETS, count // self.n_layers)])
            for nodes, rows in self._into_features(layer, leading):
                influence += influence[nodes] @ shares(rows)
        kept = np.zeros(self.n_features, bool)
        kept[np.argsort(-influence[: self.n_features], kind="stable")[:count]] = True
        by_layer = np.split(kept, np.cumsum([len(sources) for sources in self.layers])[:-1])
        self.layers = [sources.keeping(mask) for sources, mask in zip(self.layers, by_layer)]

    def edges(self) -> np.ndarray:
        """[target, source]."""
        # The rows of tokens and errors are never written, and so take no memory.
        require_memory(4 * self.n_features * self.n_nodes, "the graph's edges (lower max_features)")
        edges = np.zeros((self.n_nodes, self.n_nodes), np.float32)
        edges[-len(self.logit_tokens) :] = self._into_logits()
        for layer, sources in enumerate(self.layers):
            for nodes, rows in self._into_features(layer, np.arange(len(sources))):
                edges[nodes] = rows
        return edges
