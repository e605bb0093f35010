"""Sparse coding with given atoms."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy import sparse

from fewbits.dictionary.codes import Entries, stack_codes
from fewbits.io.rows import Rows, as_rows, check_finite, checked_rows, float_type
from fewbits.kernels import active_set, pursuit
from fewbits.kernels.lanes import aligned_zeros, padded
from fewbits.kernels.shrink import shrink
from fewbits.kernels.sparse import squared_lengths
from fewbits.runtime.errors import InputError, check_amount, check_choice, check_count
from fewbits.runtime.threads import map_blocks

GREEDY = {"mp": pursuit.MP, "omp": pursuit.OMP, "ols": pursuit.OLS}
TAKES = dict.fromkeys(GREEDY, ("k", "max_error")) | {
    "lasso": ("alpha",),
    "ista": ("alpha",),
    "basis_pursuit": ("max_error",),
}
LARGEST_GRAM = 2**30  # bytes
BLOCK_CORRELATIONS = 2**18  # they stay in cache between the product and the pursuit
ISTA_TOLERANCE = {4: 1e-5, 8: 1e-8}  # on the optimality condition, relative to the signal, by the size of a float
ISTA_STEPS = 2000
LEAST_THRESHOLD = 1000  # times the tolerance
BlockCoder = Callable[[np.ndarray, np.ndarray | None], Entries]  # from rows, and which entries are known, to codes


def _fill_gram(gram: np.ndarray, columns: np.ndarray, part: slice) -> None:
    """These rows from the diagonal on, and their mirror image."""
    np.matmul(columns.T[part], columns[:, part.start :], out=gram[part, part.start :])
    gram[part.stop :, part] = gram[part, part.stop : len(gram)].T


def _ista_coder(
    atoms: np.ndarray, dtype: DTypeLike, alpha: float, positive: bool, max_iter: int | None, momentum: bool
) -> BlockCoder:
    """The lasso by gradient steps and soft thresholds. Without `max_iter`, the exact coder takes over slow rows."""
    exact = np.asarray(atoms, np.float64)
    smaller_gram = exact.T @ exact if len(exact) > exact.shape[1] else exact @ exact.T
    norm = np.sqrt(np.linalg.eigvalsh(smaller_gram)[-1]) or 1.0
    scaled = (exact / norm).astype(dtype)  # so that the safe step is 1
    longest_atom = np.sqrt(squared_lengths(scaled).max())
    tolerance = max(ISTA_TOLERANCE[scaled.itemsize] * longest_atom, 4 * np.finfo(scaled.dtype).eps)

    def code(block: np.ndarray, known: np.ndarray | None) -> Entries:
        signals = np.array(block, dtype, order="C")
        lengths = np.sqrt(squared_lengths(signals))
        lengths[lengths == 0] = 1
        signals /= lengths[:, None]
        thresholds = np.minimum(alpha / norm / lengths, 2).astype(dtype)
        finished, codes, lookahead = np.zeros((3, len(signals), len(scaled)), dtype)
        unconverged, ages = np.arange(len(signals)), np.zeros(len(signals))
        for _ in range(max_iter or ISTA_STEPS):
            residual = signals - lookahead @ scaled
            if known is not None:
                residual *= known[unconverged]
            steps = shrink(codes, lookahead, residual @ scaled.T, thresholds, ages, bool(positive), bool(momentum))
            moving = steps > tolerance
            if not moving.all():  # each row stops on its own, so that its code does not depend on the others
                finished[unconverged[~moving]] = codes[~moving]
                unconverged, signals, codes, lookahead, thresholds, ages = (
                    array[moving] for array in (unconverged, signals, codes, lookahead, thresholds, ages)
                )
                if not len(unconverged):
                    break
        finished[unconverged] = codes
        finished *= (lengths / norm)[:, None]
        if max_iter is None:
            # Steps as small as the threshold may fall below the tolerance long before the optimum.
            slow = np.union1d(unconverged, np.flatnonzero(alpha / norm / lengths < LEAST_THRESHOLD * tolerance))
            if len(slow):
                lasso = Coder("lasso", alpha=alpha, positive=positive)
                finished[slow] = lasso(block[slow], atoms, None if known is None else known[slow]).toarray()
        rows, indices = finished.nonzero()
        return np.bincount(rows, minlength=len(finished)), indices.astype(np.int32), finished[rows, indices]

    return code


@dataclass(frozen=True)
class Coder:
    """A method and its stopping rule. Calling it codes rows that are already checked."""

    method: str
    k: int | None = None
    max_error: float | None = None
    alpha: float | None = None
    positive: bool = False
    max_iter: int | None = None
    momentum: bool = True

    def __post_init__(self) -> None:
        check_choice("method", self.method, TAKES)
        check_count("k", self.k, optional=True)
        check_amount("max_error", self.max_error, zero=True, optional=True)
        check_amount("alpha", self.alpha, zero=True, optional=True)
        check_count("max_iter", self.max_iter, optional=True)
        given = [name for name in ("k", "max_error", "alpha") if getattr(self, name) is not None]
        wanted = " or ".join(TAKES[self.method])
        if extra := [name for name in given if name not in TAKES[self.method]]:
            raise InputError(f"{self.method} takes {wanted}, not {extra[0]}.")
        if not given and self.method != "basis_pursuit":
            raise InputError(f"{self.method} needs {wanted}.")
        if self.positive and self.method == "ols":
            raise InputError("ols cannot keep codes non-negative. Use omp.")

    def objective(self, codes: sparse.csr_array, squared_error: float) -> float:
        """What learning lowers. Where the error is fixed by max_error, that is the size of the codes."""
        if self.method in GREEDY:
            return squared_error + (self.max_error or 0) * codes.nnz
        size = float(np.abs(codes.data).sum(dtype=np.float64))
        return size if self.alpha is None else squared_error / 2 + self.alpha * size

    def __call__(self, rows: Rows, atoms: np.ndarray, known: np.ndarray | None = None) -> sparse.csr_array:
        dtype = float_type(rows)
        code = self.prepare(atoms, dtype, len(rows), masked=known is not None)

        def block(part: slice) -> Entries:
            if known is None:
                return code(rows[part], None)
            return code(np.where(known[part], rows[part], 0), np.array(known[part], order="C"))

        cached_rows = max(128, BLOCK_CORRELATIONS // max(atoms.shape))
        size = min(cached_rows, max(32, ceil(len(rows) / 4)))  # a small batch is shared out too
        return stack_codes(map_blocks(block, len(rows), size), len(atoms), dtype)

    def prepare(self, atoms: np.ndarray, dtype: DTypeLike, n_rows: int, masked: bool = False) -> BlockCoder:
        """A function from a block of rows, and their mask or None, to their codes."""
        if self.method == "ista":
            return _ista_coder(atoms, dtype, self.alpha or 0, self.positive, self.max_iter, self.momentum)
        n_atoms, dim = atoms.shape
        greedy = self.method in GREEDY
        if self.method == "basis_pursuit":
            dtype = np.float64  # its last steps are below float32's precision
        lengths = np.sqrt(np.einsum("ij,ij->i", atoms, atoms, dtype=np.float64))
        # Greedy coders see unit atoms. An L1 penalty depends on the atoms' lengths, so there all share one scale.
        scales = 1 / np.where(lengths > 0, lengths, 1) if greedy else np.full(n_atoms, 1 / (lengths.max() or 1))
        columns = aligned_zeros((dim, padded(n_atoms)), dtype)
        np.multiply(atoms.T, scales, out=columns[:, :n_atoms], casting="same_kind")
        k = min(self.k or n_atoms, n_atoms, n_atoms if self.method == "mp" else dim)
        # Without the Gram matrix each step computes its own row of it, several times less efficiently.
        with_gram = not masked and 5 * n_rows * min(k, 16) > n_atoms and n_atoms**2 * columns.itemsize <= LARGEST_GRAM
        gram = aligned_zeros((n_atoms * with_gram, columns.shape[1]), dtype)
        map_blocks(lambda part: _fill_gram(gram, columns, part), len(gram), 512)
        energies = np.einsum("ij,ij->j", columns, columns)[None]
        squares = columns**2 if masked else None
        target = float(self.max_error or 0)
        if self.method == "lasso":
            solve, rule, target = active_set.solve_active_set, active_set.LASSO, (self.alpha or 0) * scales[0]
        elif self.method == "basis_pursuit":
            solve, rule = active_set.solve_active_set, active_set.BASIS_PURSUIT
        elif self.method == "omp" and self.positive:
            solve, rule = active_set.solve_active_set, active_set.POSITIVE_OMP
        else:
            solve, rule = pursuit.pursue, GREEDY[self.method]

        def code(block: np.ndarray, known: np.ndarray | None) -> Entries:
            signals = np.array(block, dtype, order="C")  # always writable, so that the kernel is compiled once
            seen = (np.empty((0, 0), bool), energies) if known is None else (known, known.astype(dtype) @ squares)
            return solve(
                signals, signals @ columns, gram, columns, *seen, scales, rule, int(k), target, bool(self.positive)
            )

        return code


def sparse_code(
    X: ArrayLike,
    atoms: ArrayLike,
    method: str = "omp",
    *,
    k: int | None = None,
    max_error: float | None = None,
    alpha: float | None = None,
    positive: bool = False,
    missing: ArrayLike | None = None,
    max_iter: int | None = None,
    momentum: bool = True,
) -> sparse.csr_array:
    """Sparse codes z, one row for each row x of X, such that x ≈ z @ atoms. One vector counts as one row.

    Parameters
    ----------
    method
        mp, omp and ols add atoms greedily, until there are k or the squared residual is at most max_error.
        lasso (exact) and ista minimise ½‖x − z·atoms‖² + alpha·‖z‖₁.
        basis_pursuit minimises ‖z‖₁ with a squared residual of at most max_error, by default 0.
    positive
        Keep the codes non-negative. Every method but ols can.
    missing
        True where an entry is to be ignored, in the shape of X or of one row. X may be NaN there.
    max_iter, momentum
        For ista: the most steps, and whether to accelerate them as FISTA does. Without max_iter, a row that has not
        converged in 2,000 steps is solved by lasso.
    """
    coder = Coder(method, k, max_error, alpha, positive, max_iter, momentum)
    rows = as_rows(X, vector=True)
    matrix = checked_rows(atoms, "atoms")[:]
    if rows.shape[1] != matrix.shape[1]:
        raise InputError(f"X has {rows.shape[1]} columns, but the atoms have {matrix.shape[1]}. Atoms are rows.")
    known = None
    if missing is not None:
        mask = np.asarray(missing)
        if mask.shape not in (rows.shape, rows.shape[1:]) or mask.dtype != bool:
            raise InputError(f"missing must be booleans of shape {rows.shape}, not {mask.dtype} of {mask.shape}.")
        known = np.broadcast_to(~mask, rows.shape)
    check_finite(rows, known=known)
    return coder(rows, matrix, known)
