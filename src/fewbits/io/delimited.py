"""The records of a CSV file, whatever separates its cells. Every command reads such files through this."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, product
from pathlib import Path

from fewbits.io.text import lines
from fewbits.runtime.errors import InputError

SEPARATORS = ";\t|,"  # a comma loses a tie, since it may be a decimal mark
PROBED_LINES = 50
NUMBER = re.compile(r"\s*[-+−]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)\s*", re.IGNORECASE)
Record = tuple[int, list[str]]  # the line that it starts on, and its cells


def count_numbers(cells: Iterable[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells)


class Delimited:
    """Iterates over the records that are not empty. A file `of_numbers` may also be in columns of spaces."""

    def __init__(self, path: Path, encoding: str = "utf-8", of_numbers: bool = False) -> None:
        self.path, self.encoding, self.of_numbers = path, encoding, of_numbers
        head = list(islice(filter(str.strip, self._lines()), PROBED_LINES))

        def evenness(dialect: tuple[str, bool]) -> int:
            """How many lines are in records of the commonest width above 1."""
            widths: Counter[int] = Counter()
            reader = csv.reader(head, delimiter=dialect[0], skipinitialspace=dialect[1], strict=True)
            with suppress(csv.Error):
                for cells in reader:
                    widths[len(cells)] += reader.line_num - widths.total()
            return max((count for width, count in widths.items() if width > 1), default=0)

        dialects = product(SEPARATORS + " ", [True]) if of_numbers else product(SEPARATORS, [False, True])
        best = max(dialects, key=evenness)
        self.separator, self._padded = best if evenness(best) else (",", of_numbers)

    def _lines(self) -> Iterator[str]:
        if self.of_numbers:  # digits are the same in every 8-bit encoding
            return (line.strip(" \r\n") for line in lines(self.path, errors="replace"))
        return lines(self.path, self.encoding)

    def __iter__(self) -> Iterator[Record]:
        reader = csv.reader(self._lines(), delimiter=self.separator, skipinitialspace=self._padded, strict=True)
        line = 1
        try:
            for cells in reader:
                if cells and (cells[0].strip() or "".join(cells).strip()):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line}, is not CSV ({error}). Check its quotation marks.") from error
