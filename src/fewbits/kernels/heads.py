"""Between values and a network's units.

A variable has a unit for each value but its `usual` one, whose logit is 0. So a bit has one unit, and most are zero.
"""

from typing import Any

import numpy as np

from fewbits.kernels.jit import helper, kernel


@helper
def _exp(x: Any) -> Any:
    """exp(x) for x ≤ 0, to float32's precision. Unlike np.exp, it vectorises."""
    x = max(x, np.float32(-40))
    twos = np.floor(x * np.float32(1.442695041) + np.float32(0.5))
    r, series = x - twos * np.float32(0.6931471806), np.float32(1 / 720)
    for factor in 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0:
        series = series * r + np.float32(factor)
    return series * np.int32((np.int32(twos) + 127) << 23).view(np.float32)


@helper
def _log1p(x: Any) -> Any:
    """log(1 + x) for x from 0 to 1, as 2·atanh(x / (2 + x))."""
    r, series = x / (np.float32(2) + x), np.float32(2 / 13)
    for factor in 2 / 11, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0:
        series = series * r * r + np.float32(factor)
    return series * r


@kernel
def set_units(units: np.ndarray, values: np.ndarray, offsets: np.ndarray, usual: np.ndarray) -> None:
    """Turn on the units of values (rows, variables), in an array of zeros."""
    for i in range(len(values)):
        for t in range(values.shape[1]):
            value = values[i, t]
            if offsets[t + 1] > offsets[t]:
                units[i, np.uint64(offsets[t] + max(value - (value >= usual[t]), 0))] = value != usual[t]


@kernel
def surprises(logits: np.ndarray, units: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """−log p of each variable's value. The logits are replaced by its gradient."""
    n_variables, zero, one = len(offsets) - 1, np.float32(0), np.float32(1)
    found, bits = np.empty((len(logits), n_variables), np.float32), True
    for t in range(n_variables):
        bits &= offsets[t + 1] == t + 1
    for i in range(len(logits)):
        z, x, out = logits[i], units[i], found[i]
        for t in range(n_variables if bits else 0):
            odds = _exp(-abs(z[t]))
            out[t] = max(z[t] * (one - x[t] - x[t]), zero) + _log1p(odds)
            z[t] = (one if z[t] > 0 else odds) / (one + odds) - x[t]
        for t in range(0 if bits else n_variables):
            own, on = z[offsets[t] : offsets[t + 1]], x[offsets[t] : offsets[t + 1]]
            top = chosen = total = zero
            for u in range(own.size):
                top = max(top, own[u])
            for u in range(own.size):
                chosen += own[u] * on[u]
                own[u] = _exp(own[u] - top)
                total += own[u]
            total += _exp(-top)
            out[t] = np.log(total) + (top - chosen)
            for u in range(own.size):
                own[u] = own[u] / total - on[u]
    return found


@kernel
def by_value(logits: np.ndarray, low: int, high: int, usual: int) -> np.ndarray:
    """A logit for every value of the variable whose units are low to high."""
    found = np.zeros((len(logits), high - low + 1))
    for u in range(high - low):
        for i in range(len(logits)):
            found[i, u + (u >= usual)] = logits[i, low + u]
    return found


@kernel
def draw(logits: np.ndarray, values: np.ndarray, uniform: np.ndarray, temperature: float, evidence: np.ndarray) -> None:
    """Draw the values that are negative, in place. Add the log-probability of the others to `evidence`."""
    weights, size = np.empty(logits.shape[1]), logits.shape[1]
    for i in range(len(logits)):
        best, total, given = 0, 0.0, values[i]
        for v in range(1, size):
            best = v if logits[i, v] > logits[i, best] else best
        sharpness = 1.0 if given >= 0 else 1 / max(temperature, 1e-300)
        if size == 2:  # one exponential, and no branch to mispredict
            weights[best], weights[1 - best] = 1.0, np.exp((logits[i, 1 - best] - logits[i, best]) * sharpness)
        elif size > 32:  # here the exponentials are most of the work
            for v in range(size):
                power = np.float32((logits[i, v] - logits[i, best]) * sharpness)
                weights[v] = _exp(power) * (power > -40)
        else:
            for v in range(size):
                weights[v] = np.exp((logits[i, v] - logits[i, best]) * sharpness)
        for v in range(size):
            total += weights[v]
        if given >= 0:
            evidence[i] += logits[i, given] - logits[i, best] - np.log(total)
        else:
            left, chosen = uniform[i] * total, 0
            for v in range(size - 1):
                left -= weights[v]
                chosen += left >= 0
            values[i] = chosen


@kernel
def logistic_bins(weights: np.ndarray, means: np.ndarray, slopes: np.ndarray, n_values: int) -> np.ndarray:
    """(rows, values) from a mixture of logistics, given as (components, rows) in units of one bin.

    Away from the mean the odds fall by one factor with each bin, so they need no exponential of their own.
    """
    found, powers, beyond = np.full((weights.shape[1], n_values), 1e-300), np.ones(2 * n_values), np.empty(n_values)
    for i in range(len(found)):
        for c in range(len(weights)):
            mean, slope, weight = np.float64(means[c, i]), np.float64(slopes[c, i]), np.float64(weights[c, i])
            middle = int(min(max(mean + 0.5, 0), n_values - 1)) if mean == mean else 0
            known, factor, rest = 1, np.exp(-slope), weight
            while known < n_values:  # by doubling, which vectorises
                later, factor = powers[known:], factor if factor > 1e-100 else 0.0
                for n in range(known):
                    later[n] = powers[n] * factor
                known, factor = 2 * known, factor * factor
            for side in 1, -1:
                count = n_values - 1 - middle if side == 1 else middle
                odds = np.exp(max(-200, min((side * (mean - middle) - 0.5) * slope, 300)))
                for n in range(count):
                    beyond[n] = weight * odds * powers[n] / (1 + odds * powers[n])
                beyond[count] = 0  # the first and last bins take the tails
                rest, further = rest - beyond[0], beyond[1:]
                above, below = found[i, middle + 1 :], found[i, :middle]
                for n in range(count if side == 1 else 0):
                    above[n] += abs(beyond[n] - further[n])
                for n in range(0 if side == 1 else count):
                    below[np.uint64(count - 1 - n)] += abs(beyond[n] - further[n])
            found[i, middle] += max(rest, 0)
    return found
