"""One yardstick for every dictionary."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from fewbits.io.rows import Rows, block_rows, sample_rows
from fewbits.runtime.threads import blocks

OUTLIER_DISTANCE = 4  # times the usual distance from the median row
SAMPLE_ROWS = 8192
Reconstruct = Callable[[np.ndarray], tuple[sparse.csr_array | np.ndarray, np.ndarray]]  # to codes and reconstruction
Widen = Callable[[np.ndarray], np.ndarray]  # to float64; perhaps to a tensor on a GPU, which has the same operators


def _on_host(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows, np.float64)


def _squared_lengths(rows: np.ndarray) -> np.ndarray:
    return (rows[:, None, :] @ rows[:, :, None])[:, 0, 0]


def squared_distances(rows: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """In float64, a block at a time."""
    return np.concatenate([_squared_lengths(rows[part] - centre) for part in blocks(len(rows), block_rows(rows))])


def _median_row(sample: np.ndarray) -> np.ndarray:
    return np.median(sample[:: max(1, len(sample) // 1024)], axis=0).astype(np.float64)


def _outlier_limit(distances: np.ndarray) -> float:
    """On these squared distances. At most a twentieth of them are beyond it."""
    median, high = np.quantile(distances, [0.5, 0.95], method="higher")
    return float(max(OUTLIER_DISTANCE**2 * median, high)) or np.inf


def ordinary_test(sample: np.ndarray, widen: Widen = _on_host) -> Callable[[np.ndarray], np.ndarray]:
    """A function that says which rows are not far out, judging by the sample."""
    centre = _median_row(sample)
    limit = _outlier_limit(squared_distances(sample, centre))
    moved_centre = widen(centre)
    return lambda rows: _squared_lengths(rows - moved_centre) <= limit


def ordinary_rows(sample: np.ndarray) -> np.ndarray:
    distances = squared_distances(sample, _median_row(sample))
    return distances <= _outlier_limit(distances)


class _Variance:
    """Squared error, and squared distance from the mean, summed a block at a time."""

    def __init__(self) -> None:
        self.n, self.error, self.spread = 0, 0.0, 0.0
        self.mean: np.ndarray | float = 0.0

    def add(self, rows: np.ndarray, errors: np.ndarray) -> None:
        if len(rows):
            mean, total = rows.mean(axis=0), self.n + len(rows)
            between = ((mean - self.mean) ** 2).sum() * self.n * len(rows) / total
            self.spread += _squared_lengths(rows - mean).sum() + between
            self.mean += (mean - self.mean) * len(rows) / total
            self.n, self.error = total, self.error + errors.sum()

    def unexplained(self) -> float:
        return float(self.error / self.spread) if self.spread else float(self.error > 0)


def measure(
    reconstruct: Reconstruct, rows: Rows, targets: Rows | None = None, widen: Widen = _on_host
) -> dict[str, float]:
    """The fraction of variance unexplained, with and without outliers, and how the codes are used."""
    expected = rows if targets is None else targets
    is_ordinary = ordinary_test(sample_rows(expected, SAMPLE_ROWS, np.random.default_rng(0)), widen)
    everything, ordinary, uses = _Variance(), _Variance(), 0
    for part in blocks(len(rows), block_rows(rows)):
        block = rows[part]
        codes, rebuilt = reconstruct(block)
        block = widen(block if targets is None else targets[part])
        errors, kept = _squared_lengths(widen(rebuilt) - block), is_ordinary(block)
        everything.add(block, errors)
        ordinary.add(block[kept], errors[kept])
        uses += (codes != 0).sum(axis=0)
    return {
        "fvu": everything.unexplained(),
        "fvu_without_outliers": ordinary.unexplained(),
        "outlier_fraction": 1 - ordinary.n / everything.n,
        "l0": float(np.sum(uses) / len(rows)),
        "dead_fraction": float(np.mean(uses == 0)),
    }


def pca_coder(sample: np.ndarray, k: int, kept: int = 0) -> tuple[Reconstruct, np.ndarray]:
    """The baseline of k principal components, and the first max(k, kept) of them."""
    from sklearn.decomposition import PCA

    solver = "covariance_eigh" if sample.shape[1] <= 1024 else "randomized"
    centre = sample.mean(axis=0)  # that solver subtracts the mean after squaring, which float32 cannot bear
    with np.errstate(invalid="ignore", divide="ignore"):  # rows that are all alike have no variance to share out
        pca = PCA(min(max(k, kept), *sample.shape), svd_solver=solver, random_state=0)
        directions = pca.fit(sample - centre if len(sample) > 1 else np.zeros((2, sample.shape[1]))).components_

    def reconstruct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        codes = (rows - centre) @ directions[:k].T
        return codes, codes @ directions[:k] + centre

    return reconstruct, directions
