"""Atom updates, given the codes."""

import numpy as np

from fewbits.kernels.gram import length_of
from fewbits.kernels.jit import kernel
from fewbits.kernels.vectors import add_rows, add_scaled, dot, dot_rows, set_scaled


@kernel
def power_sweep(
    residual: np.ndarray, starts: np.ndarray, rows: np.ndarray, values: np.ndarray, atoms: np.ndarray, steps: int
) -> None:
    """K-SVD by power steps: each atom in turn, and its weights, move towards the best rank-one fit of its users.

    The entries are sorted by atom. With E = residual + weights ⊗ atom, a step is atom ∝ Eᵀ weights, weights = E atom.
    """
    real, new = atoms.dtype.type, np.empty(atoms.shape[1], atoms.dtype)
    fitted, unit = np.empty(len(residual), atoms.dtype), np.empty(len(residual), atoms.dtype)
    for a in range(len(atoms)):
        users, weights, old = rows[starts[a] : starts[a + 1]], values[starts[a] : starts[a + 1]], atoms[a]
        n = users.size
        if length_of(weights) == 0:
            continue
        set_scaled(fitted[:n], real(1), weights)
        for _ in range(steps):
            set_scaled(unit[:n], real(1 / length_of(fitted[:n])), fitted)
            set_scaled(new, dot(weights, unit), old)
            add_rows(new, residual, users, unit)
            length = length_of(new)
            set_scaled(new, real(1 / length) if length > 0 else real(1), new if length > 0 else old)
            dot_rows(fitted, residual, users, new)
            add_scaled(fitted[:n], dot(old, new), weights)
            if length == 0:
                break
        for u in range(n):
            row, before, after = residual[users[u]], weights[u], fitted[u]
            for c in range(row.size):
                row[c] += before * old[c] - after * new[c]
        set_scaled(old, real(1), new)


@kernel
def add_statistics(
    code_products: np.ndarray,
    row_products: np.ndarray,
    starts: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    x: np.ndarray,
) -> None:
    """code_products += codesᵀ codes, and row_products += codesᵀ x."""
    for i in range(len(x)):
        for entry in range(starts[i], starts[i + 1]):
            atom, value = indices[entry], np.float64(values[entry])
            add_scaled(row_products[atom], value, x[i])
            for other in range(starts[i], starts[i + 1]):
                code_products[atom, indices[other]] += value * values[other]


@kernel
def least_squares_sweep(code_products: np.ndarray, row_products: np.ndarray, atoms: np.ndarray) -> None:
    """Each atom in turn becomes the unit vector of least squared error, given the others."""
    real, new = atoms.dtype.type, np.empty(atoms.shape[1], atoms.dtype)
    others, weights = np.empty(len(atoms), np.int32), np.empty(len(atoms), atoms.dtype)
    for a in range(len(atoms)):
        if code_products[a, a] > 0:
            inverse, n = 1 / code_products[a, a], 0
            for b in range(len(atoms)):
                others[n], weights[n] = b, -code_products[a, b] * inverse
                n += (b != a) & (abs(code_products[a, b] * inverse) > 1e-12)
            set_scaled(new, inverse, row_products[a])
            add_rows(new, atoms, others[:n], weights)
            length = length_of(new)
            if length > 0:
                set_scaled(atoms[a], real(1 / length), new)
