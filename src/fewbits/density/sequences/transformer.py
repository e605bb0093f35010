"""A causal Transformer with rotary positions. Attention is a sliding window, in whole passes and cached steps."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, layer_norm, scaled_dot_product_attention

from fewbits.density.sequences.base import SequenceDensity
from fewbits.estimator import options
from fewbits.runtime.errors import InputError, check_count
from fewbits.training.devices import mixed
from fewbits.training.products import Linear, linear

Visit = Callable[[int, str, Tensor], Tensor]  # sees the values at a layer and site, and may change them


class Memory:
    """One layer's recent keys and values. There is room to spare, so that a step copies only its own."""

    def __init__(self, context: int) -> None:
        self.context, self.used, self.seen, self.held = context, 0, 0, torch.empty(0)

    def extended(self, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        n, kept = keys.shape[2], min(self.used, self.context - 1)
        if not self.seen or self.used + n > self.held.shape[3]:
            fresh = keys.new_empty(2, *keys.shape[:2], kept + n + min(self.context, kept + n + 16), keys.shape[3])
            if kept:
                fresh[:, :, :, :kept] = self.held[:, :, :, self.used - kept : self.used]
            self.held, self.used = fresh, kept
        window = self.held.narrow(3, self.used - kept, kept + n).unbind()
        window[0].narrow(2, kept, n).copy_(keys)
        window[1].narrow(2, kept, n).copy_(values)
        self.used, self.seen = self.used + n, self.seen + n
        return window


def _normed(x: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:])


class Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.read, self.write = nn.Parameter(torch.randn(3 * width, width)), nn.Parameter(torch.randn(width, width))
        self.up, self.down = nn.Parameter(torch.randn(mlp_width, width)), nn.Parameter(torch.randn(width, mlp_width))
        for weight, gain in (self.read, 0.6), (self.up, 0.6), (self.write, 0.1), (self.down, 0.1):
            weight.data *= gain / weight.shape[1] ** 0.5

    def attend(self, x: Tensor, turns: Tensor, mask: Tensor | None, memory: Memory | None) -> Tensor:
        turned, values = linear(_normed(x), self.read).split(2 * x.shape[2], -1)
        pairs = turned.float().view(*x.shape[:2], 2 * self.heads, -1, 2)
        turned = torch.view_as_real(torch.view_as_complex(pairs) * turns)
        queries, keys = turned.flatten(3).transpose(1, 2).chunk(2, 1)
        values = values.view(*x.shape[:2], self.heads, -1).transpose(1, 2)
        if memory:
            keys, values = memory.extended(keys, values)
        mixed = scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None and x.shape[1] > 1)
        return linear(mixed.transpose(1, 2).flatten(2), self.write)


class Decoder(nn.Module):
    adam_rates: ClassVar = {"embedding.weight": 10, "head.weight": 1}

    def __init__(self, n_inputs: int, n_outputs: int, model: "Transformer") -> None:
        super().__init__()
        self.context, self.dropout, self.pairs = model.context, model.dropout, model.width // model.heads // 2
        self.embedding, self.head = nn.Embedding(n_inputs, model.width), Linear(model.width, n_outputs)
        mlp_width = model.mlp_width or 4 * model.width
        self.blocks: Any = nn.ModuleList(Block(model.width, model.heads, mlp_width) for _ in range(model.depth))

    def _positions(self, first: int, n: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Each place's rotation, and the mask if a causal one will not do."""
        places = torch.arange(first, first + n, dtype=torch.float64)  # float32 would drift on a long text
        angles = places[:, None, None] * torch.logspace(0, -3, self.pairs, dtype=torch.float64)
        turns = (1j * angles).exp().to(device, torch.complex64)
        if n == 1 or (first == 0 and n <= self.context):
            return turns, None
        ages = places[:, None] - torch.arange(max(0, first - self.context + 1), first + n)
        return turns, ((ages >= 0) & (ages < self.context)).to(device)

    def _dropped(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout) if self.training and self.dropout else x

    def forward(
        self,
        ids: Tensor,
        cache: list | None = None,
        visit: Visit = lambda layer, site, values: values,
        first_layer: int = 0,
    ) -> Tensor:
        """`cache`, at first an empty list, carries keys and values from call to call."""
        if cache == []:
            cache += [Memory(self.context) for _ in self.blocks]
        x, places = self.embedding(ids), self._positions(cache[0].seen if cache else 0, ids.shape[1], ids.device)
        with mixed(ids.device, self.training):
            x = visit(0, "embedding", x)
            for layer, block in enumerate(self.blocks):
                if layer >= first_layer:
                    attended = block.attend(x, *places, cache[layer] if cache else None)
                    x = x + self._dropped(visit(layer, "attention", attended))
                    hidden = linear(visit(layer, "mlp_in", _normed(x)), block.up).relu()
                    written = linear(visit(layer, "mlp", hidden), block.down)
                    x = x + self._dropped(visit(layer, "mlp_out", written))
                x = visit(layer, "residual", x)
        return self.head(visit(0, "final", _normed(x)))


@options
class Transformer(SequenceDensity):
    """A causal Transformer. `fewbits features` takes its file as it takes any language model.

    Parameters
    ----------
    width
        The size of the residual stream.
    depth
        The number of blocks.
    heads
        Attention heads in a block.
    mlp_width
        ReLU neurons in a block. By default four times the width.
    context
        The tokens that attention reaches back over, and the length of a training window.
    """

    width: int = 128
    depth: int = 4
    _: KW_ONLY
    heads: int = 4
    mlp_width: int | None = None
    _default_rate, _weight_decay, _default_steps, _batch_tokens = 0.015, 0.1, 2600, 2048

    def check_options(self) -> None:
        super().check_options()
        check_count("heads", self.heads)
        check_count("mlp_width", self.mlp_width, optional=True)
        if self.width % (2 * self.heads):
            raise InputError(f"width must be a multiple of twice the heads, {2 * self.heads}, not {self.width}.")

    def _new_network(self) -> Decoder:
        return Decoder(*self._layer_sizes(), self)
