"""K-SVD (Aharon, Elad and Bruckstein 2006)."""

from collections.abc import Callable
from dataclasses import KW_ONLY

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike
from scipy import sparse

from fewbits.dictionary.alternating import AlternatingDictionary
from fewbits.dictionary.coders import GREEDY, Coder
from fewbits.dictionary.codes import residuals, unit_rows
from fewbits.estimator import options
from fewbits.io.outputs import Json
from fewbits.io.rows import Rows
from fewbits.kernels.atoms import power_sweep
from fewbits.kernels.sparse import by_column
from fewbits.runtime.errors import InputError
from fewbits.runtime.memory import require_memory

POWER_STEPS = 2


def exact_sweep(
    residual: np.ndarray, starts: np.ndarray, rows: np.ndarray, values: np.ndarray, atoms: np.ndarray
) -> None:
    """Each atom in turn becomes the first singular vector of what its users lack without it."""
    for atom, first, last in zip(atoms, starts, starts[1:]):
        target = residual[rows[first:last]] + np.outer(values[first:last].astype(np.float64), atom)
        if target.any():
            side = target if len(target) < len(atom) else target.T
            vector = scipy.linalg.eigh(side @ side.T, subset_by_index=[len(side) - 1] * 2)[1].T
            vector = unit_rows(vector @ target if side is target else vector)[0]
            atom[:] = vector * np.copysign(1, vector @ atom)
            residual[rows[first:last]] = target - np.outer(target @ atom, atom)


@options
class KSVD(AlternatingDictionary):
    """A dictionary whose atoms are refitted one at a time, each together with its weights.

    Parameters
    ----------
    n_components
        The number of atoms.
    k
        The most atoms in a code, for the greedy coders.
    coder
        A method of sparse_code. From Python, also a function from (X, atoms) to codes.
    max_iter
        The most iterations.
    init
        The first atoms: data draws rows, and dct gives cosines (2-D for a square width). From Python, also an array.
    escape
        Leave local minima, and refit by power steps. Without it, this is the textbook algorithm with exact SVDs.
    max_error
        Stop a code at this squared residual.
    alpha
        The penalty, for the coders lasso and ista.
    positive
        Keep codes non-negative.
    tol
        Stop when an iteration changes the objective by less than this share.
    random_state
        The seed.
    verbose
        Show progress on standard error.
    """

    n_components: int = 256
    k: int | None = 8
    coder: str | Callable[[np.ndarray, np.ndarray], ArrayLike | sparse.sparray] = "omp"
    max_iter: int = 20
    init: str | ArrayLike = "data"
    escape: bool = True
    _: KW_ONLY
    max_error: float | None = None
    alpha: float | None = None
    positive: bool = False
    tol: float = 1e-6
    random_state: int | None = None
    verbose: bool = False

    def _coder(self) -> Coder:
        k = self.k if self.coder in GREEDY else None
        return Coder(str(self.coder), k, self.max_error, self.alpha, self.positive)

    def check_options(self) -> None:
        super().check_options()
        if not callable(self.coder):
            self._coder()

    def _code_with(self, rows: Rows, atoms: np.ndarray) -> sparse.csr_array:
        if not callable(self.coder):
            return self._coder()(rows, atoms)
        codes = sparse.csr_array(self.coder(np.array(rows[:], atoms.dtype), atoms.copy()), dtype=atoms.dtype, copy=True)
        if codes.shape != (len(rows), len(atoms)) or not np.isfinite(codes.data).all():
            raise InputError(
                f"the coder must return finite codes of shape {len(rows), len(atoms)}; it gave {codes.shape}."
            )
        codes.check_format()
        codes.sum_duplicates()
        codes.eliminate_zeros()
        return codes

    def _objective(self, codes: sparse.csr_array, squared_error: float) -> float:
        return squared_error if callable(self.coder) else self._coder().objective(codes, squared_error)

    def _refit(self, rows: Rows, codes: sparse.csr_array, atoms: np.ndarray) -> None:
        require_memory(len(rows) * atoms[0].nbytes, "K-SVD's residuals")
        starts, users, entries = by_column(codes.indptr, codes.indices, len(atoms))
        problem = residuals(rows, codes, atoms), starts, users, codes.data[entries], atoms
        if self.escape:
            power_sweep(*problem, POWER_STEPS)
        else:
            exact_sweep(*problem)

    def stored_options(self) -> Json:
        if callable(self.coder):
            raise InputError("a function cannot be saved as the coder. Name one first: set_params(coder='omp').")
        return super().stored_options()
