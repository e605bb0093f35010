"""Which of a file's first records are titles, which names the columns, and where the values start."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewbits.io.tabular.cells import ANY_NUMBER, MISSING_NUMBER
from fewbits.runtime.errors import InputError

PROBED_RECORDS, PROBED_CELLS = 60, 200
NOT_FINITE = re.compile(r"[-+]?(inf|infinity|nan)|#[a-z/0]+[!?]")  # or a spreadsheet's error
PLAIN_NUMBER = re.compile(r"[0-9]{1,9}(\.[0-9]{1,6})?")
YEARS = range(1800, 2200)
Row = list[str]


class Record(NamedTuple):
    line: int
    cells: list[str]


def is_value(cell: str) -> bool:
    """Whether a cell could stand in a column of numbers."""
    text = cell.strip().lower()
    return bool(text in MISSING_NUMBER or ANY_NUMBER.fullmatch(text) or NOT_FINITE.fullmatch(text))


def _filled(row: Row) -> int:
    """The empty cell above pandas' row labels counts."""
    return len(row) if all(row[1:]) else sum(map(bool, row))


def _numbers(row: Row) -> list[str]:
    return [cell for cell in row[:PROBED_CELLS] if ANY_NUMBER.fullmatch(cell)]


def _words(row: Row) -> list[str]:
    return [cell for cell in row[:PROBED_CELLS] if not is_value(cell)]


def _is_names(row: Row) -> bool:
    return bool(_words(row)) and not _numbers(row)


def _fits(names: Row, row: Row) -> bool:
    """Whether the two are as wide, but for separators at the end."""
    return not any(names[len(row) :]) and not any(row[len(names) :])


def _top_of_numbers(rows: list[Row]) -> int | None:
    """If the values are all numbers: the last line of names above them, or else the first below any title."""
    first = next((n for n, row in enumerate(rows) if not _words(row)), None)
    if first is None or 4 * sum(bool(_words(row)) for row in rows[first:]) > len(rows) - first:
        return None
    while first + 2 < len(rows) and _filled(rows[first]) == 1 < _filled(rows[first + 1]) and _is_names(rows[first + 1]):
        first += 2  # a title that is only a number
    names = [n for n in range(first) if _is_names(rows[n]) and _fits(rows[n], rows[first])]
    if names := [n for n in names if 2 * _filled(rows[n]) > _filled(rows[first])]:
        return names[-1]
    titles = [n for n in range(first) if _words(rows[n][:1]) and not _fits(rows[n], rows[first])]
    titles += [n for n in range(first) if _filled(rows[n]) == 1 < _filled(rows[first])]
    return max(titles, default=-1) + 1


def _top_of_table(rows: list[Row], lines: list[int]) -> int:
    """The first record that is not a title."""
    width = Counter(map(_filled, reversed(rows))).most_common(1)[0][0]
    top = next(n for n, row in enumerate(rows) if 2 * _filled(row) > width)
    first_full = next(n for n, row in enumerate(rows) if _filled(row) >= width)
    for later in range(top + 1, min(max(top + 3, first_full) + 1, len(rows) - 1)):  # a title may have several cells
        is_fuller = _filled(rows[later]) > _filled(rows[top]) + (not rows[top][0])
        is_set_apart = lines[later] > lines[later - 1] + 1 and later == top + 1 and _numbers(rows[top])
        recurs = any(name and name == cell for row in rows[later + 1 :] for name, cell in zip(rows[later], row))
        if (is_fuller or is_set_apart) and _is_names(rows[later]) and not recurs:
            top = later
    return top


def _series(row: Row) -> list[float]:
    """The row's numbers if there are several that rise by one step, as years and pandas' 0, 1, 2 do."""
    numbers = _numbers(row)
    if len(numbers) < 2 or not all(map(PLAIN_NUMBER.fullmatch, numbers)):
        return []
    steps = np.diff(values := list(map(float, numbers)))
    return values if steps[0] > 0 and np.allclose(steps, steps[0]) else []


def _is_header(row: Row, below: list[Row]) -> bool | None:
    """None if the row could be either names or values."""
    words, numbers, series = _words(row), _numbers(row), _series(row)
    if not numbers:
        return bool(words)
    are_years = bool(series) and series[0] in YEARS and series[-1] in YEARS
    if words:
        if below and all(_series(other) for other in below) and not are_years and _words(below[0]):
            return False
        fewer = len(numbers) < max((len(_numbers(other)) for other in below), default=0)
        return bool(series and (are_years or fewer or len(series) > 2)) or (fewer and len(words) > len(numbers))
    values = [cell for other in below for cell in _numbers(other)]
    if row == ["0"]:  # pandas' name for a column, which is easy to tell only from numbers with decimals
        return None if values and all("." in cell for cell in values) else False
    names = row[1:] if not row[0] else row
    if not series or len(numbers) < min(len(names), PROBED_CELLS - 1):
        return False
    continues = bool(below) and bool(_series(below[0]))
    if numbers == list(map(str, range(len(numbers)))):
        is_indexed = not row[0] and [other[0] for other in below] == list(map(str, range(len(below))))
        all_smaller = len(names) > 2 and all(cell.isdecimal() and int(cell) < series[-1] for cell in values)
        is_sure = is_indexed or all_smaller or any("." in cell for cell in values) or (len(names) > 7 and not continues)
        return True if below and is_sure else None
    return None if below and (are_years or (len(series) > 2 and not continues)) else False


def _with_row_labels(rows: list[Row]) -> list[Row]:
    """R leaves out the cell above its row labels."""
    names, *below = rows
    is_short = len(names) > 1 and _is_names(names) and all(len(row) == len(names) + 1 and row[-1] for row in below)
    is_counted = [row[0] for row in below] == [str(n + 1) for n in range(len(below))]
    return [["", *names], *below] if below and is_short and is_counted else rows


def _are_units(row: Row, above: Row) -> bool:
    """Whether the row above holds the names. Units have gaps, repeats or brackets, which names seldom do."""
    if len(row) != len(above) or len(_words(above)) < min(len(above), PROBED_CELLS) or len(row) == 1:
        return False
    return len(set(_words(row))) < len(set(_words(above))) or all(cell.startswith(("(", "[")) for cell in row)


def find_header(path: Path, head: list[Record], header: bool | None, needs_names: bool) -> tuple[Record | None, int]:
    """The names if there are any, and the place in `head` of the first record of values.

    `header` says whether there are. Without it a doubt is an error, unless the caller `needs_names`.
    """
    rows = _with_row_labels([[cell.strip() for cell in record.cells] for record in head])
    top = None if needs_names else _top_of_numbers(rows)  # in a table, words above numbers may be values too
    if top is None:
        top = _top_of_table(rows, [record.line for record in head])
    line = head[top].line
    if header is None:
        header = _is_header(rows[top], rows[top + 1 :])
        if header is None and not needs_names:
            raise InputError(
                f"{path}, line {line}, could hold the columns' names or the first values "
                f"({', '.join(rows[top][:3])}). Give --header or --no-header."
            )
        if header is False and needs_names:
            raise InputError(f"{path}, line {line}, holds values, not names. Put a line of column names above it.")
    if header is False:
        return None, top
    follows_names = not needs_names and top > 0 and head[top - 1].line == line - 1
    place = top - 1 if follows_names and _are_units(rows[top], rows[top - 1]) else top
    label = [""] * (len(rows[place]) - len(head[place].cells))
    return Record(head[place].line, label + head[place].cells), top + 1
