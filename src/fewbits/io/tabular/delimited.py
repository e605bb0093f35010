"""The records of a CSV file, whatever separates its cells."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fewbits.io.decoding import LONGEST_LINE, lines
from fewbits.io.tabular.header import PROBED_RECORDS, Record, is_value
from fewbits.runtime.errors import InputError

SEPARATORS = "\t;|, "  # a comma loses a tie, since it may be a decimal mark
ONE_COLUMN = "\x1f"  # a separator that text does not hold
BLOCK_CHARACTERS = 2**23
ROWS_TYPE = pa.large_list(pa.large_string())
Rows = tuple[np.ndarray, pa.Array]  # the line that each record starts on, and each one's list of cells

csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))  # a cell may hold a whole document


@dataclass(frozen=True)
class Dialect:
    separator: str
    padded: bool = False  # with spaces after each separator
    quoted: bool = True

    def records(self, source: Iterable[str], first_line: int = 1) -> Iterator[tuple[int, int, list[str]]]:
        """Each record's first and last line, and its cells. A csv.Error gains the line as its last argument."""
        reader = csv.reader(
            (line.strip(" \t\r\n") for line in source) if self.separator == " " else source,
            delimiter=self.separator,
            skipinitialspace=self.padded,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=True,
        )
        start = first_line
        try:
            for cells in reader:
                yield start, first_line + reader.line_num - 1, cells
                start = first_line + reader.line_num
        except csv.Error as error:
            raise csv.Error(str(error), start) from error

    def split(self, unquoted_lines: list[str], first_line: int) -> Rows:
        """The same records as `records` gives, several times as fast, for lines that hold no quotation mark."""
        texts = pa.array(unquoted_lines, pa.large_string())
        texts = pc.ascii_trim(texts, " \t\r\n" if self.separator == " " else "\r\n")
        if self.padded:
            texts = pc.replace_substring_regex(texts, f"(^|[{self.separator}]) +", r"\1")
        has_cells = pc.not_equal(texts, "").to_numpy(zero_copy_only=False)
        return first_line + np.flatnonzero(has_cells), pc.split_pattern(texts.filter(has_cells), self.separator)


# Tab-separated text is often written with its quotation marks left as they are, and so is one column of sentences.
DIALECTS = [
    *(Dialect(separator, padded) for separator in SEPARATORS[:-1] for padded in (False, True)),
    Dialect(" ", padded=True),
    Dialect("\t", quoted=False),
]


