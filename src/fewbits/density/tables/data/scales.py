"""What a column of numbers looks like: its precision, its steps, its spikes, its wild values and its scale.

The functions take the sorted `distinct` values of a column, and how many rows have each.
"""

from collections.abc import Iterable
from math import ceil

import numpy as np

NEARLY_ALL = 0.95
MAX_SPIKES, MIN_SPIKE_ROWS = 128, 8
FEW_VALUES = 24
MIN_LIST_ROWS = 100
WILD_JUMP = 5  # times as far from the middle as the value before
MULTIPLES = 1000, 500, 250, 100, 50, 25, 20, 10, 5  # of the grain
BENDING_GAIN = 0.6  # nats; short of that, a straight scale keeps straight relations between columns


def is_multiple(values: np.ndarray, unit: float) -> np.ndarray:
    return np.abs(values - np.round(values / unit) * unit) <= 1e-15 * np.abs(values)


def find_grain(distinct: np.ndarray, counts: np.ndarray, grains: Iterable[float]) -> float:
    """The first grain that nearly all values are multiples of. One common value, such as zero, cannot decide it."""
    weights = np.minimum(counts, MIN_SPIKE_ROWS)
    size = np.abs(distinct).max()
    for grain in grains:
        errors = np.abs(distinct - np.round(distinct / grain) * grain)
        if np.average(errors <= 4e-16 * size, weights=weights) > NEARLY_ALL:
            break
    return float(grain)


def find_multiple(distinct: np.ndarray, counts: np.ndarray, grain: float) -> float:
    """A step such as 0.50 that nearly all rows keep, or 0."""
    if np.abs(distinct).max() > 1e12 * grain:
        return 0.0
    weights = np.minimum(counts, ceil(counts.sum() / 20))
    for factor in MULTIPLES:
        step = float(f"{factor * grain:.6g}")
        on_step = is_multiple(distinct, step)
        if on_step.sum() >= 8 and np.average(on_step, weights=weights) >= NEARLY_ALL:
            return step
    return 0.0


def find_wild(distinct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Which values lie beyond a wide gap: slips, and codes such as 9999-12-31. A real cluster has too many rows."""
    distances = np.abs(distinct - distinct[(len(distinct) - 1) // 2])
    order = np.argsort(distances)
    outwards = distances[order]
    scattered = np.where(counts < MIN_SPIKE_ROWS, counts, 0)[order]
    allowed = max(2, min(0.02 * counts.sum(), np.sqrt(counts.sum()) / 2))
    for first in np.flatnonzero(outwards[1:] > WILD_JUMP * outwards[:-1]) + 1:
        n_common = np.sum(scattered[first:] == 0)
        if first >= max(3, 0.7 * len(distinct)) and scattered[first:].sum() <= allowed and n_common <= 2:
            return distances >= outwards[first]
    return np.zeros(len(distinct), bool)


def find_spikes(distinct: np.ndarray, counts: np.ndarray, step: float) -> np.ndarray:
    """Which values are far commoner than their neighbours; or all common ones, if there are few."""
    running = np.r_[0, counts.cumsum()]
    upper, lower = (distinct.searchsorted(distinct + reach * step) for reach in (2.5, -2.5))
    nearby = np.maximum(running[upper] - running[lower] - counts, 0)
    stands_out = counts > nearby / 2 + 3 * np.sqrt(nearby / 4 + 1)
    is_common = counts >= MIN_SPIKE_ROWS
    # Where even the rare values repeat, they come from a list, and a number between two of them would be new.
    rare = counts[~is_common & (nearby == 0)]
    is_a_list = rare.sum() >= MIN_LIST_ROWS and np.sum(rare == 1) < 0.15 * rare.sum()
    chosen = np.flatnonzero((stands_out & (is_common | is_a_list)) | (is_common & (len(distinct) <= FEW_VALUES)))
    commonest = chosen[np.argsort(-counts[chosen], kind="stable")[:MAX_SPIKES]]
    return np.isin(np.arange(len(distinct)), commonest)


def fit_warp(values: np.ndarray, step: float) -> list[float]:
    """The likeliest (centre, width, mean, spread) under which asinh((x − centre) / width) is normal.

    That runs from a straight line to a logarithm, and holds every number. `values` are sorted.
    """
    spread = max(float(values.std()), step)
    middle = values[len(values) // 4 : len(values) - len(values) // 4].mean()
    bent_widths = np.maximum(spread * np.geomspace(0.01, 1, 5), step)
    centres = np.r_[middle, np.repeat([values[0], middle, values[-1]], len(bent_widths))]
    widths = np.r_[10 * spread, np.tile(bent_widths, 3)]  # the first is as good as straight

    offsets = values[:: ceil(len(values) / 4096)] - centres[:, None]
    warped = np.arcsinh(offsets / widths[:, None])
    deviations = np.maximum(warped.std(axis=1), step / np.hypot(spread, widths) / 2)
    costs = np.log(deviations) + np.log(np.hypot(offsets, widths[:, None])).mean(axis=1)
    costs[0] -= BENDING_GAIN
    best = costs.argmin()
    return [float(number) for number in (centres[best], widths[best], warped[best].mean(), deviations[best])]
