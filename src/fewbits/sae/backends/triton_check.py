"""The Triton primitives, each compared with PyTorch's the first time that it runs, on the batch that it is given.

A kernel is compiled on the user's machine, by a Triton and for a GPU that it may never have been tested with.
"""

from math import ceil, sqrt

import torch
import triton
from torch import Tensor

from fewbits.runtime.errors import InputError
from fewbits.sae.backends.protocol import Codes
from fewbits.sae.backends.torch import TorchPrimitives
from fewbits.sae.backends.triton import TritonPrimitives

CHECKED_ROWS, CHECKED_FEATURES = 256, 512
RELATIVE_ERROR, ABSOLUTE_ERROR = 0.01, 1e-4  # inputs are scaled to a mean square of 1


def _unpadded(codes: Codes) -> Codes:
    length = int(codes.starts[-1])
    return Codes(codes.starts, codes.indices[:length], codes.values[:length])


def _require_close(name: str, actual: Tensor, expected: Tensor) -> None:
    allowed = RELATIVE_ERROR * expected.norm() + ABSOLUTE_ERROR * sqrt(expected.numel())
    if allowed.isfinite() and not (actual - expected).norm() <= allowed:
        raise InputError(
            f"Triton {triton.__version__} and PyTorch disagree on {name} on this GPU. "
            "Set the environment variable FEWBITS_TRITON=0 to use PyTorch alone."
        )


class CheckedPrimitives(TritonPrimitives):
    def __init__(self, device: str, exact: bool = True) -> None:
        super().__init__(device, exact)
        self._reference = TorchPrimitives(device)
        self._reference.score_type = self.score_type
        self._checked: set[str] = set()

    def _is_first(self, name: str) -> bool:
        first = name not in self._checked
        self._checked.add(name)
        return first

    def candidates(
        self, x: Tensor, encoder: Tensor, bias: Tensor, limit: int | None = None, room: int | None = None
    ) -> Codes:
        if (limit or room) and self._is_first(name := f"the largest scores of a {'row' if limit else 'batch'}"):
            rows = x[:CHECKED_ROWS]
            arguments = rows, encoder, bias, limit, room and ceil(room * len(rows) / len(x))
            actual = super().candidates(*arguments).values
            expected = self._reference.candidates(*arguments).values
            actual = torch.cat([actual, torch.zeros_like(expected)]).topk(len(expected)).values
            _require_close(name, actual, expected.sort(descending=True).values)  # ties may go either way
        return super().candidates(x, encoder, bias, limit, room)

    def decode(self, codes: Codes, decoder: Tensor, out: Tensor) -> None:
        if self._is_first("decoding"):
            actual, expected = torch.zeros_like(out), torch.zeros_like(out)
            super().decode(codes, decoder, actual)
            self._reference.decode(_unpadded(codes), decoder, expected)
            _require_close("decoding", actual, expected)
        super().decode(codes, decoder, out)

    def value_gradient(self, codes: Codes, decoder: Tensor, error: Tensor) -> Tensor:
        actual = super().value_gradient(codes, decoder, error)
        if self._is_first(name := f"products of width {error.shape[1]}"):
            entries = self._count(min(int(codes.starts[-1]), 16 * CHECKED_ROWS))
            rows = torch.searchsorted(codes.starts, entries, right=True) - 1
            _require_close(name, actual[entries], (decoder[codes.indices[entries]] * error[rows]).sum(1))
        return actual

    def per_feature(self, codes: Codes, per_entry: Tensor, n_features: int) -> Tensor:
        actual = super().per_feature(codes, per_entry, n_features)
        if self._is_first("sums by feature"):
            codes = _unpadded(codes)
            expected = self._reference.per_feature(codes, per_entry[: len(codes.values)], n_features)
            _require_close("sums by feature", actual, expected)
        return actual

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
        if self._is_first(name := f"the step of the {'decoder' if unit else 'encoder'}"):
            # All entries are given to the first features, so that only those need be copied. Second moments near 0
            # would magnify rounding.
            rows = weight[:CHECKED_FEATURES]
            folded = _unpadded(codes._replace(indices=codes.indices % len(rows)))
            gradient = folded, per_entry[: len(folded.values)], source
            actual, expected = ((rows.clone(), moments[: len(rows)] + 1) for _ in range(2))
            large_rates = rates.new_full((len(rows),), 0.1)
            super().update_rows(*gradient, *actual, large_rates, unit)
            self._reference.update_rows(*gradient, *expected, large_rates, unit)
            _require_close(name, actual[0], expected[0])
            _require_close(name, actual[1], expected[1])
        super().update_rows(codes, per_entry, source, weight, moments, rates, unit)
