"""The primitives as Triton kernels, for NVIDIA GPUs that have bfloat16."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor

from fewbits.runtime.threads import blocks
from fewbits.sae.backends import triton_select, triton_sparse
from fewbits.sae.backends.protocol import Codes
from fewbits.sae.backends.torch import TorchPrimitives
from fewbits.sae.backends.triton_sparse import ByFeature
from fewbits.training.replay import Replayed

SLAB_SCORES = 2**28  # the most that are held at once
LEAST_SLAB_ROWS = 256  # with fewer, the product would wait for the encoder to be read
SLAB_ROOM = 2  # times its share of the batch's room


@dataclass
class RoundedEncoder:
    """A bfloat16 copy, which the Adam kernel keeps up to date. PyTorch counts all other changes to the encoder."""

    encoder: Tensor
    copy: Tensor
    version: int = -1

    def refresh(self) -> Tensor:
        if self.version != self.encoder._version:
            self.copy.copy_(self.encoder)
            self.version = self.encoder._version
        return self.copy


class TritonPrimitives(TorchPrimitives):
    """Once a function is replayed, codes have a fixed length: past starts[-1] they are zeros of the last feature."""

    def __init__(self, device: str, exact: bool = True) -> None:
        super().__init__(device, exact)
        self.score_type = torch.float32 if exact else torch.bfloat16
        self.padded = False
        self._rounded: RoundedEncoder | None = None
        # A step asks for these several times.
        self._layout: tuple[Tensor, ByFeature] | None = None
        self._rows: tuple[Tensor, Tensor] | None = None
        self._sorted_rows: tuple[Tensor, ByFeature, Tensor] | None = None

    @torch.inference_mode(False)  # in that mode, PyTorch would not count changes to the encoder
    def put(self, array: np.ndarray | Tensor) -> Tensor:
        return super().put(array)

    def replayed[Result](self, function: Callable[..., Result]) -> Callable[..., Result]:
        self.padded = True

        def refreshing(*arguments: Tensor | None) -> Result:
            result = function(*arguments)
            self._refresh()  # a replay's changes are not counted, so the copying is recorded with them
            return result

        replay = Replayed(refreshing, self.device)

        def call(*arguments: Tensor | None) -> Result:
            self._refresh()
            return replay(*arguments)

        return call

    def _refresh(self) -> None:
        if self._rounded is not None:
            self._rounded.refresh()

    def _scores(self, x: Tensor, encoder: Tensor, bias: Tensor) -> Tensor:
        if self._rounded is None or self._rounded.encoder is not encoder:
            self._rounded = RoundedEncoder(encoder, torch.empty_like(encoder, dtype=torch.bfloat16))
        return torch.addmm(bias.bfloat16(), x.bfloat16(), self._rounded.refresh().T)

    def candidates(
        self, x: Tensor, encoder: Tensor, bias: Tensor, limit: int | None = None, room: int | None = None
    ) -> Codes:
        n_features = len(encoder)
        n_slabs = ceil(len(x) / max(LEAST_SLAB_ROWS, SLAB_SCORES // n_features))
        slabs = list(blocks(len(x), ceil(len(x) / n_slabs)))
        if self.score_type == torch.float32:
            return super().candidates(x, encoder, bias, limit, room)
        if limit and triton_select.fits_registers(n_features, limit):
            starts, indices = self._largest_in_rows(x, encoder, bias, slabs, min(limit, n_features))
        elif room and not limit:
            starts, indices = self._largest_positive(x, encoder, bias, slabs, room)
        else:
            return super().candidates(x, encoder, bias, limit, room)
        # 16 bits only choose the entries.
        values = self.value_gradient(Codes(starts, indices, indices), encoder, x) + bias[indices]
        if not limit:
            values *= self._count(len(values)) < starts[-1]
        return Codes(starts, indices, values.relu_())

    def _largest_in_rows(
        self, x: Tensor, encoder: Tensor, bias: Tensor, slabs: list[slice], k: int
    ) -> tuple[Tensor, Tensor]:
        indices = x.new_empty(len(x), k, dtype=torch.int64)
        for rows in slabs:
            triton_select.largest_in_rows(self._scores(x[rows], encoder, bias), indices[rows])
        return torch.arange(0, indices.numel() + 1, k, device=self.device), indices.flatten()

    def _largest_positive(
        self, x: Tensor, encoder: Tensor, bias: Tensor, slabs: list[slice], room: int
    ) -> tuple[Tensor, Tensor]:
        slab_room = min(room, ceil(SLAB_ROOM * room / len(slabs)))
        starts = x.new_zeros(len(x) + 1, dtype=torch.int64)
        indices = starts.new_full((slab_room * len(slabs),), len(encoder) - 1)
        for rows in slabs:
            scores = self._scores(x[rows], encoder, bias)
            triton_select.largest_positive(scores, slab_room, starts[rows.start : rows.stop + 1], indices)
        return starts, indices if self.padded else indices[: int(starts[-1])]

    def _layout_of(self, codes: Codes, n_features: int) -> ByFeature:
        if self._layout is None or self._layout[0] is not codes.indices:
            padding = self._count(len(codes.indices)) >= codes.starts[-1]
            features, order = codes.indices.int().masked_fill(padding, n_features).sort(stable=True)
            bounds = torch.arange(n_features + 1, dtype=torch.int32, device=self.device)
            starts = torch.searchsorted(features, bounds, out_int32=True)
            self._layout = codes.indices, ByFeature(starts, features, order)
        return self._layout[1]

    def _rows_of(self, codes: Codes) -> Tensor:
        """Each entry's row. Padding gets the last."""
        if self._rows is None or self._rows[0] is not codes.starts:
            entries = self._count(len(codes.indices))
            self._rows = codes.starts, torch.searchsorted(codes.starts[1:-1], entries, right=True, out_int32=True)
        return self._rows[1]

    def _rows_by_feature(self, codes: Codes, layout: ByFeature) -> Tensor:
        cached = self._sorted_rows
        if cached is None or cached[0] is not codes.starts or cached[1] is not layout:
            cached = self._sorted_rows = codes.starts, layout, self._rows_of(codes)[layout.order]
        return cached[2]

    def decode(self, codes: Codes, decoder: Tensor, out: Tensor) -> None:
        dense = out.contiguous()
        starts, indices, values = (part.contiguous() for part in codes)
        triton_sparse.decode(starts, indices, values, decoder.contiguous(), dense)
        if dense is not out:
            out.copy_(dense)

    def value_gradient(self, codes: Codes, decoder: Tensor, error: Tensor) -> Tensor:
        layout = self._layout_of(codes, len(decoder))
        rows = self._rows_by_feature(codes, layout)
        return triton_sparse.sampled_product(layout, rows, error.contiguous(), decoder.contiguous())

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
        if not (weight.is_contiguous() and moments.is_contiguous()):
            return super().update_rows(codes, per_entry, source, weight, moments, rates, unit)
        layout = self._layout_of(codes, len(weight))
        gradient = self._rows_by_feature(codes, layout), per_entry[layout.order], source.contiguous()
        rounded = self._rounded.copy if self._rounded is not None and self._rounded.encoder is weight else None
        triton_sparse.adam(layout, *gradient, weight, moments, rates.contiguous(), unit, rounded)
        if rounded is None:
            torch.autograd.graph.increment_version(weight)

    def per_entry(self, codes: Codes, per_row: Tensor) -> Tensor:
        return per_row[self._rows_of(codes)]

    def per_feature(self, codes: Codes, per_entry: Tensor, n_features: int) -> Tensor:
        return triton_sparse.feature_sums(self._layout_of(codes, n_features), per_entry.float().contiguous())
