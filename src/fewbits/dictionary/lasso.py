"""Dictionary learning with an L1 penalty, in full batches or online (Mairal et al. 2010)."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, field
from math import ceil
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fewbits.dictionary.alternating import AlternatingDictionary
from fewbits.dictionary.coders import Coder
from fewbits.dictionary.codes import squared_errors
from fewbits.estimator import options
from fewbits.io.rows import Rows, block_rows, sample_rows
from fewbits.kernels.atoms import add_statistics, least_squares_sweep
from fewbits.runtime.errors import InputError, check_choice, check_count
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks, serial_blas

MIN_BATCHES = 8  # with fewer, the rows are one batch
FULL_ITERATIONS, ONLINE_STEPS = 50, 600
FORGETTING = 10  # the batch of step s counts as (s / now) ** FORGETTING, since it was coded with older atoms
ESCAPE_ROWS = 40  # for each atom, when learning online
IDLE_ROWS = 50  # for each atom: how long partial_fit waits before it replaces unused ones


class _Statistics:
    """ZᵀZ and ZᵀX, which are all that the best atoms depend on."""

    def __init__(self, atoms: np.ndarray) -> None:
        require_memory(8 * len(atoms) ** 2, f"the products of {len(atoms):,} atoms")
        self.code_products, self.row_products = np.zeros((len(atoms), len(atoms))), np.zeros(atoms.shape)

    def refit(self, rows: Rows, codes: sparse.csr_array, atoms: np.ndarray, sweeps: int) -> None:
        for part in blocks(len(rows), block_rows(rows)):
            block = np.array(rows[part], atoms.dtype, order="C")
            add_statistics(
                self.code_products, self.row_products, codes.indptr[part.start :], codes.indices, codes.data, block
            )
        for _ in range(sweeps):
            least_squares_sweep(self.code_products, self.row_products, atoms)


@options
class LassoDictionary(AlternatingDictionary):
    """Minimises ½‖x − z·atoms‖² + alpha·‖z‖₁ over codes and atoms. Atoms have length 1, or the penalty would vanish.

    Parameters
    ----------
    n_components
        The number of atoms.
    alpha
        The penalty, in the units of the data.
    coder
        lasso is exact, and ista takes gradient steps.
    max_iter
        The most passes over the rows. By default 50 full batches, or enough for 600 steps online.
    batch_size
        Rows in a step. With None, or with under eight batches of rows, all rows are one batch.
    init
        The first atoms: data draws rows, and dct gives cosines (2-D for a square width). From Python, also an array.
    escape
        Leave local minima.
    positive
        Keep codes non-negative.
    tol
        Stop when a pass changes the objective by less than this share.
    random_state
        The seed.
    verbose
        Show progress on standard error.
    """

    n_components: int = 256
    alpha: float = 0.15
    coder: str = "lasso"
    _: KW_ONLY
    max_iter: int | None = None
    batch_size: int | None = 512
    init: str | ArrayLike = "data"
    escape: bool = True
    positive: bool = False
    tol: float = 1e-6
    random_state: int | None = None
    verbose: bool = False
    _statistics: _Statistics | None = field(default=None, init=False)

    def _coder(self) -> Coder:
        return Coder(self.coder, alpha=self.alpha, positive=self.positive)

    def check_options(self) -> None:
        check_choice("coder", self.coder, ("lasso", "ista"))
        check_count("batch_size", self.batch_size, optional=True)
        super().check_options()
        self._coder()

    def _n_batches(self, n_rows: int) -> int:
        n_batches = ceil(n_rows / (self.batch_size or n_rows))
        return n_batches if n_batches >= MIN_BATCHES else 1

    def _iterations(self, n_rows: int) -> int:
        if self.max_iter is not None:
            return self.max_iter
        return min(FULL_ITERATIONS, ceil(ONLINE_STEPS / self._n_batches(n_rows)))

    def _batches(self, rows: Rows, generator: np.random.Generator) -> Iterator[Rows]:
        if (n_batches := self._n_batches(len(rows))) == 1:
            yield rows
        else:
            yield from (rows[np.sort(batch)] for batch in np.array_split(generator.permutation(len(rows)), n_batches))

    def _escape_rows(self, rows: Rows, generator: np.random.Generator) -> Rows:
        if self._n_batches(len(rows)) == 1:
            return rows
        return sample_rows(rows, ESCAPE_ROWS * self.n_components, generator)

    def _code_with(self, rows: Rows, atoms: np.ndarray) -> sparse.csr_array:
        return self._coder()(rows, atoms)

    def _objective(self, codes: sparse.csr_array, squared_error: float) -> float:
        return self._coder().objective(codes, squared_error)

    def _refit(self, rows: Rows, codes: sparse.csr_array, atoms: np.ndarray) -> None:
        _Statistics(atoms).refit(rows, codes, atoms, sweeps=3)

    def _learn(self, batch: Rows, codes: sparse.csr_array, atoms: np.ndarray, online: bool) -> None:
        if not online:
            return self._refit(batch, codes, atoms)
        if self._statistics is None:
            self._statistics = _Statistics(atoms)
            # Rows that the present atoms fit exactly stand in for the past, so that one batch cannot undo it.
            weight = np.sum(codes.data.astype(np.float64) ** 2) / len(atoms) * (1 + self.n_steps_ / FORGETTING)
            np.fill_diagonal(self._statistics.code_products, weight)
            self._statistics.row_products += weight * atoms
        self.n_steps_ += 1
        kept = (1 - 1 / (self.n_steps_ + FORGETTING)) ** FORGETTING
        self._statistics.code_products *= kept
        self._statistics.row_products *= kept
        self._statistics.refit(batch, codes, atoms, sweeps=1)

    def _forget(self, replaced: np.ndarray, before: np.ndarray) -> None:
        if self._statistics is not None:
            statistics = self._statistics
            statistics.row_products -= statistics.code_products[:, replaced] @ before
            statistics.row_products[replaced] = 0
            statistics.code_products[replaced] = statistics.code_products[:, replaced] = 0

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Learn atoms from the rows of X, starting afresh."""
        self._statistics = None
        self.n_steps_ = 0
        super().fit(X)
        if self.history_[-1]["l0"] == 0 and self.history_[-1]["squared_error"] > 0:
            rms_length = (self.history_[-1]["squared_error"] / self.trained_on_["rows"]) ** 0.5
            raise InputError(
                f"alpha = {self.alpha:g} makes every code zero, so nothing was learned. It is in the units of the "
                f"data, whose rows have a length of about {rms_length:.2g}. Try alpha = {0.15 * rms_length:.2g}."
            )
        self._statistics = None
        self.n_steps_ = max(self.n_steps_, self.n_iter_ * FORGETTING)
        return self

    def partial_fit(self, X: ArrayLike, y: None = None) -> Self:
        """One online step on the batch X."""
        self.check_options()
        fitted = self.__sklearn_is_fitted__()
        if fitted and self.n_components != len(self.components_):
            raise InputError("n_components cannot change between calls of partial_fit. Call fit to start anew.")
        rows = self._rows(X, reset=not fitted)
        with serial_blas():
            if not fitted:
                self.components_ = self._first_atoms(rows, np.random.default_rng(self._seed()))
                self.history_, self.n_steps_, self.trained_on_ = [], 0, {"rows": 0, "columns": rows.shape[1]}
            atoms, rows = self.components_, np.asarray(rows[:], self.components_.dtype)
            self.history_.append(self._iterate(iter([rows]), atoms, None))
            period = IDLE_ROWS * len(atoms)
            if self._statistics and self.trained_on_["rows"] % period + len(rows) >= period:
                energies = self._statistics.code_products.diagonal()
                idle = np.flatnonzero(energies < 1e-3 * np.median(energies))
                self._replace(idle, rows, squared_errors(rows, self._code(rows), atoms), atoms)
        self.trained_on_["rows"] += len(rows)
        return self