@dataclass
class _Trial:
    """The first records of a file in one dialect."""

    dialect: Dialect
    head: list[Record]
    failed: bool

    @property
    def rows(self) -> list[list[str]]:
        return [record.cells for record in self.head]

    @property
    def width(self) -> int:
        """The commonest above 1."""
        widths = Counter(len(cells) for cells in self.rows if len(cells) > 1)
        return max(widths, key=widths.__getitem__, default=0)

    def merit(self) -> tuple[float, bool, bool]:
        rows, width = self.rows, self.width
        are_numbers = bool(rows) and all(map(is_value, rows[-1][:50]))
        if not width or (self.dialect.separator == " " and not are_numbers):
            return 0, False, False
        evenness = sum(len(cells) == width for cells in rows) / (len(rows) + self.failed)
        first = next(cells for cells in rows if len(cells) == width)
        keeps_padding = not self.dialect.padded and all(cell.startswith(" ") for cell in first[1:])
        return evenness, are_numbers, not keeps_padding

    def is_one_column(self) -> bool:
        """Whether the separator is only the punctuation of sentences, under one name."""
        rows, width = self.rows, self.width
        if not self.merit()[0]:
            return True
        if len(rows[0]) > 1:
            return False
        later = rows[len(rows) // 2 :]
        first = next(cells for cells in rows if len(cells) == width)
        is_spaced = first[-1].startswith(" ") or self.dialect.padded
        is_sentence = first[-1].rstrip().endswith(tuple(".!?")) or max(len(cell.split()) for cell in first) > 5
        is_ragged = 4 * sum(len(cells) == width for cells in later) < 3 * len(later)
        return (is_spaced and is_sentence) or is_ragged


class Delimited:
    """A text file's `head` of records that are not empty, and all its `rows`."""

    def __init__(self, path: Path, encoding: str, errors: str = "strict", header: bool | None = None) -> None:
        self.path, self._decoding = path, (encoding, errors)
        self._source, self._seen = lines(path, encoding, errors), list[str]()
        best = max(map(self._try, DIALECTS), key=_Trial.merit)
        if best.is_one_column() or self._has_decimal_commas(best, header):
            best = self._try(Dialect(ONE_COLUMN))
            if best.failed:
                unquoted = self._try(Dialect(ONE_COLUMN, quoted=False))
                best = unquoted if all(cells[0].count('"') % 2 == 0 for cells in unquoted.rows) else best
        self.dialect, self.head = best.dialect, best.head
        del self._source, self._seen
        if best.failed:
            for _ in self.rows(1, PROBED_RECORDS):  # raises at the faulty line
                pass

    @property
    def separator(self) -> str:
        """The one to write a copy with."""
        return self.dialect.separator if self.dialect.separator in "\t;|" else ","

    def _first_lines(self) -> Iterator[str]:
        """From the top each time, without decoding the file again."""
        yield from self._seen
        for line in self._source:
            self._seen.append(line)
            yield line

    def _try(self, dialect: Dialect) -> _Trial:
        head, size = [], 0
        try:
            for line, _, cells in dialect.records(self._first_lines()):
                if text := "".join(cells).strip():
                    head.append(Record(line, cells))
                    size += len(text)
                if len(head) == PROBED_RECORDS or (size > BLOCK_CHARACTERS // 8 and len(head) > 8):
                    break
        except csv.Error:
            return _Trial(dialect, head, failed=True)
        return _Trial(dialect, head, failed=False)

    def _has_decimal_commas(self, trial: _Trial, header: bool | None) -> bool:
        """One word above lines such as 1,5 may name one column, or be the title of two."""
        name, *rows = trial.rows
        if trial.dialect != Dialect(",") or trial.width != 2 or len(name) > 1 or name[0].startswith("#"):
            return False
        if is_value(name[0]) or not all(is_value(",".join(cells)) for cells in rows):
            return False
        if header is None:
            raise InputError(
                f"{self.path}, line {trial.head[1].line}, could be one number with a decimal comma, or two numbers. "
                f"Give --header if {name[0][:40]!r} names one column, or --no-header if it is a title."
            )
        return header

    def rows(self, first_line: int, size: int) -> Iterator[Rows]:
        """The records from that line on, in blocks of up to `size` lines or so. A blank line is no record."""
        source = islice(lines(self.path, *self._decoding), first_line - 1, None)
        while block := _next_lines(source, size):
            if not any('"' in line for line in block):
                yield self.dialect.split(block, first_line)
                first_line += len(block)
                continue
            starts, records = [], []
            try:
                # The last record may go on past the block, so the reader can draw on the lines after it.
                for start, end, cells in self.dialect.records(chain(block, source), first_line):
                    if cells:
                        starts.append(start)
                        records.append(cells)
                    if end + 1 >= first_line + len(block):
                        break
            except csv.Error as error:
                line = error.args[-1]
                raise InputError(
                    f"{self.path}, line {line}, is not CSV. Put quotation marks round a cell that has any, "
                    "and double those inside it."
                ) from error
            yield np.array(starts, int), pa.array(records, ROWS_TYPE)
            first_line = end + 1


def _next_lines(source: Iterator[str], most: int) -> list[str]:
    block, size = [], 0
    for line in islice(source, most):
        block.append(line)
        size += len(line)
        if size > BLOCK_CHARACTERS:
            break
    return block
