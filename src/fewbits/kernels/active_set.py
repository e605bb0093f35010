"""Exact coders by an active set: the lasso, basis pursuit, and OMP with non-negative weights.

At the lasso's optimum every active atom's correlation with the residual is ±alpha, and no other exceeds that. So:
add the atom that exceeds it most, move towards the optimum for these atoms and signs, and drop any whose weight
reaches zero on the way. Correlations are computed afresh in each round, so rounding errors do not build up.
"""

import numpy as np

from fewbits.kernels.gram import aligned, argmax_of_lanes, compute_gram_row, emit, keep_best, length_of
from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.lanes import counting, if_above, load, store, width

LASSO, BASIS_PURSUIT, POSITIVE_OMP = 0, 1, 2
WEIGHT, SIGN, GAP, MOVE, PRODUCTS = range(5)  # rows of `active`, which has a column for each active atom
ATOM, ROW = range(2)  # rows of `members`
MIN_ALPHA = 1e-9  # where basis pursuit stops following the lasso, and steps to zero
MAX_ROUNDS = 100  # for each entry allowed


@helper
def _solve(inverse: np.ndarray, active: np.ndarray, source: int, t: int) -> float:
    """MOVE = inverse @ source. Returns their product."""
    product = 0.0
    for s in range(t):
        total = 0.0
        for u in range(t):
            total += inverse[s, u] * active[source, u]
        active[MOVE, s] = total
        product += total * active[source, s]
    return product


@helper
def _add_outer(inverse: np.ndarray, active: np.ndarray, factor: float, t: int) -> None:
    for s in range(t):
        share = factor * active[MOVE, s]
        for u in range(t):
            inverse[s, u] += share * active[MOVE, u]


@helper
def _advance(active: np.ndarray, direction: float, longest: float, t: int, regardless: bool) -> tuple[float, int]:
    """Go along direction * MOVE until a weight reaches zero. Returns how far, and which one did, or -1.

    If none does within `longest`, the weights move only `regardless`.
    """
    blocker = -1
    for s in range(t):
        speed = -direction * active[MOVE, s] * active[SIGN, s]
        if speed > 1e-14 and abs(active[WEIGHT, s]) < longest * speed:
            longest, blocker = abs(active[WEIGHT, s]) / speed, s
    for s in range(t if regardless or blocker >= 0 else 0):
        active[WEIGHT, s] += longest * direction * active[MOVE, s]
    return longest, blocker


@helper
def _drop(inverse: np.ndarray, active: np.ndarray, members: np.ndarray, dropped: int, t: int) -> None:
    last = t - 1
    for s in range(t):
        active[MOVE, s] = inverse[dropped, s]
    _add_outer(inverse, active, -1 / inverse[dropped, dropped], t)
    for s in range(t):
        inverse[dropped, s] = inverse[s, dropped] = inverse[last, last if s == dropped else s]
    for field in range(len(active)):
        active[field, dropped] = active[field, last]
    members[ATOM, dropped] = members[ATOM, last]
    members[ROW, dropped], members[ROW, last] = members[ROW, last], members[ROW, dropped]


@helper
def _next_alpha(alpha: float, error: float, allowed: float, slope: float, low: float, high: float) -> float:
    """While the active set holds, the squared error is a constant plus slope * alpha²."""
    guess = np.sqrt(max(alpha * alpha + (allowed - error) / slope, 0.0)) if slope > 0 else 0.0
    guess = max(guess, alpha / 8)
    return guess if low < guess < high else (low + high) / 2


