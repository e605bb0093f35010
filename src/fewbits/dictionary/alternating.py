"""The one loop that learns classical dictionaries: code the rows, then refit the atoms."""

import time
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fewbits.dictionary.base import Dictionary
from fewbits.dictionary.codes import residuals, squared_errors, unit_rows
from fewbits.dictionary.dct import dct_dictionary
from fewbits.dictionary.escape import Escape
from fewbits.io.outputs import Json
from fewbits.io.rows import Rows, check_not_tiny, checked_rows, float_type, sample_rows
from fewbits.runtime.errors import InputError, check_amount, check_choice, check_count
from fewbits.runtime.memory import require_memory
from fewbits.runtime.progress import progress
from fewbits.runtime.threads import serial_blas

STALLED = 0.005  # an iteration that lowers the objective by less than this share is followed by escape moves


class AlternatingDictionary(Dictionary):
    """A subclass gives a coder and an atom update. The defaults here are for atoms that are directions."""

    n_components: int
    max_iter: int | None
    init: str | ArrayLike
    escape: bool
    tol: float
    verbose: bool
    _inits: tuple[str, ...] = ("data", "dct")

    def _code_with(self, rows: Rows, atoms: np.ndarray) -> sparse.csr_array:
        raise NotImplementedError

    def _refit(self, rows: Rows, codes: sparse.csr_array, atoms: np.ndarray) -> None:
        """Move the atoms, in place, to fit these rows and codes."""
        raise NotImplementedError

    def _objective(self, codes: sparse.csr_array, squared_error: float) -> float:
        return squared_error

    def _as_atoms(self, vectors: np.ndarray) -> np.ndarray:
        atoms = unit_rows(vectors)
        atoms[~atoms.any(axis=1), 0] = 1
        return atoms

    def _squared_distances(self, some: np.ndarray, atoms: np.ndarray) -> np.ndarray:
        return 1 - (some @ atoms.T) ** 2

    def _replacements(self, rows: np.ndarray, residual: np.ndarray) -> np.ndarray:
        return unit_rows(residual)

    def _batches(self, rows: Rows, generator: np.random.Generator) -> Iterator[Rows]:
        yield rows

    def _learn(self, batch: Rows, codes: sparse.csr_array, atoms: np.ndarray, online: bool) -> None:
        self._refit(batch, codes, atoms)

    def _forget(self, replaced: np.ndarray, before: np.ndarray) -> None:
        """Drop whatever is remembered of these atoms, which were `before`."""

    def _iterations(self, n_rows: int) -> int:
        """The most to run."""
        return self.max_iter or 0

    def check_options(self) -> None:
        """Raise what `fit` would raise for these options."""
        check_count("n_components", self.n_components)
        check_count("max_iter", self._iterations(1))
        check_amount("tol", self.tol, zero=True)
        if isinstance(self.init, str):
            check_choice("init", self.init, self._inits)

    def stored_options(self) -> Json:
        init = self.init if isinstance(self.init, str) else np.asarray(self.init, float)  # it may be a DataFrame
        return super().stored_options() | {"init": init}

    def _sampled_atoms(self, rows: Rows, generator: np.random.Generator) -> np.ndarray:
        """Different rows of the data, and random directions if there are too few."""
        sample = generator.permutation(sample_rows(rows, 2 * self.n_components, generator))
        directions = unit_rows(sample.astype(np.float64))
        _, distinct = np.unique(directions.round(6), axis=0, return_index=True)
        directions = directions[np.sort(distinct)]
        atoms = directions[directions.any(axis=1)][: self.n_components]
        return np.vstack([atoms, generator.standard_normal((self.n_components - len(atoms), rows.shape[1]))])

    def _first_atoms(self, rows: Rows, generator: np.random.Generator) -> np.ndarray:
        check_not_tiny(rows)
        shape = self.n_components, rows.shape[1]
        require_memory(32 * shape[0] * shape[1], f"{shape[0]:,} atoms of {shape[1]:,} values")
        if not isinstance(self.init, str):
            atoms = checked_rows(self.init, "init", vector=True)[:]
            atoms = atoms.T if np.ndim(self.init) == 1 and shape[1] == 1 else atoms
            if atoms.shape != shape:
                raise InputError(f"init has shape {atoms.shape}, but n_components and X call for {shape}.")
        elif self.init == "dct":
            side = round(shape[1] ** 0.5)
            atoms = dct_dictionary((side, side) if side**2 == shape[1] else shape[1], shape[0])
        else:
            atoms = self._sampled_atoms(rows, generator)
        return self._as_atoms(np.array(atoms, np.float64, order="C")).astype(float_type(rows))

    def _iterate(self, batches: Iterator[Rows], atoms: np.ndarray, whole: Rows | None) -> dict[str, float]:
        """Code and refit each batch, and then replace the atoms that none used."""
        uses = np.zeros(len(atoms), np.int64)
        figures = {"squared_error": 0.0, "objective": 0.0}
        n_rows = 0
        for batch in batches:
            codes = self._code_with(batch, atoms)
            errors = squared_errors(batch, codes, atoms)
            figures["squared_error"] += float(errors.sum())
            figures["objective"] += self._objective(codes, float(errors.sum()))
            uses += np.bincount(codes.indices, minlength=len(atoms))
            n_rows += len(batch)
            self._learn(batch, codes, atoms, online=batch is not whole)
        if whole is not None:
            self._replace(np.flatnonzero(uses == 0), batch, errors, atoms)
        return figures | {"l0": float(uses.sum() / n_rows), "unused": int(np.sum(uses == 0))}

    def _replace(self, unused: np.ndarray, rows: Rows, errors: np.ndarray, atoms: np.ndarray) -> None:
        if len(unused):
            worst = np.array(rows[np.argsort(-errors, kind="stable")[: len(unused)]], atoms.dtype)
            residual = residuals(worst, self._code_with(worst, atoms), atoms)
            lacking = np.abs(residual).max(axis=1) > 100 * np.finfo(atoms.dtype).eps * np.abs(worst).max(axis=1)
            replaced = unused[: lacking.sum()]
            self._forget(replaced, atoms[replaced])
            atoms[replaced] = self._replacements(worst[lacking], residual[lacking])

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Learn atoms from the rows of X, starting afresh."""
        self.check_options()
        rows = self._rows(X, reset=True)
        generator = np.random.default_rng(self._seed())
        iterations = self._iterations(len(rows))
        history, began = [], time.monotonic()
        with serial_blas(), progress("Learning", self.verbose) as update:
            atoms = self._first_atoms(rows, generator)
            escape = Escape(self, generator)
            last = np.inf
            for iteration in range(1, iterations + 1):
                before = atoms.copy()
                figures = self._iterate(self._batches(rows, generator), atoms, rows)
                gain, last = last - figures["objective"], figures["objective"]
                # A greedy coder can make the objective rise a little without having converged.
                converged = abs(gain) <= self.tol * last or np.array_equal(atoms, before)
                moves = 0
                if self.escape and iteration < iterations and (converged or gain < STALLED * last):
                    moves = escape.attempt(self._escape_rows(rows, generator), atoms, thorough=converged)
                history.append({"iteration": iteration, "seconds": time.monotonic() - began, **figures, "moves": moves})
                update(iteration / iterations)
                if converged and not moves:
                    break
        self.components_, self.history_, self.n_iter_ = atoms, history, len(history)
        self.trained_on_ = {"rows": len(rows), "columns": rows.shape[1]}
        return self

    def _escape_rows(self, rows: Rows, generator: np.random.Generator) -> Rows:
        return rows

    def _code(self, rows: Rows) -> sparse.csr_array:
        return self._code_with(rows, self.components_.astype(float_type(rows), copy=False))

    @property
    def n_parameters_(self) -> int:
        """A unit atom has one free value fewer than it has values."""
        return self.components_.size - len(self.components_)

    def _check_restored(self) -> None:
        self.check_options()
        self._require_shapes(components_=(len(self.components_), self.n_features_in_))
