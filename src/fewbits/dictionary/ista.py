"""The lasso by gradient steps and soft thresholds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fewbits.dictionary.codes import Entries
from fewbits.kernels.shrink import shrink
from fewbits.kernels.sparse import squared_lengths

TOLERANCE = {4: 1e-5, 8: 1e-8}  # on the optimality condition, relative to the signal, by the size of a float


def ista_coder(
    atoms: np.ndarray, dtype: Any, alpha: float, positive: bool, max_iter: int, momentum: bool
) -> Callable[[np.ndarray, Any], Entries]:
    wide = np.asarray(atoms, np.float64)
    norm = np.sqrt(np.linalg.eigvalsh(wide.T @ wide if len(wide) > wide.shape[1] else wide @ wide.T)[-1]) or 1.0
    scaled = (wide / norm).astype(dtype)  # so that the safe step is 1
    tolerance = max(TOLERANCE[scaled.itemsize] * np.sqrt(squared_lengths(scaled).max()), 4 * np.finfo(dtype).eps)

    def code(block: np.ndarray, known: np.ndarray | None) -> Entries:
        signals = np.array(block, dtype, order="C")
        lengths = np.sqrt(squared_lengths(signals))
        lengths[lengths == 0] = 1
        signals /= lengths[:, None]
        floors = np.minimum(alpha / norm / lengths, 2).astype(dtype)
        finished, codes, ahead = np.zeros((3, len(signals), len(scaled)), dtype)
        waiting, ages = np.arange(len(signals)), np.zeros(len(signals))
        for _ in range(max_iter):
            residual = signals - ahead @ scaled
            if known is not None:
                residual *= known[waiting]
            moving = shrink(codes, ahead, residual @ scaled.T, floors, ages, bool(positive), bool(momentum)) > tolerance
            if not moving.all():  # each row stops on its own, so that its code does not depend on the others
                finished[waiting[~moving]] = codes[~moving]
                waiting, signals, codes, ahead, floors, ages = (
                    a[moving] for a in (waiting, signals, codes, ahead, floors, ages)
                )
                if not len(waiting):
                    break
        finished[waiting] = codes
        rows, indices = finished.nonzero()
        values = finished[rows, indices] * (lengths[rows] / norm)
        return np.bincount(rows, minlength=len(finished)), indices.astype(np.int32), values

    return code
