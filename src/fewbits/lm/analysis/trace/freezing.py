"""One pass of a model with its attention patterns and norms' scales frozen, cut into the pieces of each block.

Freezing is done on PyTorch's own functions, so there is no code for any one architecture.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fewbits.lm.models.protocol import Edit, LanguageModel
from fewbits.lm.models.sites import FINAL, Site

SOFTMAXES = F.softmax, torch.softmax, Tensor.softmax
ROOTS = torch.rsqrt, Tensor.rsqrt, torch.sqrt, Tensor.sqrt
POWERS = torch.pow, Tensor.pow, Tensor.__pow__
PRODUCTS = torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm


@dataclass
class Mixing:
    """mixed = pattern @ values, for each head. Heads lie side by side in a row."""

    pattern: Tensor  # (heads, queries, keys)
    values: Tensor
    mixed: Tensor  # a leaf


@dataclass
class BlockPass:
    """A row for each position. A leaf starts a new piece, so that each piece's gradient can be taken alone."""

    stream: Tensor  # a leaf
    mixings: list[Mixing] = field(default_factory=list)
    attention: Tensor = field(init=False)
    attention_leaf: Tensor = field(init=False)
    mlp_in: Tensor = field(init=False)
    mlp_out: Tensor = field(init=False)


def _leaf(rows: Tensor) -> Tensor:
    return rows.detach().requires_grad_()


def _side_by_side(heads: Tensor) -> Tensor:
    return heads.transpose(0, 1).flatten(1)


def _rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    axes = tuple(range(-len(normalized_shape), 0))
    mean_square = input.detach().float().square().mean(axes, keepdim=True)
    normed = (input * (mean_square + (torch.finfo(input.dtype).eps if eps is None else eps)).rsqrt()).to(input.dtype)
    return normed if weight is None else normed * weight


def _layer_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    centred = input - input.mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    normed = _rms_norm(centred, normalized_shape, weight, eps)
    return normed if bias is None else normed + bias


class FrozenPass(TorchFunctionMode):
    """The pieces of `blocks`, then the `last` stream (a leaf) and the `final` one that the head reads."""

    def __init__(self, model: LanguageModel, ids: Tensor) -> None:
        super().__init__()
        self.blocks: list[BlockPass] = []
        self._attending = self._after_softmax = False
        edits: dict[Site, Edit] = {Site(model.n_layers - 1, "residual"): self._end}
        for layer in range(model.n_layers):
            edits[model.stream_before(layer)] = self._begin_block
            edits[Site(layer, "attention")] = self._end_attention
            edits[Site(layer, "mlp_in")] = self._begin_mlp
            edits[Site(layer, "mlp_out")] = self._end_mlp
        with torch.enable_grad():
            with self:
                final = model.run(ids[None], [FINAL], edits, grad=True).activations[FINAL]
            self.final = final[0]

    def _begin_block(self, stream: Tensor) -> Tensor:
        self.blocks.append(BlockPass(_leaf(stream[0])))
        self._attending = True
        return self.blocks[-1].stream[None]

    def _end_attention(self, output: Tensor) -> Tensor:
        block, self._attending = self.blocks[-1], False
        block.attention, block.attention_leaf = output[0], _leaf(output[0])
        return block.attention_leaf[None]

    def _begin_mlp(self, inputs: Tensor) -> Tensor:
        self.blocks[-1].mlp_in = inputs[0]
        return inputs.detach()

    def _end_mlp(self, output: Tensor) -> Tensor:
        self.blocks[-1].mlp_out = output[0].detach()
        return output.detach()

    def _end(self, stream: Tensor) -> Tensor:
        self.last = _leaf(stream[0])
        return self.last[None]

    def _mix(self, pattern: Tensor, values: Tensor) -> Tensor:
        patterns, heads = pattern.detach().flatten(0, -3), values.flatten(0, -3)
        heads = heads.repeat_interleave(len(patterns) // len(heads), 0)  # groups of heads may share their values
        mixed = _leaf(_side_by_side(patterns @ heads))
        self.blocks[-1].mixings.append(Mixing(patterns.float(), _side_by_side(heads), mixed))
        return mixed.unflatten(1, (len(patterns), -1)).transpose(0, 1).reshape(*pattern.shape[:-1], -1)

    def _fused_attention(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # Mixing the rows of an identity gives the pattern, with whatever mask and scale the model passes.
        identity = torch.eye(value.shape[-2]).to(value).expand(*value.shape[:-1], -1)
        return self._mix(F.scaled_dot_product_attention(query.detach(), key.detach(), identity, *args, **kwargs), value)

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        if func is F.layer_norm:
            return _layer_norm(*args, **kwargs)
        if func is F.rms_norm:
            return _rms_norm(*args, **kwargs)
        if self._attending and func is F.scaled_dot_product_attention:
            return self._fused_attention(*args, **kwargs)
        if self._after_softmax and func in PRODUCTS:
            self._after_softmax = False
            return self._mix(*args)
        result = func(*args, **kwargs)
        if func in SOFTMAXES:
            self._after_softmax = self._attending
        elif func in ROOTS or (func in POWERS and isinstance(args[-1], float) and abs(args[-1]) == 0.5):
            return result.detach()
        return result
