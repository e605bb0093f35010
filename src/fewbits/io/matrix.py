"""A matrix of numbers from a CSV file, as people save them."""

import re
from array import array
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fewbits.io.delimited import NUMBER, PROBED_LINES, Delimited, Record, count_numbers
from fewbits.runtime.errors import InputError

MAYBE_THOUSANDS = re.compile(r"\s*[-+−]?[1-9]\d{0,2},\d{3}\s*")
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's error
HOLES = {"?", "na", "n/a", "#n/a", "null", "none"}


def _body(path: Path, found: Iterator[Record]) -> tuple[list[Record], list[str]]:
    """The first rows of numbers, and the line above them. A row with a word in it is kept, to be reported."""
    head = list(islice(found, PROBED_LINES))
    rows = [[cell.strip() for cell in cells if cell.strip()] for _, cells in head]
    start = next((i for i, row in enumerate(rows) if count_numbers(row) == len(row)), len(rows))
    while start and 2 * count_numbers(row := rows[start - 1]) >= len(row) and not COMMENT.match(row[0]):
        if start < len(rows) and len(row) != len(rows[start]) and len(head[start - 1][1]) != len(head[start][1]):
            break
        start -= 1
    named = 0 < start < len(rows) and len(rows[start - 1]) == len(head[start][1])
    if (
        not named
        and start < len(rows)
        and len(rows[start]) > 1
        and rows[start] == list(map(str, range(len(rows[start]))))
    ):
        # pandas names columns 0, 1, 2...
        start += not head[start][1][0] or any("." in cell for row in rows[start + 1 :] for cell in row)
    if start == len(rows):
        raise InputError(f"{path} has no rows of numbers.")
    return head[start:], head[start - 1][1] if start else []


def read_numbers(path: Path, holes: bool = False) -> tuple[np.ndarray, list[str]]:
    """The numbers, and the header's names if there is one. With `holes`, empty cells and the likes of NA are NaN.

    Titles, empty rows and columns, and the unnamed row labels that pandas and R write are left out.
    """
    found = iter(Delimited(path, of_numbers=True))
    if holes:
        found = ((line, ["nan" if c.strip().lower() in HOLES else c for c in cells]) for line, cells in found)
    head, header = _body(path, found)
    width = len(head[0][1])
    labelled = len(header) == width > 1 and not header[0].strip()
    columns = [c for c in range(labelled, width) if any("".join(cells[c : c + 1]).strip() for _, cells in head)]
    columns = sorted({*columns, *(c for c in range(width) if len(header) == width and header[c].strip())})
    columns = list(range(labelled, width)) if holes and len(header) != width else columns
    spare = sorted(set(range(labelled, width)) - set(columns))
    values, with_point, with_comma, surely_decimal = array("d"), None, None, False
    for number, cells in chain(head, found):
        if len(cells) != width or any(cells[c].strip() for c in spare):
            raise InputError(f"{path}, line {number}, does not have the {len(columns)} columns of line {head[0][0]}.")
        cells = cells if len(columns) == width else [cells[c] for c in columns]
        cells = [cell.strip() or "nan" for cell in cells] if holes else cells
        joined = "".join(cells)
        with_point = with_point or ("." in joined and number)
        if "," in joined or "−" in joined:
            with_comma = with_comma or ("," in joined and number)
            surely_decimal = surely_decimal or any("," in c and not MAYBE_THOUSANDS.fullmatch(c) for c in cells)
            cells = [cell.replace(",", ".").replace("−", "-") if NUMBER.fullmatch(cell) else cell for cell in cells]
        try:
            values.extend(map(float, cells))
        except ValueError:
            column, cell = next((c, cell) for c, cell in zip(columns, cells) if not NUMBER.fullmatch(cell))
            raise InputError(f"{path}, line {number}, column {column + 1}: {cell[:40]!r} is not a number.") from None
    if with_comma and (with_point or not surely_decimal):
        raise InputError(f"{path}, line {with_comma}: a comma could mark decimals or thousands. Save plain numbers.")
    table = np.frombuffer(values).reshape(-1, len(columns))
    counting = np.arange(len(columns))
    if (
        not header
        and len(table) > 1
        and np.array_equal(table[0], counting)
        and not np.any(table[1:] >= counting[-1])
        and len(columns) > 2
    ):
        table = table[1:]  # pandas' names again, above small whole numbers
    names = [header[c].strip() for c in columns] if len(header) == width else []
    return table, names if all(names) and not all(map(NUMBER.fullmatch, names)) else []
