"""Products with sparse codes, given as the three arrays of a CSR matrix."""

import numpy as np

from fewbits.kernels.jit import kernel
from fewbits.kernels.vectors import add_rows, dot_rows


@kernel
def add_decoded(
    out: np.ndarray, starts: np.ndarray, indices: np.ndarray, values: np.ndarray, atoms: np.ndarray
) -> None:
    """out += codes @ atoms."""
    for i in range(len(out)):
        add_rows(out[i], atoms, indices[starts[i] : starts[i + 1]], values[starts[i] : starts[i + 1]])


@kernel
def sampled_product(out: np.ndarray, starts: np.ndarray, indices: np.ndarray, x: np.ndarray, atoms: np.ndarray) -> None:
    """The entries of x @ atoms.T that the codes have."""
    for i in range(len(x)):
        dot_rows(out[starts[i] : starts[i + 1]], atoms, indices[starts[i] : starts[i + 1]], x[i])


@kernel
def by_column(starts: np.ndarray, indices: np.ndarray, n_columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A counting sort: where each column starts, and the rows and entry numbers in that order."""
    column_starts = np.zeros(n_columns + 2, np.int64)
    for column in indices:
        column_starts[column + 2] += 1
    for column in range(n_columns):
        column_starts[column + 2] += column_starts[column + 1]
    rows, entries = np.empty(indices.size, np.int32), np.empty(indices.size, np.int64)
    for i in range(starts.size - 1):
        for entry in range(starts[i], starts[i + 1]):
            place = column_starts[indices[entry] + 1]
            column_starts[indices[entry] + 1] += 1
            rows[place], entries[place] = i, entry
    return column_starts[:-1], rows, entries


@kernel
def squared_lengths(rows: np.ndarray) -> np.ndarray:
    """In float64, where float32's squares cannot overflow."""
    squares = np.empty(len(rows))
    for i in range(len(rows)):
        total = 0.0
        for c in range(rows.shape[1]):
            total += np.float64(rows[i, c]) * rows[i, c]
        squares[i] = total
    return squares
