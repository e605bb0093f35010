"""What was expected in a cell that stands out, and why it does, in plain words."""

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from fewbits.density.tables.data.categories import Categories
from fewbits.density.tables.data.cells import Cells
from fewbits.density.tables.data.frames import Sheet
from fewbits.density.tables.data.numbers import DAY, WEEK, Numbers
from fewbits.density.tables.data.scales import is_multiple
from fewbits.density.tables.inference.joint import Joint
from fewbits.density.tables.inference.ranking import worst_columns
from fewbits.density.tables.rules import Curve, DatePart, Formula, Lookup, Order, Rule
from fewbits.density.tables.schema import Schema

LOOKALIKES = str.maketrans("OoIlSB", "001158")
TIME_UNITS = (365.25 * DAY, "years"), (DAY, "days"), (3600, "hours"), (60, "minutes")


def _duration(seconds: float) -> str:
    size, unit = next(((size, unit) for size, unit in TIME_UNITS if abs(seconds) >= 2 * size), (1, "seconds"))
    return f"{abs(seconds) / size:.0f} {unit}"


def _text(sheet: Sheet, c: int, value: float) -> str:
    return sheet.spelled(c, np.array([value]))[0]


def _found(sheet: Sheet, r: int, c: int) -> str:
    return str(sheet.cells[c].texts[sheet.cells[c].codes[r]])


def _of_unreadable(sheet: Sheet, c: int, text: str) -> str:
    if sheet.columns[c].kind == "date":
        return "not a date"
    repaired = text.translate(LOOKALIKES)
    is_number = any(map(str.isdecimal, text)) and Cells(pd.Series([repaired])).maybe_numeric.any()
    return f"not a number; did you mean {repaired}?" if is_number and repaired != text else "not a number"


def _of_rule(sheet: Sheet, rule: Rule, row: np.ndarray, c: int, expected: float) -> str:
    target, source = sheet.name(rule.target), sheet.name(rule.sources[0])
    if isinstance(rule, DatePart | Curve):
        about = "about " if isinstance(rule, Curve) else ""
        decided = _text(sheet, rule.target, expected if about and c == rule.target else float(rule.decided(row)))
        return f"going by {rule.expression(sheet.columns)}, {target} would be {about}{decided}"
    if isinstance(rule, Lookup):
        keys = " and ".join(f"{sheet.name(key)} is {_text(sheet, key, row[key])}" for key in rule.sources)
        return f"where {keys}, {target} is {_text(sheet, rule.target, float(rule.decided(row)))} in other rows"
    if isinstance(rule, Order):
        return f"{target} is {_duration(float(rule.remainder(row)))} before {source}"
    assert isinstance(rule, Formula)
    repaired = row.copy()
    repaired[c] = expected
    amount = min(rule.amounts, key=lambda amount: abs(amount - float(rule.remainder(repaired))))
    excess = float(rule.remainder(row)) - amount
    parts = rule.expression(sheet.columns) + (f" + {_text(sheet, rule.target, amount)}" if amount else "")
    direction = "more" if excess > 0 else "less"
    return f"{target} is {_text(sheet, rule.target, abs(excess))} {direction} than its parts ({parts})"


def _of_number(sheet: Sheet, column: Numbers, c: int, value: float, expected: float) -> str:
    ratio = value / expected if expected and not column.origin else 0
    power = round(np.log10(ratio)) if 0 < ratio < 1e7 else 0
    if power and abs(np.log10(ratio) - power) < 0.15:
        factor = f"{10**power:,} times" if power > 0 else f"1/{10**-power:,} of"
        return f"about {factor} the expected value"
    if not column.in_range(np.array(value)):
        return f"{'above' if value > column.high else 'below'} the column's usual range"
    reason = f"{'high' if value > expected else 'low'} for this row"
    if column.multiple and not is_multiple(np.array(value), column.multiple):
        return f"{reason}, and not a multiple of {_text(sheet, c, column.multiple)}"
    from_middle = abs(value - float(column.at(np.zeros(()))))
    is_near = abs(value - expected) <= max(column.deviation / 20, from_middle / 8)
    return "near the expected value, but a rare one" if is_near else reason


