"""Greedy coders: matching pursuit, orthogonal matching pursuit and orthogonal least squares.

The chosen atoms' Gram rows are kept orthogonalised, so a step is one pass that updates every correlation and finds
the next atom. The weights come from one back-substitution at the end.
"""

import numpy as np

from fewbits.kernels.gather import CHUNK, ONCE, prefetch
from fewbits.kernels.gram import aligned, argmax_of_lanes, compute_gram_row, emit, keep_best, length_of
from fewbits.kernels.jit import kernel
from fewbits.kernels.lanes import counting, if_above, load, store, width

MP, OMP, OLS = 0, 1, 2
MAX_MP_STEPS = 1000  # for each entry allowed; matching pursuit may return to an atom
CACHED_GRAM, AHEAD = 2**23, 512  # bytes; the rows of a larger one are asked for this many values ahead


@kernel
def pursue(
    signals: np.ndarray,
    correlations: np.ndarray,
    gram: np.ndarray,
    columns: np.ndarray,
    known: np.ndarray,
    energies: np.ndarray,
    scales: np.ndarray,
    rule: int,
    k: int,
    max_error: float,
    positive: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each signal's count, indices and values. Atoms have length 1 or 0; `energies` is their squares where `known`."""
    n, m = correlations.shape
    real, lanes, eps = gram.dtype.type, width(gram), np.finfo(gram.dtype).eps
    counts, indices, values = np.zeros(n, np.int64), np.empty(n * k, np.int32), np.empty(n * k, gram.dtype)
    chosen, weights = np.empty(k, np.int32), np.empty(k, gram.dtype)
    pivots, projections = np.empty(k, gram.dtype), np.empty(k, gram.dtype)
    # A panel's rows lie together, so that a step reads the basis as one stream.
    basis, work = aligned(gram, 1 if rule == MP else k).reshape(m // lanes, -1, lanes), aligned(gram, 3)
    current, divisors = work[0], work[1]  # the residual's correlations, and what an atom's score is divided by
    source = gram if gram.size else work
    divides, negligible = rule == OLS or known.size > 0, (16 * eps) ** 2
    used, far = 0, gram.nbytes > CACHED_GRAM
    for i in range(n):
        length = length_of(signals[i])
        if length == 0 or length <= np.sqrt(max_error):
            continue
        squared_error, allowed, e = 1.0, max_error / length / length - 8 * eps, i if known.size else 0
        t = atom = 0
        weight, pivot, dependent = real(0), real(0), real(100 * eps)
        for step in range(k * MAX_MP_STEPS):
            depth, row = (0 if rule == MP else t - 1), (atom if gram.size else 2)
            lane_atoms = counting(gram)
            best = best_indices = lane_atoms * 0
            for j in range(0, m, lanes):
                if step == 0:
                    c, r = load(correlations, (i, j)) * (1 / length), load(energies, (e, j))
                    store(divisors, j, r)
                else:
                    if far and j % CHUNK == 0:
                        prefetch(source, row * m + j + AHEAD, ONCE)
                    direction, r = load(source, (row, j)), load(divisors, j)
                    for s in range(depth):
                        direction = direction - projections[s] * load(basis, (j // lanes, s, 0))
                    direction = direction * pivot
                    store(basis, (j // lanes, depth, 0), direction)
                    c = load(current, j) - weight * direction
                    if rule == OLS:
                        r = r - direction * direction
                        store(divisors, j, r)
                store(current, j, c)
                scores = c * (if_above(c, 0, c, 0) if positive else c)
                if divides:  # among equals, the added term prefers the atom that is least dependent
                    scores = if_above(r, dependent, scores / (r + dependent), 0)
                best, best_indices = keep_best(scores, lane_atoms, best, best_indices)
                lane_atoms = lane_atoms + lanes
            top, atom = argmax_of_lanes(best, best_indices)
            remaining, slot = energies[e, atom], t
            for s in range(t):
                if chosen[s] == atom:
                    slot = s
                if rule != MP:
                    projections[s] = basis[atom // lanes, s, atom % lanes]
                    remaining -= projections[s] * projections[s]
            if top <= negligible or current[atom] ** 2 <= negligible * energies[e, atom] or remaining <= dependent:
                break
            if slot < t and rule != MP:
                break
            pivot = real(1) / np.sqrt(remaining)
            weight = current[atom] * pivot
            dependent = max(dependent, real(16 * eps) / remaining)  # a nearly dependent atom magnifies later rounding
            if slot == t:
                chosen[t], weights[t], pivots[t] = atom, 0, pivot
                t += 1
            weights[slot] += weight
            squared_error -= weight * weight
            if t == k or (allowed > 0 and squared_error <= allowed):
                break
            if not gram.size:
                compute_gram_row(work[2], columns, atom, known, i)
        for s in range(t - 1, -1, -1):
            for later in range(s + 1, 0 if rule == MP else t):
                weights[s] -= basis[chosen[later] // lanes, s, chosen[later] % lanes] * weights[later]
            weights[s] *= pivots[s]
        kept = 0
        for s in range(t):  # an early choice can turn out not to be needed
            chosen[kept], weights[kept] = chosen[s], weights[s]
            kept += weights[s] * weights[s] > negligible
        counts[i] = kept
        used = emit(chosen, weights, kept, length, scales, indices, values, used)
    return counts, indices[:used].copy(), values[:used].copy()
