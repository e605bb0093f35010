"""The primitives in Numba, a block to a thread."""

from collections.abc import Callable
from math import ceil
from types import ModuleType

import numpy as np

from fewbits.kernels import quantised
from fewbits.kernels.adam import adam_rows, update_rows
from fewbits.kernels.gather import decode, normalise
from fewbits.kernels.lanes import aligned_empty, padded
from fewbits.kernels.select import merge, select, select_shortlisted
from fewbits.kernels.sparse import by_column, sampled_product
from fewbits.runtime.threads import blocks, map_blocks, thread_count
from fewbits.sae.backends.protocol import Codes
from fewbits.training.streams import Array

BLOCK_ROWS = 256
LEAST_ROWS, LEAST_FEATURES = 96, 256  # fewer are not worth waking a thread for
SLAB_FEATURES = 16384  # a wider encoder is taken in parts, so that scores and weights stay in cache
SLACK = 3  # standard deviations of the rounding error


def _in_shares[Result](work: Callable[[slice], Result], total: int, least: int) -> list[Result]:
    """One call for each thread, as every return to Python makes others wait. Results must not depend on the split."""
    return map_blocks(work, total, max(least, ceil(total / thread_count())))


class CpuPrimitives:
    xp: ModuleType = np

    def __init__(self, spread: np.ndarray | None = None, training: bool = False) -> None:
        self.spread = spread if quantised.SUPPORTED else None
        self.training = training
        self._packed: dict[int, quantised.Packed] = {}  # by the slab's first feature
        self._packed_precision: quantised.Packed | None = None
        self._sorted: tuple[np.ndarray, tuple[np.ndarray, ...]] | None = None

    def put(self, array: Array) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else array.detach().cpu().float().numpy()

    def get(self, array: np.ndarray) -> np.ndarray:
        return array

    def fill(self, array: np.ndarray, number: float) -> None:
        array.fill(number)

    def replayed[Result](self, function: Callable[..., Result]) -> Callable[..., Result]:
        return function

    def normalised(self, rows: np.ndarray, mean: np.ndarray, scale: float) -> np.ndarray:
        x = aligned_empty(rows.shape, np.float32)
        rows, factor = np.ascontiguousarray(rows, np.float32), np.float32(1 / scale)
        _in_shares(lambda part: normalise(x[part], rows[part], mean, factor), len(x), 4 * LEAST_ROWS)
        return x

    def matmul(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        out = aligned_empty((len(left), right.shape[1]), np.float32)
        map_blocks(lambda rows: np.matmul(left[rows], right, out=out[rows]), len(left), BLOCK_ROWS)
        return out

    def whitened(self, x: np.ndarray, precision: np.ndarray) -> np.ndarray:
        if self.spread is None:
            return self.matmul(x, precision)
        dim, inverse_spread = x.shape[1], 1 / self.spread
        no_bias, out = np.zeros(padded(dim), np.float32), aligned_empty(x.shape, np.float32)
        if self._packed_precision is None:
            self._packed_precision = quantised.empty_packed(padded(dim), dim)
            quantised.pack(precision, self.spread, self._packed_precision, 0, dim)

        def block(rows: slice) -> None:
            scores, _ = quantised.approximate_scores(x[rows], inverse_spread, self._packed_precision, no_bias)
            out[rows] = scores[:, :dim]

        _in_shares(block, len(x), LEAST_ROWS)
        return out

    def candidates(
        self, x: np.ndarray, encoder: np.ndarray, bias: np.ndarray, limit: int | None = None, room: int | None = None
    ) -> Codes:
        n_slabs = ceil(len(encoder) / SLAB_FEATURES)
        slab_size = ceil(len(encoder) / n_slabs)
        most = min(limit or slab_size, slab_size)
        floors = np.zeros(len(x), np.float32)
        first, *others = blocks(len(encoder), slab_size)
        codes = self._of_slab(x, encoder, bias, first, most, floors)
        for slab in others:
            more = self._of_slab(x, encoder, bias, slab, most, floors)
            codes = Codes(*merge(*codes, *more, slab.start, limit or len(encoder), floors))
        return codes

    def _packed_slab(self, encoder: np.ndarray, start: int, width: int) -> quantised.Packed:
        is_new = start not in self._packed
        if is_new:
            self._packed[start] = quantised.empty_packed(width, encoder.shape[1])
        packed = self._packed[start]
        if is_new or self.training:
            _in_shares(
                lambda part: quantised.pack(encoder, self.spread, packed, part.start, part.stop),
                len(encoder),
                LEAST_FEATURES,
            )
        return packed

    def _of_slab(
        self, x: np.ndarray, encoder: np.ndarray, bias: np.ndarray, slab: slice, most: int, floors: np.ndarray
    ) -> Codes:
        encoder, n_features = encoder[slab], slab.stop - slab.start
        biases = np.full(padded(n_features), -np.inf, np.float32)
        biases[:n_features] = bias[slab]

        def exact(rows: slice) -> tuple:
            scores = np.empty((len(x[rows]), len(biases)), np.float32)
            scores[:, n_features:] = 0
            np.matmul(x[rows], encoder.T, out=scores[:, :n_features])
            scores += biases
            return select(scores, most, floors[rows], np.zeros(len(scores), np.float32), x[rows], encoder, biases)

        def shortlisted(rows: slice) -> tuple:
            slack = np.float32(0 if self.training else SLACK)  # rounding adds next to nothing to the loss
            return select_shortlisted(x[rows], inverse_spread, packed, encoder, biases, most, floors[rows], slack)

        if self.spread is None:
            parts = map_blocks(exact, len(x), BLOCK_ROWS)
        else:
            inverse_spread = 1 / self.spread
            packed = self._packed_slab(encoder, slab.start, len(biases))
            parts = _in_shares(shortlisted, len(x), LEAST_ROWS)
        counts, indices, values = map(np.concatenate, zip(*parts))
        return Codes(np.concatenate([[0], counts.cumsum()]), indices, values)

    def decode(self, codes: Codes, decoder: np.ndarray, out: np.ndarray) -> None:
        _in_shares(
            lambda rows: decode(out[rows], codes.starts[rows.start :], codes.indices, codes.values, decoder),
            len(out),
            LEAST_ROWS,
        )

    def value_gradient(self, codes: Codes, decoder: np.ndarray, error: np.ndarray) -> np.ndarray:
        out = np.empty_like(codes.values)
        _in_shares(
            lambda rows: sampled_product(out, codes.starts[rows.start :], codes.indices, error[rows], decoder),
            len(error),
            LEAST_ROWS,
        )
        return out

    def adam(self, weight: np.ndarray, gradient: np.ndarray, moments: np.ndarray, rates: np.ndarray) -> None:
        adam_rows(weight, gradient, moments, rates)

    def update_rows(
        self,
        codes: Codes,
        per_entry: np.ndarray,
        source: np.ndarray,
        weight: np.ndarray,
        moments: np.ndarray,
        rates: np.ndarray,
        unit: bool,
    ) -> None:
        if self._sorted is None or self._sorted[0] is not codes.indices:  # a step asks twice
            self._sorted = codes.indices, by_column(codes.starts, codes.indices, len(weight))
        starts, rows, entries = self._sorted[1]
        batch = rows, per_entry.take(entries), source
        _in_shares(
            lambda part: update_rows(starts[part.start :], *batch, weight[part], moments[part], rates[part], unit),
            len(weight),
            LEAST_FEATURES,
        )

    def per_entry(self, codes: Codes, per_row: np.ndarray) -> np.ndarray:
        return np.repeat(per_row, np.diff(codes.starts))

    def per_feature(self, codes: Codes, per_entry: np.ndarray, n_features: int) -> np.ndarray:
        return np.bincount(codes.indices, per_entry, n_features).astype(np.float32)

    def kth_largest(self, values: np.ndarray, rank: int) -> np.ndarray:
        return np.partition(values, -rank)[-rank] if rank <= len(values) else np.zeros((), np.float32)

    def kept(self, codes: Codes, wanted: np.ndarray) -> Codes:
        entries = np.flatnonzero(wanted)
        return Codes(entries.searchsorted(codes.starts), codes.indices[entries], codes.values[entries])

    def covering(self, mask: np.ndarray) -> np.ndarray:
        return np.flatnonzero(mask)

    def may_be_positive(self, number: np.ndarray) -> bool:
        return bool(number > 0)
