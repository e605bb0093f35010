"""Between values and a network's units.

A variable has a unit for each value but its `reference`, whose logit is 0. The reference is the commonest value, so
a bit has one unit, and most units are zero.
"""

import numpy as np

from fewbits.kernels.jit import helper, kernel


@helper
def _exp(x: np.float32) -> np.float32:
    """exp(x) for x ≤ 0, to float32's precision. Unlike np.exp, it vectorises."""
    x = max(x, np.float32(-40))
    twos = np.floor(x * np.float32(1.442695041) + np.float32(0.5))
    r = x - twos * np.float32(0.6931471806)
    series = np.float32(1 / 720)
    for factor in 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0:
        series = series * r + np.float32(factor)
    return series * np.int32((np.int32(twos) + 127) << 23).view(np.float32)


@helper
def _log1p(x: np.float32) -> np.float32:
    """log(1 + x) for x from 0 to 1, as 2·atanh(x / (2 + x))."""
    r = x / (np.float32(2) + x)
    series = np.float32(2 / 13)
    for factor in 2 / 11, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0:
        series = series * r * r + np.float32(factor)
    return series * r


@kernel
def logistic_noise(out: np.ndarray, seed: np.uint64, scale: float) -> None:
    """Fill `out` with scale · log(u / (1 − u)), for uniform u from SplitMix64. Unlike NumPy's, it vectorises."""
    for c in range(out.size):
        bits = seed + np.uint64(c) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        uniform = (np.float32(np.int32(bits >> np.uint64(41))) + np.float32(0.5)) * np.float32(2**-23)
        odds = np.float32(uniform / (np.float32(1) - uniform)).view(np.int32)
        exponent = np.float32(np.int32(odds >> 23) - np.int32(127))
        fraction = np.float32(np.int32(odds & 0x7FFFFF)) * np.float32(2**-23)
        out[c] = np.float32(scale) * (exponent * np.float32(0.6931471806) + _log1p(fraction))


@helper
def _first_bit(offsets: np.ndarray, n_variables: int) -> int:
    """From this variable on, all are bits, and go in one vectorised loop. A class label may come before them."""
    first = n_variables
    while first and offsets[first] - offsets[first - 1] == 1:
        first -= 1
    return first


@kernel
def one_hot(units: np.ndarray, values: np.ndarray, offsets: np.ndarray, reference: np.ndarray) -> None:
    """Turn on the units of values (rows, variables), in an array of zeros."""
    first_bit = _first_bit(offsets, values.shape[1])
    for i in range(len(values)):
        bits, bit_units, bit_references = values[i, first_bit:], units[i, offsets[first_bit] :], reference[first_bit:]
        for t in range(bits.size):
            bit_units[t] = np.float32(bits[t] != bit_references[t])
        for t in range(first_bit):
            value = values[i, t]
            if offsets[t + 1] > offsets[t]:
                units[i, np.uint64(offsets[t] + max(value - (value >= reference[t]), 0))] = value != reference[t]


@helper
def _binary_cross_entropy(logits: np.ndarray, units: np.ndarray, losses: np.ndarray) -> None:
    zero, one = np.float32(0), np.float32(1)
    for t in range(losses.size):
        odds = _exp(-abs(logits[t]))
        losses[t] = max(logits[t] * (one - units[t] - units[t]), zero) + _log1p(odds)
        logits[t] = (one if logits[t] > 0 else odds) / (one + odds) - units[t]


@helper
def _softmax_cross_entropy(logits: np.ndarray, units: np.ndarray) -> np.float32:
    top = chosen = total = np.float32(0)
    for u in range(logits.size):
        top = max(top, logits[u])
    for u in range(logits.size):
        chosen += logits[u] * units[u]
        logits[u] = _exp(logits[u] - top)
        total += logits[u]
    total += _exp(-top)  # the reference value
    for u in range(logits.size):
        logits[u] = logits[u] / total - units[u]
    return np.log(total) + (top - chosen)


@kernel
def cross_entropy(logits: np.ndarray, units: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """−log p of each variable's value. The logits are replaced by its gradient."""
    n_variables = len(offsets) - 1
    losses = np.empty((len(logits), n_variables), np.float32)
    first_bit = _first_bit(offsets, n_variables)
    for i in range(len(logits)):
        for t in range(first_bit):
            low, high = offsets[t], offsets[t + 1]
            losses[i, t] = _softmax_cross_entropy(logits[i, low:high], units[i, low:high])
        low = offsets[first_bit]
        _binary_cross_entropy(logits[i, low:], units[i, low:], losses[i, first_bit:])
    return losses


@kernel
def value_logits(logits: np.ndarray, low: int, high: int, reference: int) -> np.ndarray:
    """A logit for every value of the variable whose units are low to high."""
    result = np.zeros((len(logits), high - low + 1))
    for u in range(high - low):
        for i in range(len(logits)):
            result[i, u + (u >= reference)] = logits[i, low + u]
    return result


@kernel
def draw(logits: np.ndarray, values: np.ndarray, uniform: np.ndarray, temperature: float, evidence: np.ndarray) -> None:
    """Draw the values that are negative, in place. Add the log-probability of the others to `evidence`."""
    size = logits.shape[1]
    weights = np.empty(size)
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


@helper
def _fill_powers(powers: np.ndarray, factor: float, n: int) -> None:
    """powers[k] = factor ** k for k below n, by doubling, which vectorises. powers[0] must be 1."""
    known = 1
    while known < n:
        later = powers[known:]
        factor = factor if factor > 1e-100 else 0.0  # subnormal numbers are slow
        for k in range(known):
            later[k] = powers[k] * factor
        known *= 2
        factor *= factor


@kernel
def logistic_bins(weights: np.ndarray, means: np.ndarray, slopes: np.ndarray, n_values: int) -> np.ndarray:
    """Every bin's probability, as (rows, values), for logistic mixtures of (components, rows) in units of one bin.

    This is `density.heads.log_logistic_bin` for a sampler, which needs all the bins. Away from the mean the odds fall
    by one factor with each bin, so they need no exponential of their own.
    """
    probabilities = np.full((weights.shape[1], n_values), 1e-300)
    powers = np.ones(2 * n_values)
    tails = np.empty(n_values)
    for i in range(len(probabilities)):
        for c in range(len(weights)):
            mean, slope, weight = np.float64(means[c, i]), np.float64(slopes[c, i]), np.float64(weights[c, i])
            mode = int(min(max(mean + 0.5, 0), n_values - 1)) if mean == mean else 0
            above, below = probabilities[i, mode + 1 :], probabilities[i, :mode]
            _fill_powers(powers, np.exp(-slope), n_values)
            mode_mass = weight
            for side in 1, -1:
                count = len(above) if side == 1 else len(below)
                odds = np.exp(max(-200, min((side * (mean - mode) - 0.5) * slope, 300)))
                for n in range(count):
                    tails[n] = weight * odds * powers[n] / (1 + odds * powers[n])
                tails[count] = 0  # the first and last bins take the whole tail
                mode_mass -= tails[0]
                next_tails = tails[1:]
                if side == 1:
                    for n in range(count):
                        above[n] += abs(tails[n] - next_tails[n])
                else:
                    for n in range(count):
                        below[np.uint64(count - 1 - n)] += abs(tails[n] - next_tails[n])
            probabilities[i, mode] += max(mode_mass, 0)
    return probabilities