def _is_as_expected(sheet: Sheet, r: int, c: int, expected: float) -> bool:
    return _text(sheet, c, sheet.values[r, c]) == _text(sheet, c, expected) != ""


def _reason(sheet: Sheet, schema: Schema, r: int, c: int, expected: float) -> str:
    row, column = sheet.values[r], sheet.columns[c]
    if np.isfinite(sheet.intended[r, c]):
        meant = _text(sheet, c, expected)
        misread = np.flatnonzero(np.isfinite(sheet.intended[r])).tolist()
        others = [other for other in misread if _found(sheet, r, other) == meant]
        return f"swapped with {sheet.name(others[0])}?" if others else f"did you mean {meant}?"
    broken = [_of_rule(sheet, rule, row, c, expected) for rule in schema.rules_with[c] if rule.broken(row)]
    if broken:
        return "; ".join(broken)
    if _is_as_expected(sheet, r, c, expected):
        return "a rare value, though it fits the row's other cells"
    if isinstance(column, Categories):
        is_rare = row[c] == len(column.values)
        return "few or no other rows have this value" if is_rare else "unusual beside the row's other cells"
    if column.kind != "date":
        return _of_number(sheet, column, c, row[c], expected)
    for rule in schema.rules_with[c]:
        if isinstance(rule, Order) and rule.target == c and not np.isin([row[c], expected], rule.open_ends).any():
            start = row[rule.sources[0]]
            if np.isfinite(start):
                actual, usual = _duration(row[c] - start), _duration(expected - start)
                return f"{actual} after {sheet.name(rule.sources[0])}, where about {usual} is expected"
    if not column.in_range(row[c]):
        return f"{'after' if row[c] > column.high else 'before'} the column's usual dates"
    weekday = f"; it is a {pd.Timestamp(row[c], unit='s').day_name()}" if column.period == WEEK else ""
    return f"an unusual day or time for this row{weekday}"


def _expected(joint: Joint, sheet: Sheet, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    values = sheet.values[rows]
    expected = joint.expected(values, columns)
    # A later date that follows at the usual distance only echoes an odd date, so that one is asked for without it.
    echoes = expected == sheet.values[rows, columns]
    orders = [rule for rule in joint.schema.rules if isinstance(rule, Order)]
    again = echoes & np.isin(columns, [rule.sources[0] for rule in orders])
    for rule in orders:
        values[columns == rule.sources[0], rule.target] = np.nan
    expected[again] = joint.expected(values[again], columns[again])
    intended = sheet.intended[rows, columns]
    return np.where(np.isnan(intended), expected, intended)


def worst_cells(joint: Joint, sheet: Sheet, terms: np.ndarray) -> tuple[ExtensionArray, ExtensionArray]:
    """For each row, the name of the column with the largest term, and the value expected there."""
    worst = worst_columns(terms)
    expected = _expected(joint, sheet, np.arange(len(worst)), worst)
    names, texts = np.full((2, len(worst)), None)
    for c in np.unique(worst[worst >= 0]).tolist():
        names[worst == c] = sheet.name(c)
        texts[worst == c] = sheet.spelled(c, expected[worst == c])
    return pd.array(names, "string"), pd.array(texts, "string")


def describe_cells(joint: Joint, sheet: Sheet, rows: np.ndarray, columns: np.ndarray) -> pd.DataFrame:
    """The `row` and `column` of some cells, what was `found` and `expected` there, and the `reason`.

    Nothing is `expected` where no other value would be likelier.
    """
    records = []
    for r, c, expected in zip(rows.tolist(), columns.tolist(), _expected(joint, sheet, rows, columns).tolist()):
        text = _found(sheet, r, c)
        if np.isnan(sheet.values[r, c]):
            reason = _of_unreadable(sheet, c, text)
        else:
            reason = _reason(sheet, joint.schema, r, c, expected)
        instead = "" if _is_as_expected(sheet, r, c, expected) else _text(sheet, c, expected)
        if sheet.cells[c].is_date and ":" not in instead:
            text = text.removesuffix(" 00:00:00")
        records.append((r, sheet.name(c), text, instead, reason))
    return pd.DataFrame(records, columns=["row", "column", "found", "expected", "reason"]).astype({"row": int})
