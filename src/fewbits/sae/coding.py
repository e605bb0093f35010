"""Coding many blocks of rows with weights that are put on their device, and packed, once."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from fewbits.io.rows import Rows, block_rows, float_type
from fewbits.runtime.memory import gpu_memory
from fewbits.runtime.threads import blocks
from fewbits.sae.backends.choose import primitives_for, worth_a_shortlist
from fewbits.sae.backends.protocol import Codes, Normaliser
from fewbits.sae.kinds import TopK
from fewbits.sae.state import Weights
from fewbits.training.streams import Array

MOST_ROWS = 4096


def _spread(encoder: np.ndarray) -> np.ndarray:
    """A guess at the inputs' sizes: a trained encoder weighs large columns less."""
    sample = encoder[:: max(1, len(encoder) // 1024)].astype(np.float64)
    squares = np.mean(sample**2, axis=0)
    return ((squares / (squares.mean() or 1) + 0.1) ** -0.5).astype(np.float32)


class PreparedCoder:
    """A fitted dictionary, ready on its device. Rows are NumPy arrays or tensors, and are not checked.

    Unless `exact`, features are shortlisted in 8 or 16 bits, and then scored in float32. That can miss an entry
    at the very edge of being active. `encode`, `decode` and `predict` stay on the device.
    """

    def __init__(
        self, kind: TopK, mean: np.ndarray, weights: Weights, lengths: np.ndarray | None, device: str, exact: bool
    ) -> None:
        self.kind, (self.n_features, dim) = kind, weights.encoder.shape
        shortlisted = not exact and worth_a_shortlist(self.n_features, dim, kind.k)
        self.ops = primitives_for(device, kind.k, _spread(weights.encoder) if shortlisted else None)
        self._host_weights = weights
        self._encoding = replace(weights, decoder=None, skip=None).moved(self._put)
        self._lengths = None if lengths is None else self._put(lengths)
        self._centred = Normaliser(self.ops, mean)
        self._raw = Normaliser(self.ops, np.zeros_like(mean))

    def _put(self, array: np.ndarray) -> Array:
        return self.ops.put(np.ascontiguousarray(array, np.float32))

    @cached_property
    def _decoding(self) -> Weights:
        """Many callers want only codes."""
        return replace(self._host_weights, encoder=None).moved(self._put)

    @gpu_memory("encoding", "Lower n_components, or set the device to cpu.")
    def encode(self, rows: Array) -> Codes:
        """Off the CPU, some entries may be zeros."""
        return self.kind.encode(self.ops, self._centred(rows), self._encoding)

    @gpu_memory("decoding", "Lower n_components, or set the device to cpu.")
    def decode(self, codes: Codes, rows: Array) -> Array:
        """The predicted targets of these rows, from their codes."""
        ops, weights = self.ops, self._decoding
        if weights.skip is None:
            predicted = ops.xp.tile(weights.decoder_bias, (len(rows), 1))
        else:
            predicted = ops.matmul(self._raw(rows), weights.skip.T)
            predicted += weights.decoder_bias
        if self._lengths is not None:
            codes = codes._replace(values=codes.values * self._lengths[codes.indices])
        ops.decode(codes, weights.decoder, predicted)
        return predicted

    def predict(self, rows: Array) -> Array:
        return self.decode(self.encode(rows), rows)

    def to_host(self, codes: Codes, dtype: type) -> sparse.csr_array:
        starts, indices, values = map(self.ops.get, codes)
        arrays = values, indices.astype(np.int32, copy=False), starts.astype(np.int32)
        matrix = sparse.csr_array(arrays, (len(starts) - 1, self.n_features), dtype, copy=True)  # it is sorted in place
        matrix.eliminate_zeros()
        matrix.sort_indices()
        return matrix

    def _blocks(self, rows: Rows) -> list[slice]:
        return blocks(len(rows), min(block_rows(rows), MOST_ROWS))

    def transform(self, rows: Array) -> sparse.csr_array:
        """The codes of any number of rows, on the host."""
        dtype = float_type(rows) if isinstance(rows, np.ndarray) else np.float32
        return _stacked([self.to_host(self.encode(rows[part]), dtype) for part in self._blocks(rows)])

    def reconstruct(self, rows: Array) -> tuple[sparse.csr_array, np.ndarray]:
        """The codes and the predicted targets, on the host, in float32."""
        parts, predicted = [], np.empty((len(rows), len(self._host_weights.decoder_bias)), np.float32)
        for part in self._blocks(rows):
            block = rows[part]
            codes = self.encode(block)
            predicted[part] = self.ops.get(self.decode(codes, block))
            parts.append(self.to_host(codes, np.float32))
        return _stacked(parts), predicted


def _stacked(parts: list[sparse.csr_array]) -> sparse.csr_array:
    return sparse.vstack(parts, "csr") if len(parts) > 1 else parts[0]
