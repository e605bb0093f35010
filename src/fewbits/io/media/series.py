"""Several series in one column, as in a long table of time, sensor and value."""

from collections.abc import Mapping
from functools import reduce
from itertools import chain, combinations

import numpy as np

LEAST_ROWS = 32  # of a typical series
MOST_CANDIDATES = 6
MUCH_SMOOTHER, NO_ROUGHER = 0.5, 1.05


def _numbered(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A number from 0 for each distinct pair of codes."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def _is_long(series: np.ndarray) -> bool:
    return bool(np.median(np.bincount(series)) >= LEAST_ROWS)


def _roughness(signals: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Each signal's mean step, when the series are laid end to end."""
    steps = np.abs(np.diff(signals[np.argsort(series, kind="stable")], axis=0))
    return np.ma.masked_invalid(steps).mean(axis=0).filled(0)


def _shares_times(series: np.ndarray, split: np.ndarray, columns: Mapping[int, np.ndarray]) -> bool:
    """Whether some column repeats its values within `series`, but never within `split`."""
    longest = np.bincount(split).max()
    times = (codes for codes in columns.values() if codes.max() + 1 >= longest)
    return any(_numbered(series, codes).max() < _numbered(split, codes).max() == len(codes) - 1 for codes in times)


def find_series(
    signals: np.ndarray, columns: Mapping[int, np.ndarray], candidates: list[int]
) -> tuple[list[int], np.ndarray]:
    """Those of the `candidates` that name a series, and each row's series. `columns` has the codes of all but signals.

    A column, or failing that a pair, names series if they are much smoother apart, or no rougher and share times.
    """
    candidates = [key for key in candidates if columns[key].any() and _is_long(columns[key])][:MOST_CANDIDATES]
    keys: list[int] = []
    series = np.zeros(len(signals), np.int64)
    while candidates:
        before = _roughness(signals, series)
        ratios: dict[tuple[int, ...], float] = {}
        for choice in chain(combinations(candidates, 1), combinations(candidates, 2)):
            if ratios and len(choice) > 1:
                break
            split = reduce(_numbered, (columns[key] for key in choice), series)
            ratio = np.median(np.divide(_roughness(signals, split), before, np.ones_like(before), where=before > 0))
            is_apart = ratio < MUCH_SMOOTHER or (ratio < NO_ROUGHER and _shares_times(series, split, columns))
            if is_apart and _is_long(split):
                ratios[choice] = ratio
        if not ratios:
            break
        best = min(ratios, key=ratios.__getitem__)
        series = reduce(_numbered, (columns[key] for key in best), series)
        keys += best
        candidates = [key for key in candidates if key not in best]
    return keys, series
