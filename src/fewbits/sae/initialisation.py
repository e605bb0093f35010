"""First weights: atoms spread over the data as by k-means++, and an encoder that is their dual."""

import numpy as np
import scipy.linalg

from fewbits.dictionary.codes import unit_rows
from fewbits.runtime.threads import map_blocks

ROUNDS = 6
RIDGE = 0.3  # of the mean variance, so that whitening does not blow up empty directions
MOST_SPREAD = 16384  # choosing costs rows x atoms, so the atoms past this many are drawn evenly


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.concatenate(map_blocks(lambda rows: a[rows] @ b, len(a), 512))


def precision(sample: np.ndarray) -> np.ndarray:
    """The inverse of the regularised covariance of the rows' directions."""
    directions = unit_rows(sample)
    dim = sample.shape[1]
    covariance = product(directions.T, directions) * (dim / len(sample))
    covariance.flat[:: dim + 1] += RIDGE + dim / len(sample)
    return np.ascontiguousarray(scipy.linalg.inv(covariance, assume_a="pos"), np.float32)


def duals(atoms: np.ndarray, inverse_covariance: np.ndarray) -> np.ndarray:
    """Encoder rows that measure the likeness to each atom in whitened space."""
    rows = product(atoms, inverse_covariance)
    return rows / np.sqrt(np.maximum(np.einsum("ij,ij->i", rows, atoms), 1e-30))[:, None]


def _best_match(points: np.ndarray, readers: np.ndarray) -> np.ndarray:
    return np.concatenate(map_blocks(lambda rows: (points[rows] @ readers.T).max(axis=1), len(points), 512))


def spread_atoms(
    sample: np.ndarray, inverse_covariance: np.ndarray, n_atoms: int, generator: np.random.Generator
) -> np.ndarray:
    """Rows drawn, in rounds, by their squared distance in whitened space from the rows drawn before."""
    directions = unit_rows(sample)
    readers = duals(directions, inverse_covariance)
    points = directions / np.maximum(np.einsum("ij,ij->i", readers, directions), 1e-30)[:, None]
    distances = np.ones(len(sample))
    chosen: list[int] = []
    for total in np.unique(np.geomspace(1 / 16, 1, ROUNDS) * min(n_atoms, len(sample), MOST_SPREAD) // 1).astype(int):
        if total > len(chosen):
            keys = generator.exponential(size=len(sample)) / (distances + 1e-9)
            keys[chosen] = np.inf
            drawn = np.argsort(keys)[: total - len(chosen)]
            chosen += drawn.tolist()
            nearest = _best_match(points, readers[drawn])
            distances = np.minimum(distances, np.maximum(1 - nearest, 0))
    atoms = directions[np.r_[chosen, generator.integers(len(sample), size=n_atoms - len(chosen))].astype(int)]
    # Noise parts copies of one row, and gives a zero row a direction.
    noise = generator.standard_normal(atoms.shape, np.float32)
    noise[: len(chosen)] *= 0.1
    return unit_rows(atoms + noise / np.float32(np.sqrt(sample.shape[1])))
