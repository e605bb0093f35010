"""Moving a cell's candidates to the nearest values that keep its rules, where those cannot be solved for it.

The network's own candidates would seldom hit the one day that a known year, month and day leave.
"""

import numpy as np

from fewbits.density.tables.data.numbers import DAY, Numbers
from fewbits.density.tables.rules import Curve, DatePart
from fewbits.density.tables.schema import Schema

NEWTON_STEPS = 6
HOUR = 3600
MARGIN = 5 * 366 * DAY  # beyond the column's range, for the dates of a later table
MAX_INSTANTS = 2**21


def _onto_curve(curve: Curve, c: int, column: Numbers, values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """By Newton's method."""
    rows, places = np.nonzero(curve.broken({m: values[:, m, None] for m in curve.members} | {c: points}))
    cells = {member: values[rows, member] for member in curve.members}
    moved, nudge = points[rows, places].clip(column.low, column.high), 1e-6 * column.deviation
    for _ in range(NEWTON_STEPS):
        residual = curve.residual(cells | {c: moved})
        slope = (curve.residual(cells | {c: moved + nudge}) - residual) / nudge
        step = np.nan_to_num(residual / np.where(slope == 0, np.nan, slope))
        moved = (moved - step).clip(column.low, column.high)
    points = points.copy()
    points[rows, places] = column.rounded(moved)
    return points


def _onto_calendar(rules: list[DatePart], column: Numbers, values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """By whole days, or by whole hours where a part depends on the time of day."""
    source, known = rules[0].sources[0], values[:, [rule.target for rule in rules]]
    cells = {rule.target: values[:, rule.target, None] for rule in rules} | {source: points}
    is_broken = np.any([rule.broken(cells) for rule in rules], axis=0)
    step = HOUR if any(rule.zone or rule.part == "hour" for rule in rules) else DAY
    if not is_broken.any() or column.high - column.low > MAX_INSTANTS * step:
        return points

    instants = np.arange((column.low - MARGIN) // step, (column.high + MARGIN) // step) * step
    parts = np.array([rule.decided({source: instants}) for rule in rules])
    in_range = (instants > column.low - step) & (instants <= column.high)
    rows = np.flatnonzero(is_broken.any(axis=1))
    wanted, groups = np.unique(np.nan_to_num(known[rows], nan=np.inf), axis=0, return_inverse=True)
    points = points.copy()
    for group, wanted_parts in enumerate(wanted):
        is_given = np.isfinite(wanted_parts)
        agrees = np.all(parts[is_given] == wanted_parts[is_given, None], axis=0)
        allowed = instants[agrees & in_range if np.any(agrees & in_range) else agrees]
        if len(allowed):
            chosen = rows[groups == group]
            within = points[chosen] % step
            nearest = allowed[((allowed[1:] + allowed[:-1]) / 2).searchsorted(points[chosen] - within)]
            points[chosen] = np.where(is_broken[chosen], nearest + within, points[chosen])
    return points


def mended(schema: Schema, c: int, values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`points` is (rows, candidates) for column c, and `values` has the rows' other cells."""
    column = schema.columns[c]
    if not isinstance(column, Numbers) or column.only_spikes:  # every value that it could hold is a candidate already
        return points
    rules = [rule for rule in schema.rules_with[c] if rule.target != c]
    for rule in rules:
        if isinstance(rule, Curve):
            points = _onto_curve(rule, c, column, values, points)
    date_parts = [rule for rule in rules if isinstance(rule, DatePart) and rule.part != "minute"]
    return _onto_calendar(date_parts, column, values, points) if date_parts else points
