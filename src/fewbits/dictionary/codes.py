"""Sparse codes: putting them together, and what they leave unexplained."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from fewbits.io.rows import Rows
from fewbits.kernels.sparse import add_decoded, squared_lengths
from fewbits.runtime.threads import map_blocks

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]  # each row's count, and then all the indices and values
BLOCK_VALUES = 2**17


def stack_codes(parts: Sequence[Entries], n_atoms: int, dtype: DTypeLike) -> sparse.csr_array:
    counts, indices, values = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts))
    starts = np.zeros(len(counts) + 1, np.int32 if len(indices) < 2**31 else np.int64)
    np.cumsum(counts, out=starts[1:])
    return sparse.csr_array((values.astype(dtype, copy=False), indices, starts), (len(counts), n_atoms))


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Each row at length 1. A zero row stays zero."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))[:, None]
    return rows / np.where(lengths > 0, lengths, 1).astype(rows.dtype)


def squared_errors(
    rows: Rows, codes: sparse.csr_array, atoms: np.ndarray, residual: np.ndarray | None = None
) -> np.ndarray:
    """Each row's ‖x − z·atoms‖². The differences go into `residual`, if it is given."""
    negated = -codes.data

    def block(part: slice) -> np.ndarray:
        difference = np.array(rows[part], atoms.dtype, order="C")
        add_decoded(difference, codes.indptr[part.start :], codes.indices, negated, atoms)
        if residual is not None:
            residual[part] = difference
        return squared_lengths(difference)

    return np.concatenate(map_blocks(block, len(rows), max(1, BLOCK_VALUES // rows.shape[1])))


def residuals(rows: Rows, codes: sparse.csr_array, atoms: np.ndarray) -> np.ndarray:
    residual = np.empty(rows.shape, atoms.dtype)
    squared_errors(rows, codes, atoms, residual)
    return residual
