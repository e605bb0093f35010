"""Which of a file's first records are titles, which names the columns, and where the values start."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewbits.io.tabular.cells import ANY_NUMBER, BOOLEANS, MISSING_NUMBER
from fewbits.runtime.errors import InputError

PROBED_RECORDS, PROBED_CELLS = 60, 200
NOT_FINITE = re.compile(r"[-+]?(inf|infinity|nan)|#[a-z/0]+[!?]")  # or a spreadsheet's error
PLAIN_NUMBER = re.compile(r"[0-9]{1,9}(\.[0-9]{1,6})?")
UNSIGNED_NUMBER = re.compile(r"[0-9]+([.,][0-9]+)?")
LEAST_SORTED = 8  # numbers; so many are in order by chance once in 20,160 rows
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


def _is_lone_cell(row: Row, below: Row) -> bool:
    return _filled(row) == 1 and _filled(below) > 1


def _top_of_numbers(rows: list[Row]) -> int | None:
    """If the values are all numbers: the last line of names above them, or else the first below any title."""
    first = next((n for n, row in enumerate(rows) if not _words(row)), None)
    if first is None:
        return None
    n_with_words = sum(bool(_words(row)) for row in rows[first:])
    if 4 * n_with_words > len(rows) - first:
        return None
    while first + 2 < len(rows) and _is_lone_cell(rows[first], rows[first + 1]) and _is_names(rows[first + 1]):
        first += 2  # a title that is only a number
    above, values = rows[:first], rows[first]
    names = [n for n, row in enumerate(above) if _is_names(row) and _fits(row, values)]
    names = [n for n in names if 2 * _filled(above[n]) > _filled(values)]
    if names:
        return names[-1]
    titles = [n for n, row in enumerate(above) if _words(row[:1]) and not _fits(row, values)]
    titles += [n for n, row in enumerate(above) if _is_lone_cell(row, values)]
    return max(titles, default=-1) + 1


def _top_of_table(rows: list[Row], lines: list[int]) -> int:
    """The first record that is not a title."""
    width = Counter(map(_filled, reversed(rows))).most_common(1)[0][0]
    top = next(n for n, row in enumerate(rows) if 2 * _filled(row) > width)
    first_full = next(n for n, row in enumerate(rows) if _filled(row) >= width)
    last_candidate = min(max(top + 3, first_full), len(rows) - 2)
    for later in range(top + 1, last_candidate + 1):  # a title may have several cells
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
    values = list(map(float, numbers))
    steps = np.diff(values)
    return values if steps[0] > 0 and np.allclose(steps, steps[0]) else []


def _are_years(series: list[float]) -> bool:
    return bool(series) and series[0] in YEARS and series[-1] in YEARS


def _direction(row: Row) -> int:
    """1 if the row has many numbers and they all rise, -1 if they all fall, and otherwise 0."""
    numbers = _numbers(row)
    if len(numbers) < LEAST_SORTED or not all(map(UNSIGNED_NUMBER.fullmatch, numbers)):
        return 0
    steps = np.diff([float(number.replace(",", ".")) for number in numbers])
    return int((steps > 0).all()) - int((steps < 0).all())


def _could_be_axis(row: Row, below: list[Row]) -> bool:
    """Whether its numbers are in order and most rows' are not, as with the wavelengths above spectra."""
    direction = _direction(row)
    return direction != 0 and 2 * sum(_direction(other) == direction for other in below) < len(below)


def _is_header_with_words(row: Row, below: list[Row]) -> bool | None:
    """For a row of both words and numbers."""
    n_numbers, series = len(_numbers(row)), _series(row)
    if _are_years(series):
        return True
    if below and _words(below[0]) and all(map(_series, below)):
        return False
    has_fewer_numbers = any(n_numbers < len(_numbers(other)) for other in below)
    if len(series) > 2 or (has_fewer_numbers and len(_words(row)) > n_numbers):
        return True
    return None if (series and has_fewer_numbers) or _could_be_axis(row, below) else False


def _is_pandas_header(row: Row, below: list[Row]) -> bool:
    """Whether the rows below make it plain that 0, 1, 2... are names."""
    width = len(_numbers(row))
    first_column = [other[0] for other in below]
    values = [cell for other in below for cell in _numbers(other)]
    if not row[0] and first_column == list(map(str, range(len(below)))):
        return True
    if len(below) > 2 and _series([row[0], *first_column]):  # times, from 0
        return False
    all_smaller = width > 2 and all(cell.isdecimal() and int(cell) < width - 1 for cell in values)
    return all_smaller or any("." in cell for cell in values) or (width > 7 and not _series(below[0]))


def _is_header(row: Row, below: list[Row]) -> bool | None:
    """None if the row could be either names or values."""
    words, numbers = _words(row), _numbers(row)
    if not numbers:
        return any(word.lower() not in BOOLEANS for word in words)
    if words:
        return _is_header_with_words(row, below)
    if row == ["0"]:  # pandas' name for a column, which is easy to tell only from numbers with decimals
        values = [cell for other in below for cell in _numbers(other)]
        return None if values and all("." in cell for cell in values) else False
    n_names = len(row) if row[0] else len(row) - 1
    if len(numbers) < min(n_names, PROBED_CELLS - 1):  # some are missing
        return False
    series = _series(row)
    if series and numbers == list(map(str, range(len(numbers)))):
        return True if below and _is_pandas_header(row, below) else None
    stands_out = bool(below) and (_are_years(series) or (len(series) > 2 and not _series(below[0])))
    return None if stands_out or _could_be_axis(row, below) else False


def without_comments(head: list[Record]) -> list[Record]:
    """For cells between spaces, where # is a cell. NumPy writes its header as a comment, so one of names is kept."""
    records = []
    for line, cells in head:
        if cells[0] != "#":
            records.append(Record(line, cells))
        elif _is_names(cells[1:]):
            records.append(Record(line, cells[1:]))
    return records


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
