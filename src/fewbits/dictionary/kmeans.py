"""k-means: the dictionary whose code is one nearest atom, with weight 1."""

from collections.abc import Callable
from dataclasses import KW_ONLY

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fewbits.dictionary.alternating import AlternatingDictionary
from fewbits.dictionary.codes import stack_codes
from fewbits.estimator import options
from fewbits.io.rows import Rows, block_rows, sample_rows
from fewbits.kernels.sparse import squared_lengths
from fewbits.runtime.threads import map_blocks

SEEDING_ROWS = 20  # for each centre
SEEDING_WIDTH = 128


def _ranked_distances(atoms: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function giving squared distances up to a scale and a constant for each row."""
    origin = atoms.mean(axis=0)  # far from the origin, the expanded square would lose every digit
    size = float(np.abs(atoms - origin).max()) or 1.0
    scaled = (atoms - origin) / size
    columns, offsets = -2 * scaled.T / size, squared_lengths(scaled).astype(atoms.dtype)

    def distances(rows: np.ndarray) -> np.ndarray:
        squares = (rows - origin) @ columns
        squares += offsets
        return squares

    return distances


@options
class KMeans(AlternatingDictionary):
    """Lloyd's algorithm. components_ are the centres, and transform gives a 1 at each row's nearest.

    Parameters
    ----------
    n_components
        The number of centres.
    init
        The first centres: k-means++ spreads them out, and data draws rows. From Python, also an array.
    max_iter
        The most iterations.
    escape
        Leave local minima, by moving a spare centre into a crowded cluster.
    tol
        Stop when an iteration changes the error by less than this share.
    random_state
        The seed.
    verbose
        Show progress on standard error.
    """

    _inits = ("k-means++", "data")

    n_components: int = 8
    init: str | ArrayLike = "k-means++"
    _: KW_ONLY
    max_iter: int = 100
    escape: bool = True
    tol: float = 1e-4
    random_state: int | None = None
    verbose: bool = False

    def _sampled_atoms(self, rows: Rows, generator: np.random.Generator) -> np.ndarray:
        sample = sample_rows(rows, max(SEEDING_ROWS * self.n_components, 4096), generator).astype(np.float64)
        if self.init == "data" or len(sample) <= self.n_components:
            return sample[np.resize(generator.permutation(len(sample)), self.n_components)]
        from sklearn.cluster import kmeans_plusplus

        seed = int(generator.integers(2**31))
        points = sample - sample.mean(axis=0)
        if points.shape[1] > 2 * SEEDING_WIDTH:  # a random projection keeps distances well enough to start from
            points = points @ generator.standard_normal((points.shape[1], SEEDING_WIDTH))
        return sample[kmeans_plusplus(points, self.n_components, random_state=seed)[1]]

    def _code_with(self, rows: Rows, atoms: np.ndarray) -> sparse.csr_array:
        distances = _ranked_distances(atoms)
        size = max(64, 2**17 // max(atoms.shape))
        nearest = np.concatenate(map_blocks(lambda part: distances(rows[part]).argmin(axis=1), len(rows), size))
        entries = np.ones(len(rows), np.int32), nearest.astype(np.int32), np.ones(len(rows), atoms.dtype)
        return stack_codes([entries], len(atoms), atoms.dtype)

    def _refit(self, rows: Rows, codes: sparse.csr_array, atoms: np.ndarray) -> None:
        def sums(part: slice) -> np.ndarray:
            return codes[part].T @ rows[part].astype(np.float64)

        counts = np.bincount(codes.indices, minlength=len(atoms))
        totals = np.sum(map_blocks(sums, len(rows), max(block_rows(rows), 16 * len(atoms))), axis=0)
        atoms[counts > 0] = totals[counts > 0] / counts[counts > 0, None]

    def _as_atoms(self, vectors: np.ndarray) -> np.ndarray:
        return vectors

    def _squared_distances(self, some: np.ndarray, atoms: np.ndarray) -> np.ndarray:
        distances = _ranked_distances(atoms)(some)
        return distances - distances.min(axis=1, keepdims=True)  # each is at distance 0 from itself

    def _replacements(self, rows: np.ndarray, residual: np.ndarray) -> np.ndarray:
        return rows

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The number of each row's nearest centre."""
        return self.transform(X).indices

    @property
    def n_parameters_(self) -> int:
        return self.components_.size
