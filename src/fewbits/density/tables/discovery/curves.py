"""Finding numbers that are smooth functions of up to three others, as a body mass index is of weight and height.

For each target, on straight scales and on logarithmic ones:

1. Fit a polynomial to each other column and to each pair, by least squares that gives stray rows little weight.
2. Give the best pairs each third column.
3. Of the fits that leave almost nothing, take the simplest, and fit it again on all the rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from fewbits.density.tables.data.frames import Column
from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.data.scales import NEARLY_ALL
from fewbits.density.tables.discovery.base import (
    PAIRED,
    amount_columns,
    can_join,
    nearest_columns,
)
from fewbits.density.tables.rules import Curve, Rule, monomials, positive_log

MAX_CURVED = 64  # targets
MIN_VALUES = 100  # different rows of sources; a polynomial could pass through fewer by itself
MIN_TARGET_VALUES = 40
SEARCHED_ROWS = 300
MAX_DEGREE, EXTENDED_PAIRS = 3, 3
TIGHT = 0.03  # the most that nine rows in ten may miss by, as a share of the target's median deviation
EXACT = 1e-7  # likewise; no fit counts as tighter
CLEAR_GAIN = 2  # times as tight, for a fit to be worth more terms
TOLERANCE = 4  # times the usual miss, at least; about 6.6 deviations of a normal error
LOOSEST = 0.25  # of the target's median deviation, beyond which a tolerance is not widened
REWEIGHTINGS = 6


def _fit(terms: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From (fits, rows, terms) and (rows,) to each fit's coefficients, and what nine rows in ten miss by at most."""
    known = np.isfinite(terms.sum(axis=2) + targets)
    terms, targets = np.where(known[..., None], terms, 0), np.where(known, targets, 0)[..., None]
    n_known, ridge = known.sum(axis=1), 1e-10 * np.eye(terms.shape[2])
    # A wild cell would draw the polynomial to itself, and so never show as a miss.
    weights = known / (1 + np.square(terms).sum(axis=2) / terms.shape[2])
    for _ in range(REWEIGHTINGS):
        weighted = (terms * weights[..., None]).mT
        coefficients = np.linalg.solve(weighted @ terms + ridge, weighted @ targets)
        misses = np.where(known, np.abs(targets - terms @ coefficients)[..., 0], np.inf)
        usual_miss = np.sort(misses, axis=1)[np.arange(len(misses)), (0.9 * n_known).astype(int)]
        weights = 1 / (1 + np.square(np.where(known, misses, 0) / (usual_miss[:, None] + 1e-12))) ** 2 * known
    return coefficients[..., 0], np.where(n_known >= MIN_VALUES, usual_miss, np.inf)


def _deviation(values: np.ndarray) -> float:
    return float(np.nanmedian(np.abs(values - np.nanmedian(values))))


def _ends(column: Numbers, cells: np.ndarray, logarithmic: bool) -> list[float]:
    """Its range on that scale; NaN if it has no such scale."""
    if not logarithmic:
        return [column.low, column.high]
    if column.high <= 0 or np.mean(cells <= 0) > 1 - NEARLY_ALL:
        return [np.nan, np.nan]
    return np.log([max(column.low, column.grain), column.high]).tolist()


def _proposal(target: int, columns: dict[int, Numbers], table: np.ndarray, logarithmic: bool) -> Curve | None:
    """The best sources, in a curve that is yet to be fitted."""
    ends = {c: _ends(column, table[c], logarithmic) for c, column in columns.items()}
    others = [c for c in columns if c != target and ends[c][0] < ends[c][1]]
    if not others or np.isnan(ends[target][0]):
        return None
    table = table[:, np.flatnonzero(np.isfinite(table[target]))[:SEARCHED_ROWS]]
    targets = positive_log(table[target]) if logarithmic else table[target]

    def curve_of(sources: Sequence[int]) -> Curve:
        return Curve(target, sorted(sources), logarithmic, [ends[c] for c in sorted(sources)], columns[target].grain)

    scaled = {c: curve_of([c]).scaled(table)[0] for c in others}

    def ranked(choices: Sequence[Sequence[int]], targets: np.ndarray = targets) -> list[tuple[float, Sequence[int]]]:
        if not choices:
            return []
        inputs = np.array([[scaled[c] for c in sources] for sources in choices]).swapaxes(0, 1)
        return sorted(zip(_fit(monomials(inputs, MAX_DEGREE), targets)[1].tolist(), choices))

    singles, pairs = ranked(list(combinations(others, 1))), ranked(list(combinations(others, 2)))
    triples = ranked([(*pair, c) for _, pair in pairs[:EXTENDED_PAIRS] for c in others if c not in pair])
    least, sources = min(singles + pairs + triples)
    if not least < TIGHT * _deviation(targets):
        return None
    # Fewer sources are tried on the same rows: a column with gaps may help only by leaving the hard rows out.
    same_rows = np.where(np.isfinite(sum(scaled[c] for c in sources)), targets, np.nan)
    for n_sources in range(1, len(sources)):
        miss, fewer = ranked(list(combinations(sources, n_sources)), same_rows)[0]
        if miss <= CLEAR_GAIN * max(least, EXACT * _deviation(targets)):
            return curve_of(fewer)
    return curve_of(sources)


