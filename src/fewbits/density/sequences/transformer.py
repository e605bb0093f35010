"""A causal Transformer with rotary positions. Attention is a sliding window, in whole passes and cached steps."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, layer_norm, scaled_dot_product_attention

from fewbits.density.sequences.base import SequenceDensity
from fewbits.estimator import options
from fewbits.runtime.errors import InputError, check_count
from fewbits.training.devices import mixed
from fewbits.training.muon import MuonModule
from fewbits.training.products import Linear, linear

Visit = Callable[[int, str, Tensor], Tensor]  # sees the values at a layer and site, and may change them


class KVCache:
    """One layer's recent keys and values. There is room to spare, so that a step copies only its own."""

    def __init__(self, context: int) -> None:
        self.context = context
        self.buffer = torch.empty(0)  # (2, rows, heads, room, head width)
        self.n_stored = 0
        self.position = 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        """Add these, and return all the keys and values that they can attend to."""
        n_rows, n_heads, n_new, head_width = keys.shape
        n_kept = min(self.n_stored, self.context - 1)
        if not self.position or self.n_stored + n_new > self.buffer.shape[3]:
            n_spare = min(self.context, n_kept + n_new + 16)
            buffer = keys.new_empty(2, n_rows, n_heads, n_kept + n_new + n_spare, head_width)
            if n_kept:
                buffer[:, :, :, :n_kept] = self.buffer[:, :, :, self.n_stored - n_kept : self.n_stored]
            self.buffer, self.n_stored = buffer, n_kept
        window = self.buffer.narrow(3, self.n_stored - n_kept, n_kept + n_new).unbind()
        window[0].narrow(2, n_kept, n_new).copy_(keys)
        window[1].narrow(2, n_kept, n_new).copy_(values)
        self.n_stored += n_new
        self.position += n_new
        return window


def _new_weight(n_outputs: int, n_inputs: int, gain: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(n_outputs, n_inputs) * (gain / n_inputs**0.5))


def _normed(x: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:])


class Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.read = _new_weight(3 * width, width, 0.6)  # queries, keys and values
        self.write = _new_weight(width, width, 0.1)
        self.up = _new_weight(mlp_width, width, 0.6)
        self.down = _new_weight(width, mlp_width, 0.1)

    def attend(self, x: Tensor, rotary: Tensor, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        n_rows, length, width = x.shape
        queries_and_keys, values = linear(_normed(x), self.read).split(2 * width, -1)
        pairs = queries_and_keys.float().view(n_rows, length, 2 * self.heads, -1, 2)
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * rotary)
        queries, keys = rotated.flatten(3).transpose(1, 2).chunk(2, 1)  # (rows, heads, length, head width)
        values = values.view(n_rows, length, self.heads, -1).transpose(1, 2)
        if cache:
            keys, values = cache.extend(keys, values)
        attended = scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None and length > 1)
        return linear(attended.transpose(1, 2).flatten(2), self.write)


class Decoder(MuonModule):
    adam_rates: ClassVar = {"embedding.weight": 10, "head.weight": 1}

    def __init__(self, n_inputs: int, n_outputs: int, model: "Transformer") -> None:
        super().__init__()
        self.context, self.dropout = model.context, model.dropout
        self.pairs = model.width // model.heads // 2
        self.embedding = nn.Embedding(n_inputs, model.width)
        self.head = Linear(model.width, n_outputs)
        mlp_width = model.mlp_width or 4 * model.width
        blocks = nn.ModuleList(Block(model.width, model.heads, mlp_width) for _ in range(model.depth))
        self.blocks = cast(Sequence[Block], blocks)

    def _positions(self, first: int, n: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Each place's rotation, and the mask if a causal one will not do."""
        places = torch.arange(first, first + n, dtype=torch.float64)  # float32 would drift on a long text
        angles = places[:, None, None] * torch.logspace(0, -3, self.pairs, dtype=torch.float64)
        rotary = (1j * angles).exp().to(device, torch.complex64)
        if n == 1 or (first == 0 and n <= self.context):
            return rotary, None
        ages = places[:, None] - torch.arange(max(0, first - self.context + 1), first + n)
        return rotary, ((ages >= 0) & (ages < self.context)).to(device)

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
            cache += [KVCache(self.context) for _ in self.blocks]
        x = self.embedding(ids)
        rotary, mask = self._positions(cache[0].position if cache else 0, ids.shape[1], ids.device)
        with mixed(ids.device, self.training):
            x = visit(0, "embedding", x)
            for layer, block in enumerate(self.blocks):
                if layer >= first_layer:
                    attended = block.attend(x, rotary, mask, cache[layer] if cache else None)
                    x = x + self._dropped(visit(layer, "attention", attended))
                    hidden = linear(visit(layer, "mlp_in", _normed(x)), block.up).relu()
                    written = linear(visit(layer, "mlp", hidden), block.down)
                    x = x + self._dropped(visit(layer, "mlp_out", written))
                x = visit(layer, "residual", x)
        return self.head(visit(0, "final", _normed(x)))


@options
class Transformer(SequenceDensity[Decoder]):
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
    _default_steps = 2600
    _batch_tokens = 2048

    def check_options(self) -> None:
        super().check_options()
        check_count("heads", self.heads)
        check_count("mlp_width", self.mlp_width, optional=True)
        if self.width % (2 * self.heads):
            raise InputError(f"width must be a multiple of twice the heads, {2 * self.heads}, not {self.width}.")

    def _new_network(self) -> Decoder:
        return Decoder(*self._layer_sizes(), self)
