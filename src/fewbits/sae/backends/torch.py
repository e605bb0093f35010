"""The primitives in PyTorch, for any device."""

from collections.abc import Callable, Iterable
from functools import reduce
from types import ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fewbits.kernels.adam import BETA1, BETA2, EPSILON
from fewbits.runtime.threads import blocks
from fewbits.sae.backends.protocol import Codes
from fewbits.training.devices import fast_float, to_device, torch_device

SLAB_SCORES = 2**27  # the most that are held at once


def _weighted_sums(matrix: Tensor, starts: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return embedding_bag(rows, matrix, starts, mode="sum", per_sample_weights=weights, include_last_offset=True)


def _largest(parts: Iterable[tuple[Tensor, Tensor]], count: int) -> tuple[Tensor, Tensor]:
    """The largest values along the last axis, and their places, from parts that each have some."""

    def better(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        values, places = (torch.cat(pair, -1) for pair in zip(a, b))
        values, chosen = values.topk(min(count, values.shape[-1]), sorted=False)
        return values, places.gather(-1, chosen)

    return reduce(better, parts)


class TorchPrimitives:
    xp: ModuleType = torch

    def __init__(self, device: str, exact: bool = True) -> None:
        self.device = torch_device(device)
        self.score_type = torch.float32 if exact else fast_float(self.device)
        self._sorted: tuple[Tensor, Tensor, Tensor] | None = None

    def put(self, array: np.ndarray | Tensor) -> Tensor:
        return array.detach().to(self.device) if isinstance(array, Tensor) else to_device(array, self.device)

    def get(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def fill(self, array: Tensor, number: float) -> None:
        array.fill_(number)

    def replayed[Result](self, function: Callable[..., Result]) -> Callable[..., Result]:
        return function

    def normalised(self, rows: Tensor, mean: Tensor, scale: float) -> Tensor:
        return (rows - mean).mul_(1 / scale).float().contiguous()

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def whitened(self, x: Tensor, precision: Tensor) -> Tensor:
        return (x.to(self.score_type) @ precision.to(self.score_type)).float()

    def _count(self, n: int) -> Tensor:
        return torch.arange(n, device=self.device)

    def candidates(
        self, x: Tensor, encoder: Tensor, bias: Tensor, limit: int | None = None, room: int | None = None
    ) -> Codes:
        width, narrow = len(encoder), x.to(self.score_type)

        def of_slab(slab: slice) -> tuple[Tensor, Tensor]:
            scores = torch.addmm(bias[slab].to(narrow), narrow, encoder[slab].to(narrow).T)
            if limit:
                values, features = scores.topk(min(limit, scores.shape[1]), sorted=False)
                return values, features + slab.start
            flat = scores.flatten()
            places = flat.topk(min(room, len(flat)), sorted=False).indices if room else (flat > 0).nonzero()[:, 0]
            return flat[places], places // scores.shape[1] * width + places % scores.shape[1] + slab.start

        parts = map(of_slab, blocks(width, max(1, SLAB_SCORES // len(x))))
        values, places = _largest(parts, limit or room or len(x) * width)
        if limit:
            codes = Codes(self._count(len(x) + 1) * values.shape[1], places.flatten(), values.flatten())
        else:
            places, order = places.sort()
            codes = Codes(torch.searchsorted(places, self._count(len(x) + 1) * width), places % width, values[order])
        if self.score_type != torch.float32:  # 16 bits only choose the entries
            codes = codes._replace(values=self.value_gradient(codes, encoder, x) + bias[codes.indices])
        return codes._replace(values=codes.values.relu())

    def decode(self, codes: Codes, decoder: Tensor, out: Tensor) -> None:
        out += _weighted_sums(decoder, *codes)

    @torch.enable_grad()
    def value_gradient(self, codes: Codes, decoder: Tensor, error: Tensor) -> Tensor:
        values = decoder.new_zeros(len(codes.indices), requires_grad=True)
        return torch.autograd.grad(_weighted_sums(decoder, codes.starts, codes.indices, values), values, error)[0]

    def _by_feature(self, codes: Codes, n_features: int) -> tuple[Tensor, Tensor]:
        if self._sorted is None or self._sorted[0] is not codes.indices:  # a step asks several times
            features, order = codes.indices.sort(stable=True)
            self._sorted = codes.indices, torch.searchsorted(features, self._count(n_features + 1)), order
        return self._sorted[1:]

    def adam(self, weight: Tensor, gradient: Tensor, moments: Tensor, rates: Tensor) -> None:
        """The gradient's memory is reused, as it may be as large as the weights."""
        moving = (rates > 0).float()[:, None]
        mean, square = moments[:, 0], moments[:, 1]
        mean.lerp_(gradient, moving * (1 - BETA1))
        square.lerp_(gradient.square_(), moving * (1 - BETA2))
        root = torch.sqrt(square, out=gradient).add_(EPSILON)
        weight.addcmul_(torch.div(mean, root, out=gradient), -rates[:, None])

    def update_rows(
        self,
        codes: Codes,
        per_entry: Tensor,
        source: Tensor,
        weight: Tensor,
        moments: Tensor,
        rates: Tensor,
        unit: bool,
    ) -> None:
        starts, order = self._by_feature(codes, len(weight))
        rows = self.per_entry(codes, self._count(len(source)))[order]
        gradient = _weighted_sums(source, starts, rows, per_entry[order])
        if unit:
            gradient.addcmul_(torch.linalg.vecdot(gradient, weight)[:, None], weight, value=-1)
        self.adam(weight, gradient, moments, rates)
        if unit:
            weight /= weight.norm(dim=1, keepdim=True).clamp(min=1e-30)

    def per_entry(self, codes: Codes, per_row: Tensor) -> Tensor:
        return per_row.repeat_interleave(codes.starts.diff(), output_size=len(codes.values))

    def per_feature(self, codes: Codes, per_entry: Tensor, n_features: int) -> Tensor:
        starts, order = self._by_feature(codes, n_features)  # index_add's atomic sums would differ from run to run
        return _weighted_sums(per_entry.float()[:, None], starts, order, torch.ones_like(codes.values))[:, 0]

    def kth_largest(self, values: Tensor, rank: int) -> Tensor:
        return values.topk(rank, sorted=False).values.min() if rank <= len(values) else values.new_zeros(())

    def kept(self, codes: Codes, wanted: Tensor) -> Codes:
        return codes._replace(values=codes.values * wanted)

    def covering(self, mask: Tensor) -> slice:
        return slice(None)

    def may_be_positive(self, number: Tensor) -> bool:
        return True
