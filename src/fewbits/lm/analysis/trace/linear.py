"""The frozen model as explicit matrices, through which many gradients go back at once.

Once frozen, each piece of a block is one matrix, times a number for each position (a norm's scale).
1. The matrices are the pieces' Jacobians on a single token. They are taken once for a model.
2. For a prompt, one gradient of each piece gives its scales, and shows whether it really is that matrix.
Queries, keys and the MLPs' own weights then cost nothing, since no gradient passes through them.
"""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fewbits.lm.analysis.trace.freezing import BlockPass, FrozenPass
from fewbits.lm.models.protocol import LanguageModel
from fewbits.lm.models.sites import Site
from fewbits.runtime.errors import InputError
from fewbits.runtime.memory import require_memory
from fewbits.training.products import linear

JACOBIAN_ROWS = 512  # at a time


class Piece(NamedTuple):
    name: str
    output: Tensor
    input: Tensor

    def gradient(self, seeds: Tensor) -> Tensor | None:
        return torch.autograd.grad(self.output, self.input, seeds, retain_graph=True, allow_unused=True)[0]


class ScaledMap(NamedTuple):
    """Takes a gradient at position p back to scales[p] · gradient @ matrix."""

    matrix: Tensor  # (outputs, inputs)
    scales: Tensor  # (positions,)

    def back(self, gradients: Tensor, positions: Tensor) -> Tensor:
        return linear(gradients, self.matrix.T) * self.scales[positions, None]


class Weights(NamedTuple):
    jacobians: list[Tensor]
    mean_unembedding: Tensor


_weights: WeakKeyDictionary[LanguageModel, Weights] = WeakKeyDictionary()


def _not_linear(model: LanguageModel, cause: str) -> InputError:
    return InputError(
        f"{model.name or 'this model'} cannot be traced: with attention patterns and norms' scales frozen, {cause}. "
        "fewbits explain measures the effects of features in any model."
    )


def _pieces(model: LanguageModel, frozen: FrozenPass) -> list[Piece]:
    """Three for each block (its values, its attention's output and its MLP's input), then the last norm."""
    pieces = []
    for layer, block in enumerate(frozen.blocks):
        bypass = Piece("", block.attention, block.stream).gradient(torch.ones_like(block.attention))
        if len(block.mixings) != 1 or bypass is not None:
            raise _not_linear(model, f"the attention of block {layer} is not one weighted sum of values")
        pieces.append(Piece(f"the values of block {layer} are", block.mixings[0].values, block.stream))
        pieces.append(Piece(f"the attention output of block {layer} is", block.attention, block.mixings[0].mixed))
        pieces.append(Piece(f"the MLP input of block {layer} is", block.mlp_in, block.stream))
    return [*pieces, Piece("its last norm is", frozen.final, frozen.last)]


def _jacobian(model: LanguageModel, piece: Piece) -> Tensor:
    seeds = torch.eye(piece.output.shape[1]).to(piece.output)[:, None]
    if piece.gradient(seeds[0]) is None:
        raise _not_linear(model, f"{piece.name} not a function of the stream")
    rows = torch.vmap(piece.gradient, chunk_size=JACOBIAN_ROWS)(seeds)
    assert rows is not None
    return rows[:, 0].float()


def _weights_of(model: LanguageModel) -> Weights:
    if model not in _weights:
        # A model checks a site by running when the site is first used, and that must not happen while it is frozen.
        widths = [model.width(Site(layer, "mlp_out")) for layer in range(model.n_layers)]
        require_memory(sum(16 * width**2 for width in widths), "the frozen model's matrices")
        pieces = _pieces(model, FrozenPass(model, torch.tensor([model.start_token])))
        mean = model.unembedding.mean(0, dtype=torch.float32)
        _weights[model] = Weights([_jacobian(model, piece) for piece in pieces], mean)
    return _weights[model]


def _scaled(model: LanguageModel, piece: Piece, matrix: Tensor) -> ScaledMap:
    seeds = torch.randn(piece.output.shape, generator=torch.Generator().manual_seed(0)).to(piece.output)
    gradient = piece.gradient(seeds)
    assert gradient is not None
    actual, expected = gradient.float(), linear(seeds.float(), matrix.T)
    scales = (actual * expected).sum(1) / expected.square().sum(1).clamp(min=1e-30)
    tolerance = max(1e-4, 4 * torch.finfo(model.dtype).eps)
    if not ((actual - scales[:, None] * expected).norm(dim=1) <= tolerance * actual.norm(dim=1)).all():
        raise _not_linear(model, f"{piece.name} still not linear")
    return ScaledMap(matrix, scales)


