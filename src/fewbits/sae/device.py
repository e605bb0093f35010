"""The primitives in PyTorch, for any device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fewbits.kernels.adam import BETA1, BETA2, EPSILON
from fewbits.sae.primitives import Codes
from fewbits.training.devices import torch_device


def _weighted_sums(matrix: Tensor, starts: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return embedding_bag(rows, matrix, starts, mode="sum", per_sample_weights=weights, include_last_offset=True)


class TorchPrimitives:
    def __init__(self, device: str) -> None:
        self.device = torch_device(device)

    def put(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)

    def get(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def _count(self, n: int) -> Tensor:
        return torch.arange(n, device=self.device)

    def candidates(self, x: Tensor, encoder: Tensor, bias: Tensor, limit: int | None) -> Codes:
        scores = torch.addmm(bias, x, encoder.T)
        if limit is None:
            rows, indices = (scores > 0).nonzero(as_tuple=True)
            return Codes(torch.searchsorted(rows.contiguous(), self._count(len(x) + 1)), indices, scores[rows, indices])
        # Entries that are not positive stay, as zeros: dropping them would make the host wait for the device.
        values, indices = scores.topk(limit, sorted=False)
        return Codes(self._count(len(x) + 1) * limit, indices.flatten(), values.flatten().relu())

    def decode(self, codes: Codes, decoder: Tensor, out: Tensor) -> None:
        out += _weighted_sums(decoder, *codes)

    def value_gradient(self, codes: Codes, decoder: Tensor, error: Tensor) -> Tensor:
        return (error @ decoder.T)[self.per_entry(codes, self._count(len(error))), codes.indices] * (codes.values > 0)

    def _by_feature(self, codes: Codes, n_features: int) -> tuple[Tensor, Tensor]:
        features, order = codes.indices.sort(stable=True)
        return torch.searchsorted(features, self._count(n_features + 1)), order

    def update(
        self,
        codes: Codes,
        value_gradient: Tensor,
        x: Tensor,
        error: Tensor,
        encoder: Tensor,
        decoder: Tensor,
        moments: Tensor,
        rates: Tensor,
    ) -> None:
        starts, order = self._by_feature(codes, len(encoder))
        rows = self.per_entry(codes, self._count(len(x)))[order]
        to_encoder = _weighted_sums(x, starts, rows, value_gradient[order])
        to_decoder = _weighted_sums(error, starts, rows, codes.values[order])
        to_decoder -= (to_decoder * decoder).sum(1, keepdim=True) * decoder
        fired = (rates > 0).float()[:, None]
        for weight, gradient, slot in (encoder, to_encoder, 0), (decoder, to_decoder, 2):
            mean, square = moments[:, slot], moments[:, slot + 1]
            mean.lerp_(gradient, fired * (1 - BETA1))
            square.lerp_(gradient.square_(), fired * (1 - BETA2))
            weight -= rates[:, None] * mean / square.sqrt().add_(EPSILON)
        decoder /= decoder.norm(dim=1, keepdim=True).clamp(min=1e-30)

    def per_entry(self, codes: Codes, per_row: Tensor) -> Tensor:
        return per_row.repeat_interleave(codes.starts.diff(), output_size=len(codes.values))

    def per_feature(self, codes: Codes, per_entry: Tensor, n_features: int) -> Tensor:
        starts, order = self._by_feature(codes, n_features)  # index_add's atomic sums would differ from run to run
        return _weighted_sums(per_entry.float()[:, None], starts, order, torch.ones_like(codes.values))[:, 0]
