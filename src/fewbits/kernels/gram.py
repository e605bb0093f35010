"""What the greedy and the active-set coders share. Both work on correlations and on rows of the Gram matrix."""

import numpy as np

from fewbits.kernels.jit import helper
from fewbits.kernels.lanes import Lanes, greatest, if_above
from fewbits.kernels.vectors import add_scaled, fill


@helper
def aligned(like: np.ndarray, rows: int) -> np.ndarray:
    """Scratch rows as wide as `like`'s, starting on a cache line."""
    size = rows * like.shape[1]
    memory = np.empty(size + 16, like.dtype)
    start = (64 - memory.ctypes.data % 64) % 64 // memory.itemsize
    return memory[int(start) : int(start) + size].reshape(rows, like.shape[1])


@helper
def length_of(signal: np.ndarray) -> float:
    """Coders work on signals of length 1, so that tolerances are relative and squares cannot overflow."""
    total = 0.0
    for c in range(signal.size):
        total += np.float64(signal[c]) * signal[c]
    return np.sqrt(total)


@helper
def compute_gram_row(out: np.ndarray, columns: np.ndarray, atom: int, known: np.ndarray, i: int) -> None:
    """One atom's products with all, over the entries that signal i has. `columns` is the atoms, transposed."""
    fill(out, 0)
    for c in range(len(columns)):
        if not known.size or known[i, c]:
            add_scaled(out, columns[c, atom], columns[c])


@helper
def keep_best(scores: Lanes, indices: Lanes, best: Lanes, best_indices: Lanes) -> tuple[Lanes, Lanes]:
    return if_above(scores, best, scores, best), if_above(scores, best, indices, best_indices)


@helper
def argmax_of_lanes(best: Lanes, best_indices: Lanes) -> tuple[float, int]:
    """The greatest score, and the first index that has it."""
    top = greatest(best)
    return top, int(-greatest(if_above(top, best, -np.inf, 0 - best_indices)))


@helper
def emit(
    chosen: np.ndarray,
    weights: np.ndarray,
    n: int,
    factor: float,
    scales: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    used: int,
) -> int:
    """Append a code in the order of its atoms, in the caller's units. Returns how many entries are now used."""
    for s in range(n):
        place = used
        for t in range(n):
            place += chosen[t] < chosen[s]
        indices[place], values[place] = chosen[s], weights[s] * factor * scales[chosen[s]]
    return used + n