@dataclass
class LinearBlock:
    """A block whose MLP passes only its transcoder's skip. Gradients are (positions, targets, width)."""

    pattern: Tensor  # (heads, queries, keys), with the scales of the norms on both sides
    values: Tensor  # (heads × head width, width)
    output: Tensor  # (width, heads × head width)
    mlp_in: ScaledMap
    skip: Tensor | None  # from the stream, through the norm
    sequential: bool  # whether the MLP sees this block's attention

    def back(self, gradients: Tensor) -> Tensor:
        """From the stream after the block to the stream before it."""
        length, n_targets, _ = gradients.shape
        middle = gradients
        if self.skip is not None:
            middle = torch.addcmul(gradients, linear(gradients, self.skip.T), self.mlp_in.scales[:length, None, None])
        heads = linear(middle if self.sequential else gradients, self.output.T)
        heads = heads.view(length, n_targets, len(self.pattern), -1).permute(2, 0, 1, 3).flatten(2)
        heads = self.pattern[:, :length, :length].mT @ heads
        heads = heads.view(len(self.pattern), length, n_targets, -1).permute(1, 2, 0, 3).flatten(2)
        return linear(heads, self.values.T).add_(middle)

    def back_from(self, local: Tensor, positions: Tensor, length: int, through_mlp: bool = True) -> Tensor:
        """`back` for gradients (targets, width) that each lie at one position: one row to multiply, not `length`."""
        middle = local
        if through_mlp and self.skip is not None:
            middle = local + ScaledMap(self.skip, self.mlp_in.scales).back(local, positions)
        n_heads, width = len(self.pattern), local.shape[1]
        heads = linear(middle if self.sequential else local, self.output.T).view(len(local), n_heads, -1)
        by_head = heads.transpose(0, 1) @ self.values.view(n_heads, -1, width)  # (heads, targets, width)
        spread = self.pattern[:, positions, :length].permute(1, 2, 0) @ by_head.transpose(0, 1)
        gradients = spread.transpose(0, 1).contiguous()
        gradients[positions, torch.arange(len(local))] += middle
        return gradients

    def forward_each(self, stream: Tensor) -> Tensor:
        """What each row of the stream alone becomes after the block: (positions, rows, width)."""
        n_heads, n = len(self.pattern), len(stream)
        values = linear(stream, self.values).view(n, n_heads, -1).transpose(0, 1)
        by_head = values @ self.output.T.unflatten(0, (n_heads, -1))  # (heads, rows, width)
        attended = torch.einsum("hpr,hrd->prd", self.pattern, by_head)
        result = attended.clone()
        result.diagonal().add_(stream.T)
        if self.skip is not None:
            seen = result if self.sequential else result - attended
            result = result + linear(seen, self.skip) * self.mlp_in.scales[:, None, None]
        return result


def _is_sequential(block: BlockPass) -> bool:
    return Piece("", block.mlp_in, block.attention_leaf).gradient(torch.ones_like(block.mlp_in)) is not None


class LinearModel:
    """A model frozen on one prompt. `skips` are the transcoders', (outputs, inputs), in order of layer."""

    def __init__(self, model: LanguageModel, ids: Tensor, skips: list[Tensor | None]) -> None:
        jacobians, self.mean_unembedding = _weights_of(model)
        frozen = FrozenPass(model, ids)
        *maps, self.last_norm = (_scaled(model, *pair) for pair in zip(_pieces(model, frozen), jacobians))
        self.blocks = []
        for layer, (block, skip) in enumerate(zip(frozen.blocks, skips)):
            values, output, mlp_in = maps[3 * layer : 3 * layer + 3]
            pattern = block.mixings[0].pattern * output.scales[:, None] * values.scales
            skip = None if skip is None else linear(skip, mlp_in.matrix.T)
            self.blocks.append(LinearBlock(pattern, values.matrix, output.matrix, mlp_in, skip, _is_sequential(block)))
        self.streams = [block.stream.detach() for block in frozen.blocks]  # before each block
        self.mlp_inputs = [block.mlp_in.detach() for block in frozen.blocks]
        self.mlp_outputs = [block.mlp_out for block in frozen.blocks]
        self.final = frozen.final.detach()
