"""A CSV file or a sheet below its titles and header: a rectangle of text cells, a block at a time."""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fewbits.io.suffixes import COMPRESSED, EXCEL, NUMPY
from fewbits.io.tabular.delimited import ROWS_TYPE, Delimited
from fewbits.io.tabular.excel import Workbook
from fewbits.io.tabular.header import find_header, without_comments
from fewbits.runtime.errors import InputError


@dataclass(frozen=True)
class Block:
    lines: np.ndarray
    cells: pa.Array  # row after row
    width: int
    empty_lines: list[int]  # of the rows of empty cells since the block before, which were left out

    def take(self, columns: list[int]) -> pa.Array:
        """The cells of these columns, row after row."""
        if columns == list(range(self.width)):
            return self.cells
        return self.cells.take(np.add.outer(np.arange(len(self.lines)) * self.width, columns).ravel())


class Grid:
    """`names` is None if the file has no header, and `head` is the first records of values."""

    def __init__(
        self, path: Path, encoding: str, header: bool | None, needs_names: bool, errors: str = "strict"
    ) -> None:
        if not path.is_file():
            raise InputError(f"{path}: no such file.")
        if path.suffix.lower() in (*NUMPY, *COMPRESSED):
            raise InputError(f"{path} is not a CSV, TSV, Parquet or Excel file. Save the table as one of those.")
        self.path = path
        self.source = Workbook(path) if path.suffix.lower() in EXCEL else Delimited(path, encoding, errors, header)
        head = self.source.head
        if isinstance(self.source, Delimited) and self.source.dialect.separator == " ":
            head = without_comments(head)
        if not head:
            raise InputError(f"{path} is empty: it has no rows.")
        names, start = find_header(path, head, header, needs_names)
        if start == len(head):
            raise InputError(f"{path} has no rows{'' if needs_names else ' of numbers'}.")
        self.names = names.cells if names else None
        self.head, self._top = head[start:], names or head[start]
        self.width = len(self._top.cells)

    def _padded(self, line: int, cells: list[str]) -> list[str]:
        """A record may differ from the first only by empty cells at the end."""
        shorter, longer = sorted((cells, self._top.cells), key=len)
        if "".join(longer[len(shorter) :]).strip():
            quoting = f"Put quotation marks round a cell that holds {self.source.separator!r}."
            raise InputError(
                f"{self.path}, line {line}, has {len(cells)} cells, but line {self._top.line} has {self.width}. "
                + (quoting if len(cells) > self.width else "Complete or remove it.")
            )
        return (cells + [""] * self.width)[: self.width]

    def blocks(self, n_cells: int) -> Iterator[Block]:
        """Of about that many cells. Rows with nothing in them are left out."""
        nothing = pa.scalar("", pa.large_string())
        empty_lines: list[int] = []
        for lines, rows in self.source.rows(self._top.line, max(1, n_cells // max(self.width, 8))):
            text = pc.utf8_trim_whitespace(pc.binary_join(rows, nothing))
            is_empty = pc.equal(text, nothing).to_numpy(zero_copy_only=False)
            is_full_width = rows.value_lengths().to_numpy() >= self.width  # as a line of spaces is not
            empty_lines += lines[is_empty & is_full_width].tolist()
            is_kept = ~is_empty & (lines >= self.head[0].line)
            if not is_kept.all():
                lines, rows = lines[is_kept], rows.filter(is_kept)
            if (rows.value_lengths().to_numpy() != self.width).any():
                rows = pa.array(map(self._padded, lines.tolist(), rows.to_pylist()), ROWS_TYPE)
            if len(lines):
                n_above = bisect(empty_lines, lines[-1])  # the others may be the end of the file
                yield Block(lines, rows.flatten(), self.width, empty_lines[:n_above])
                empty_lines = empty_lines[n_above:]
