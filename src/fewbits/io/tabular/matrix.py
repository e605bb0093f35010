"""A matrix of numbers from a CSV, Excel or Parquet file, as people save them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fewbits.io.tabular.cells import NUMBERS, boolean_values, is_missing_number, is_number, to_numbers
from fewbits.io.tabular.grid import Block, Grid
from fewbits.io.tabular.names import name_key, places_of
from fewbits.io.tabular.tables import TableFile
from fewbits.runtime.errors import InputError, check_choice
from fewbits.runtime.memory import require_memory
from fewbits.runtime.progress import console

BLOCK_CELLS = 2**18
OLD_INDEX = "Unnamed: 0"  # what pandas calls the row labels that it wrote itself, once it has read them back


def _are_names(names: list[str]) -> bool:
    """Not if they are blank, or only the numbers that pandas gives."""
    return any(names) and names != list(map(str, range(len(names))))


def _chosen(path: Path, names: list[str], wanted: Sequence[str]) -> list[int]:
    """The columns that a model knows, in its order. If either side has no names, all are taken as they come."""
    if not _are_names(names) or not wanted or list(map(name_key, names)) == list(map(name_key, wanted)):
        return list(range(len(names)))
    return places_of(wanted, names, str(path))


def _names_to_keep(names: list[str]) -> list[str]:
    return names if all(names) and _are_names(names) else []


@dataclass
class _Reader:
    """The numbers in `columns`. The `spare` columns must stay empty."""

    grid: Grid
    columns: list[int]
    spare: list[int]
    allow_missing: bool
    allow_empty_rows: bool

    def _refuse(self, block: Block, columns: list[int], faulty: np.ndarray, reason: str) -> None:
        if faulty.any():
            row, place = divmod(int(faulty.argmax()), len(columns))
            cell = block.cells[row * block.width + columns[place]].as_py().strip()
            where = f"{self.grid.path}, line {block.lines[row]}, column {columns[place] + 1}"
            raise InputError(f"{where}: {cell[:40]!r} {reason}.")

    def _decimal_mark(self) -> str:
        """The one that the first telling number shows."""
        first_doubt = None
        # Where semicolons separate the cells, 2.500 is as likely to be in thousands.
        doubtful_marks = "[.,]" if self.grid.source.separator == ";" else ","
        for block in self.grid.blocks(BLOCK_CELLS):
            cells = block.take(self.columns)
            with_point, with_comma = (is_number(cells, mark) for mark in ".,")
            if (telling := with_point != with_comma).any():
                return "." if with_point[telling.argmax()] else ","
            doubtful = with_comma & pc.match_substring_regex(cells, doubtful_marks).to_numpy(zero_copy_only=False)
            first_doubt = first_doubt or ((block, doubtful) if doubtful.any() else None)
        if first_doubt:
            reason = "has a mark that could be for decimals or thousands. Give --decimal , or --decimal "
            self._refuse(first_doubt[0], self.columns, first_doubt[1], reason)
        return "."

    def _spelled_numbers(self, block: Block, cells: pa.Array, mark: str) -> np.ndarray:
        values = to_numbers(cells, mark)
        if np.isnan(values).any():
            values = np.fmin(values, boolean_values(cells))
        missing = is_missing_number(cells)
        self._refuse(block, self.columns, np.isnan(values) & ~missing, "is not a number like the others. Correct it")
        if not self.allow_missing:  # a spelled-out NaN is left for the caller, which may be there to fill it
            is_nan = pc.match_substring(cells, "nan", ignore_case=True).to_numpy(zero_copy_only=False)
            self._refuse(block, self.columns, missing & ~is_nan, "is a missing value. Fill or drop it first")
        return values

    def _report_empty_rows(self, lines: list[int]) -> None:
        """A spreadsheet writes a spacer just as pandas writes a row of NaN. Filling must not skip the latter."""
        more = f" (and {len(lines) - 1:,} more)" if len(lines) > 1 else ""
        fault = f"{self.grid.path}, line {lines[0]}{more}, has only empty cells"
        if not self.allow_empty_rows:
            raise InputError(f"{fault}. Write NA in them if they are missing values, or delete the line.")
        console.print(f"{fault}, so it is skipped.")

    def read(self, mark: str | None) -> np.ndarray:
        if mark is not None:
            check_choice("decimal", mark, NUMBERS)
        elif self.grid.source.separator == ";":
            mark = self._decimal_mark()
        parts, size, empty_lines = [], 0, []
        for block in self.grid.blocks(BLOCK_CELLS):
            empty_lines += block.empty_lines
            if self.spare:
                filled = pc.not_equal(pc.utf8_trim_whitespace(block.take(self.spare)), "")
                reason = "is in a column that began empty. Name the column, or empty it"
                self._refuse(block, self.spare, filled.to_numpy(zero_copy_only=False), reason)
            cells = block.take(self.columns)
            values = None if mark == "," else _plain_numbers(cells)
            if values is None:
                if mark is None and pc.any(pc.match_substring(cells, ",")).as_py():
                    return self.read(self._decimal_mark())  # which may change what the earlier blocks meant
                values = self._spelled_numbers(block, cells, mark or ".")
            parts.append(values)
            size += values.nbytes
            require_memory(2 * size, f"the rows of {self.grid.path}")
        if empty_lines:
            self._report_empty_rows(empty_lines)
        return np.concatenate(parts).reshape(-1, len(self.columns))


def _plain_numbers(cells: pa.Array) -> np.ndarray | None:
    """The usual case, at ten times the speed."""
    try:
        return cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None


def read_numbers(
    path: Path,
    allow_missing: bool = False,
    wanted: Sequence[str] = (),
    *,
    header: bool | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> tuple[np.ndarray, list[str]]:
    """The numbers, and their columns' names if there are any. With `allow_missing`, missing values are NaN.

    Titles, empty rows and columns, and the unnamed row labels of pandas and R are left out. If the file has names and
    some are `wanted`, only those columns are read, in that order.
    """
    errors = "strict" if encoding else "replace"  # digits are the same in every 8-bit encoding
    grid = Grid(path, encoding or "utf-8", header, needs_names=False, errors=errors)
    names = [name.strip().removeprefix("# ") for name in grid.names or [""] * grid.width]
    has_row_labels = grid.names is not None and grid.width > 1 and names[0] in ("", OLD_INDEX)
    candidates = range(has_row_labels and names[0] not in wanted, grid.width)
    used = {place for record in grid.head for place, cell in enumerate(record.cells) if cell.strip()}
    keeps_empty = allow_missing and grid.names is None
    columns = [place for place in candidates if names[place] or place in used or keeps_empty]
    if not columns:
        raise InputError(f"{path} has no rows of numbers.")
    spare = sorted(set(candidates).difference(columns))
    columns = [columns[n] for n in _chosen(path, [names[place] for place in columns], wanted)]
    has_labels = len(columns) + len(spare) < grid.width  # which a row of missing values would have too
    values = _Reader(grid, columns, spare, allow_missing, has_labels or not allow_missing).read(decimal)
    return values, _names_to_keep([names[place] for place in columns])


def read_columns(grid: Grid, columns: list[int], decimal: str | None = None) -> np.ndarray:
    """The numbers in some columns, with NaN for missing values. The other columns may hold anything."""
    return _Reader(grid, columns, spare=[], allow_missing=True, allow_empty_rows=grid.width > 1).read(decimal)


def read_parquet_numbers(path: Path, wanted: Sequence[str] = ()) -> tuple[np.ndarray, list[str]]:
    """As `read_numbers`. One column of equally long lists, as embeddings are stored, is a matrix too."""
    frame = TableFile(path).whole()
    frame = frame.iloc[:, _chosen(path, list(frame.columns), wanted)]
    columns = [pa.chunked_array(pa.array(column)).combine_chunks() for _, column in frame.items()]
    if len(columns) == 1 and columns[0].type.num_fields == 1 and not pa.types.is_struct(columns[0].type):
        if columns[0].null_count or len(pc.list_value_length(columns[0]).unique()) > 1:
            raise InputError(f"{path} holds lists of different lengths. Make them all as long.")
        return _typed_numbers(path, frame.columns[0], columns[0].flatten()).reshape(len(frame), -1), []
    values = [_typed_numbers(path, name, column) for name, column in zip(frame.columns, columns)]
    return np.column_stack(values), _names_to_keep(list(frame.columns))


def _typed_numbers(path: Path, name: str, column: pa.Array) -> np.ndarray:
    if pa.types.is_floating(column.type):
        return column.to_numpy(zero_copy_only=False)
    if not (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type) or pa.types.is_decimal(column.type)):
        raise InputError(f"{path}, column {name!r}, holds {column.type} values, not numbers. Leave it out.")
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