@kernel
def solve_active_set(
    signals: np.ndarray,
    correlations: np.ndarray,
    gram: np.ndarray,
    columns: np.ndarray,
    known: np.ndarray,
    energies: np.ndarray,
    scales: np.ndarray,
    goal: int,
    k: int,
    target: float,
    positive: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each signal's count, indices and values. `target` is the lasso's alpha, and for the others max_error."""
    n, m = correlations.shape
    lanes, eps = width(gram), np.finfo(gram.dtype).eps
    counts, indices, values = np.zeros(n, np.int64), np.empty(n * k, np.int32), np.empty(n * k, gram.dtype)
    inverse, active, members = np.empty((k, k | 1)), np.zeros((5, k + 1)), np.empty((2, k + 1), np.int32)
    current, weights = aligned(gram, 1)[0], np.empty(k, gram.dtype)
    rows = gram if gram.size else aligned(gram, k + 1)
    used = 0
    for i in range(n):
        length = length_of(signals[i])
        if length == 0 or (goal != LASSO and length <= np.sqrt(target)):
            continue
        for s in range(0 if gram.size else k + 1):
            members[ROW, s] = s
        alpha = target / length if goal == LASSO else 0.5 if goal == BASIS_PURSUIT else 0.0
        allowed, low, high = target / length / length, 0.0, 1.0
        t, e = 0, i if known.size else 0
        for _ in range(MAX_ROUNDS * (k + 2)):
            size = 1.0
            for s in range(t):
                weights[s] = active[WEIGHT, s]
                size += abs(active[WEIGHT, s])
            lane_atoms = counting(gram)
            best = best_indices = lane_atoms * 0
            for j in range(0, m, lanes):
                c = load(correlations, (i, j)) * (1 / length)
                for s in range(t):
                    c = c - weights[s] * load(rows, (members[ROW, s], j))
                store(current, j, c)
                scores = c * (if_above(c, 0, c, 0) if positive else c)
                if goal == POSITIVE_OMP and known.size:
                    scores = scores / (load(energies, (e, j)) + 100 * eps)
                best, best_indices = keep_best(scores, lane_atoms, best, best_indices)
                lane_atoms = lane_atoms + lanes
            top, atom = argmax_of_lanes(best, best_indices)
            error, finished = 1.0, top == 0 or abs(current[atom]) <= alpha + 4 * eps * size
            for s in range(t):
                error -= active[WEIGHT, s] * (correlations[i, members[ATOM, s]] / length + current[members[ATOM, s]])
                active[GAP, s] = current[members[ATOM, s]] - alpha * active[SIGN, s]
                finished |= members[ATOM, s] == atom
            if goal == POSITIVE_OMP:
                finished |= t == k or (allowed > 0 and error <= allowed - 8 * eps)
            if not finished:
                if gram.size:
                    members[ROW, t] = atom
                else:
                    compute_gram_row(rows[members[ROW, t]], columns, atom, known, i)
                row, sign, weight = members[ROW, t], np.sign(current[atom]), 0.0
                for traded in range(2):
                    for s in range(t):
                        active[PRODUCTS, s] = rows[row, members[ATOM, s]]
                    remaining = rows[row, atom] - _solve(inverse, active, PRODUCTS, t)
                    least = max(20 * eps, 1e-11) * rows[row, atom]
                    if traded or (t < k and remaining > least):
                        remaining = max(remaining, least)
                        break
                    # The active atoms span this one. Trading it for one of them costs nothing in error.
                    longest = (abs(current[atom]) - alpha) / (abs(remaining) + eps * rows[row, atom])
                    distance, blocker = _advance(active, -sign, longest, t, False)
                    finished = blocker < 0
                    if finished:
                        break
                    weight += sign * distance
                    _drop(inverse, active, members, blocker, t)
                    t -= 1
                    members[ROW, t], members[ROW, t + 1] = row, members[ROW, t]
                if not finished:
                    _add_outer(inverse, active, 1 / remaining, t)
                    for s in range(t):
                        inverse[s, t] = inverse[t, s] = -active[MOVE, s] / remaining
                    inverse[t, t] = 1 / remaining
                    members[ATOM, t] = atom
                    active[WEIGHT, t], active[SIGN, t] = weight, sign
                    active[GAP, t] = current[atom] - alpha * sign
                    t += 1
            if finished:
                if goal != BASIS_PURSUIT or alpha == 0 or high - low <= 1e-13 * high:
                    break
                if allowed > 1e-13 and abs(error - allowed) <= 1e-9 * allowed + 1e-15:
                    break
                low, high = (low, alpha) if error > allowed or allowed <= 1e-13 else (alpha, high)
                slope = _solve(inverse, active, SIGN, t)
                new = 0.0 if alpha < MIN_ALPHA else _next_alpha(alpha, error, allowed, slope, low, high)
                for s in range(t):
                    active[GAP, s] += (alpha - new) * active[SIGN, s]
                alpha = new
            while t:
                _solve(inverse, active, GAP, t)
                distance, blocker = _advance(active, 1.0, 1.0, t, True)
                if blocker < 0:
                    break
                for s in range(t):
                    active[GAP, s] *= 1 - distance
                _drop(inverse, active, members, blocker, t)
                t -= 1
            if goal == BASIS_PURSUIT and alpha == 0:
                break
        kept = 0
        for s in range(t):
            members[ATOM, kept], weights[kept] = members[ATOM, s], active[WEIGHT, s]
            kept += abs(active[WEIGHT, s]) > max(4 * eps, 1e-12)
        counts[i] = kept
        used = emit(members[ATOM], weights, kept, length, scales, indices, values, used)
    return counts, indices[:used].copy(), values[:used].copy()