def _tolerance(misses: np.ndarray, usual_miss: float, most: float) -> float:
    """Up to the first gap among the misses. Rounding and the polynomial's own error trail off, where mistakes jump."""
    tolerance = TOLERANCE * usual_miss
    while tolerance < most and np.sum((misses > tolerance) & (misses < 2 * tolerance)) > max(1, 0.001 * len(misses)):
        tolerance *= 1.25
    return tolerance


def _fitted(curve: Curve, table: np.ndarray) -> tuple[float, Curve] | None:
    """With the lowest degree that will do; and its usual miss, as a share of the target's deviation."""
    inputs = curve.scaled(table)
    targets = positive_log(table[curve.target]) if curve.logarithmic else table[curve.target]
    known = np.isfinite(inputs.sum(axis=0) + targets)
    inputs, targets = inputs[:, known], targets[known]
    if np.unique(inputs, axis=1).shape[1] < MIN_VALUES or not (deviation := _deviation(targets)):
        return None
    fits = {degree: _fit(monomials(inputs, degree)[None], targets) for degree in range(1, MAX_DEGREE + 1)}
    least = max(min(miss[0] for _, miss in fits.values()), EXACT * deviation)
    degree = next(degree for degree, (_, miss) in fits.items() if miss[0] <= CLEAR_GAIN**0.5 * least)
    coefficients, (miss,) = fits[degree]
    misses = np.abs(targets - monomials(inputs, degree) @ coefficients[0])
    tolerance = _tolerance(misses, max(float(miss), least), LOOSEST * deviation)
    curve = replace(curve, degree=degree, coefficients=coefficients[0].tolist(), miss=float(miss), tolerance=tolerance)
    holds = 1 - float(curve.broken(table).sum() / len(targets))
    if miss > TIGHT * deviation or holds < NEARLY_ALL:
        return None
    return miss / deviation, replace(curve, holds=holds, n_rows=len(targets))


def _curves_for(target: int, columns: dict[int, Numbers], table: np.ndarray) -> Iterator[tuple[float, Curve]]:
    """`columns` has the target and its possible sources. Each curve comes with its looseness."""
    cells = table[target, np.isfinite(table[target])]
    if len(cells) < MIN_VALUES or len(np.unique(cells)) < MIN_TARGET_VALUES:
        return
    for logarithmic in False, True:
        if (proposal := _proposal(target, columns, table, logarithmic)) and (fitted := _fitted(proposal, table)):
            yield fitted


def find_curves(columns: Sequence[Column], table: np.ndarray, rules: Sequence[Rule]) -> list[Curve]:
    """The tightest form of each relation that the `rules` do not have."""
    numbers = amount_columns(columns)
    found: list[tuple[float, Curve]] = []
    for target in [c for c in numbers if all(rule.target != c for rule in rules)][-MAX_CURVED:]:
        nearby = {c: numbers[c] for c in (target, *nearest_columns(target, list(numbers), PAIRED))}
        found += _curves_for(target, nearby, table)
    curves: list[Curve] = []
    for _, curve in sorted(found, key=lambda entry: entry[0]):
        is_new = all(len({*curve.members} & {*rule.members}) < 2 for rule in (*rules, *curves))
        if is_new and can_join(curve, [*rules, *curves]):
            curves.append(curve)
    return curves
