"""The primitives in Numba, a block to a thread."""

import numpy as np

from fewbits.kernels import quantised
from fewbits.kernels.adam import update_features
from fewbits.kernels.select import select
from fewbits.kernels.sparse import add_decoded, by_column, sampled_product
from fewbits.kernels.vectors import MASK_LANES
from fewbits.sae.primitives import Codes
from fewbits.threads import map_blocks

SHORTLIST_ROWS = 48  # their scores stay in cache between the product and the selection
BLOCK_ROWS = 256
BLOCK_FEATURES = 256
BLOCK_SCORES = 2**23
SLACK = 3  # standard deviations of the rounding error


class CpuPrimitives:
    def __init__(self, spread: np.ndarray | None = None) -> None:
        self.spread = spread if quantised.SUPPORTED else None
        self._packed: quantised.Packed | None = None

    def put(self, array: np.ndarray) -> np.ndarray:
        return array

    get = put

    def candidates(self, x: np.ndarray, encoder: np.ndarray, bias: np.ndarray, limit: int | None) -> Codes:
        n_features = len(encoder)
        most = min(limit or n_features, n_features)
        padded = np.full(-(-n_features // MASK_LANES) * MASK_LANES, -np.inf, np.float32)
        padded[:n_features] = bias

        def exact(rows: slice) -> tuple:
            scores = np.empty((len(x[rows]), len(padded)), np.float32)
            scores[:, n_features:] = 0
            np.matmul(x[rows], encoder.T, out=scores[:, :n_features])
            scores += padded
            return select(scores, most, np.zeros(len(scores), np.float32), x[rows], encoder, padded)

        def shortlisted(rows: slice) -> tuple:
            scores, noise = quantised.approximate_scores(x[rows], inverse_spread, self._packed, padded)
            return select(scores, most, SLACK * noise, x[rows], encoder, padded)

        if self.spread is None:
            parts = map_blocks(exact, len(x), min(BLOCK_ROWS, max(8, BLOCK_SCORES // n_features)))
        else:
            inverse_spread = 1 / self.spread
            self._packed = self._packed or quantised.empty_packed(len(padded), x.shape[1])
            map_blocks(
                lambda part: quantised.pack(encoder, self.spread, self._packed, part.start, part.stop),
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
