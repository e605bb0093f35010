"""Leaving a local minimum: take away an atom that others can stand in for, and split one that has too much to do.

A move is tried only on the rows that use the atoms involved. No other row's code is touched, so what those rows gain
the whole objective gains.
"""

from typing import Protocol

import numpy as np
from scipy import sparse

from fewbits.dictionary.codes import residuals, squared_errors, unit_rows
from fewbits.io.rows import Rows
from fewbits.runtime.threads import map_blocks

TRIALS, THOROUGH_TRIALS = 2, 6  # failures in a row that end an attempt
LOCAL_ITERATIONS = 3
MIN_GAIN = 1e-3
MAX_BACKOFF = 4


class Learner(Protocol):
    """The steps of `AlternatingDictionary` that a move is tried with."""

    def _code_with(self, rows: Rows, atoms: np.ndarray) -> sparse.csr_array: ...
    def _refit(self, rows: Rows, codes: sparse.csr_array, atoms: np.ndarray) -> None: ...
    def _objective(self, codes: sparse.csr_array, squared_error: float) -> float: ...
    def _as_atoms(self, vectors: np.ndarray) -> np.ndarray: ...
    def _squared_distances(self, some: np.ndarray, atoms: np.ndarray) -> np.ndarray: ...
    def _forget(self, replaced: np.ndarray, before: np.ndarray) -> None: ...


def _principal_direction(residual: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    direction = generator.standard_normal((1, residual.shape[1]))
    for _ in range(12):
        direction = unit_rows(unit_rows(direction @ residual.T) @ residual)
    return direction[0]


class Escape:
    def __init__(self, model: Learner, generator: np.random.Generator) -> None:
        self.model, self.generator = model, generator
        self.failures = self.backoff = 0

    def _cost(self, rows: np.ndarray, atoms: np.ndarray, free: np.ndarray, iterations: int) -> float:
        """The objective on these rows after some iterations in which only the `free` atoms move."""
        for _ in range(iterations):
            codes = self.model._code_with(rows, atoms)
            free_codes, moved = codes[:, free], atoms[free]
            self.model._refit(residuals(rows, codes, atoms) + free_codes @ moved, free_codes, moved)
            atoms[free] = moved
        codes = self.model._code_with(rows, atoms)
        return self.model._objective(codes, float(squared_errors(rows, codes, atoms).sum()))

    def _rank(self, atoms: np.ndarray, by_atom: sparse.csc_array, errors: np.ndarray) -> tuple[np.ndarray, ...]:
        """Atoms from the easiest to lose, atoms from the most overloaded, and each atom's nearest."""

        def nearest(part: slice) -> tuple[np.ndarray, np.ndarray]:
            distances = self.model._squared_distances(atoms[part], atoms)
            np.fill_diagonal(distances[:, part.start :], np.inf)
            return distances.argmin(axis=1), distances.min(axis=1)

        neighbours, distances = map(np.concatenate, zip(*map_blocks(nearest, len(atoms), 256)))
        energies = by_atom.astype(np.float64).power(2)
        shares = energies.T @ (errors / np.maximum(energies.sum(axis=1), 1e-300))
        removal_costs = energies.sum(axis=0) * distances
        return np.argsort(removal_costs, kind="stable"), np.argsort(-shares, kind="stable"), neighbours

    def attempt(self, rows: Rows, atoms: np.ndarray, thorough: bool) -> int:
        """Try moves on the atoms, in place. Returns how many were kept."""
        self.backoff -= 1
        if len(atoms) < 2 or (self.backoff > 0 and not thorough):
            return 0
        codes = self.model._code_with(rows, atoms)
        by_atom = codes.tocsc()
        redundant, overloaded, neighbours = self._rank(atoms, by_atom, squared_errors(rows, codes, atoms))
        kept = failed = 0
        touched: set[int] = set()
        while failed < (THOROUGH_TRIALS if thorough else TRIALS):
            # After failures, look further down both lists.
            removed = self._pick(redundant, touched, (failed + self.failures) // 2)
            split = self._pick(overloaded, touched if removed is None else touched | {removed}, failed + self.failures)
            if removed is None or split is None:
                break
            free = np.unique([removed, split, neighbours[removed]])
            if self._try(rows, atoms, by_atom, removed, split, free):
                touched.update(free.tolist())
                kept, failed, self.failures = kept + 1, 0, 0
            else:
                failed += 1
        self.failures += not kept
        self.backoff = min(self.failures, MAX_BACKOFF)
        return kept

    def _pick(self, ranked: np.ndarray, barred: set[int], reach: int) -> int | None:
        allowed = [atom for atom in ranked[: len(barred) + reach + 1].tolist() if atom not in barred][: reach + 1]
        return allowed[self.generator.integers(len(allowed))] if allowed else None

    def _try(
        self, rows: Rows, atoms: np.ndarray, by_atom: sparse.csc_array, removed: int, split: int, free: np.ndarray
    ) -> bool:
        users = by_atom[:, [split]]
        if users.nnz < 2:
            return False
        user_rows = np.array(rows[users.indices], atoms.dtype)
        residual = residuals(user_rows, self.model._code_with(user_rows, atoms), atoms).astype(np.float64)
        direction = _principal_direction(residual, self.generator)
        offset = direction * np.linalg.norm(residual @ direction) / np.linalg.norm(users.data.astype(np.float64))
        moved = atoms.copy()
        moved[[split, removed]] = self.model._as_atoms(atoms[split] + np.outer([1, -1], offset))
        local = np.array(rows[np.unique(by_atom[:, free].indices)], atoms.dtype)
        cost = self._cost(local, moved, free, LOCAL_ITERATIONS) * (1 + MIN_GAIN)
        # The move must also beat the same iterations without it.
        if any(cost >= self._cost(local, atoms.copy(), free, iterations) for iterations in (0, LOCAL_ITERATIONS)):
            return False
        self.model._forget(free, atoms[free])
        atoms[:] = moved
        return True
