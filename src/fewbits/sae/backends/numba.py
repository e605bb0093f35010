"""The primitives in Numba, a block to a thread."""

from typing import Any

import numpy as np

from fewbits.kernels import quantised
from fewbits.kernels.adam import update_features
from fewbits.kernels.select import merge, select
from fewbits.kernels.sparse import add_decoded, by_column, sampled_product
from fewbits.kernels.vectors import MASK_LANES
from fewbits.runtime.threads import blocks, map_blocks
from fewbits.sae.backends.protocol import Codes

SHORTLIST_ROWS = 48  # their scores stay in cache between the product and the selection
BLOCK_ROWS = 256
BLOCK_FEATURES = 256
SLAB_FEATURES = 16384  # a wider encoder is taken in parts, so that scores and weights stay in cache
SLACK = 3  # standard deviations of the rounding error


class CpuPrimitives:
    xp: Any = np

    def __init__(self, spread: np.ndarray | None = None) -> None:
        self.spread = spread if quantised.SUPPORTED else None
        self._packed: dict[int, quantised.Packed] = {}

    def put(self, array: np.ndarray) -> np.ndarray:
        return array

    get = put

    def candidates(
        self, x: np.ndarray, encoder: np.ndarray, bias: np.ndarray, limit: int | None = None, room: int | None = None
    ) -> Codes:
        floors, found = np.zeros(len(x), np.float32), None
        size = -(-len(encoder) // -(-len(encoder) // SLAB_FEATURES))
        for slab in blocks(len(encoder), size):
            more = self._of_slab(x, encoder[slab], bias[slab], min(limit or size, size), floors)
            found = more if found is None else Codes(*merge(*found, *more, slab.start, limit or len(encoder), floors))
        return found  # type: ignore[return-value]

    def _of_slab(self, x: np.ndarray, encoder: np.ndarray, bias: np.ndarray, most: int, floors: np.ndarray) -> Codes:
        n_features = len(encoder)
        padded = np.full(-(-n_features // MASK_LANES) * MASK_LANES, -np.inf, np.float32)
        padded[:n_features] = bias

        def exact(rows: slice) -> tuple:
            scores = np.empty((len(x[rows]), len(padded)), np.float32)
            scores[:, n_features:] = 0
            np.matmul(x[rows], encoder.T, out=scores[:, :n_features])
            scores += padded
            return select(scores, most, floors[rows], np.zeros(len(scores), np.float32), x[rows], encoder, padded)

        def shortlisted(rows: slice) -> tuple:
            scores, noise = quantised.approximate_scores(x[rows], inverse_spread, packed, padded)
            return select(scores, most, floors[rows], SLACK * noise, x[rows], encoder, padded)

        if self.spread is None:
            parts = map_blocks(exact, len(x), BLOCK_ROWS)
        else:
            inverse_spread = 1 / self.spread
            if n_features not in self._packed:
                self._packed[n_features] = quantised.empty_packed(len(padded), x.shape[1])
            packed = self._packed[n_features]
            map_blocks(
                lambda part: quantised.pack(encoder, self.spread, packed, part.start, part.stop),
                n_features,
                BLOCK_FEATURES,
            )
            parts = map_blocks(shortlisted, len(x), SHORTLIST_ROWS)
        counts, indices, values = map(np.concatenate, zip(*parts))
        return Codes(np.concatenate([[0], counts.cumsum()]), indices, values)

    def decode(self, codes: Codes, decoder: np.ndarray, out: np.ndarray) -> None:
        map_blocks(
            lambda rows: add_decoded(out[rows], codes.starts[rows.start :], codes.indices, codes.values, decoder),
            len(out),
            BLOCK_ROWS // 2,
        )

    def value_gradient(self, codes: Codes, decoder: np.ndarray, error: np.ndarray) -> np.ndarray:
        out = np.empty_like(codes.values)
        map_blocks(
            lambda rows: sampled_product(out, codes.starts[rows.start :], codes.indices, error[rows], decoder),
            len(error),
            BLOCK_ROWS // 2,
        )
        return out

    def update(
        self,
        codes: Codes,
        value_gradient: np.ndarray,
        x: np.ndarray,
        error: np.ndarray,
        encoder: np.ndarray,
        decoder: np.ndarray,
        moments: np.ndarray,
        rates: np.ndarray,
    ) -> None:
        starts, rows, entries = by_column(codes.starts, codes.indices, len(encoder))
        batch = rows, codes.values[entries], value_gradient[entries], x, error
        map_blocks(
            lambda f: update_features(starts[f.start :], *batch, encoder[f], decoder[f], moments[f], rates[f]),
            len(encoder),
            BLOCK_FEATURES,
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

    def may_have_any(self, mask: np.ndarray) -> bool:
        return bool(mask.any())
