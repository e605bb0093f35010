"""Signals in the columns of a CSV file or a sheet. Whatever is not a signal stays text, exactly as it was typed."""

import codecs
import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fewbits.io.arrays import CsvOptions
from fewbits.io.decoding import lines
from fewbits.io.media.series import find_series
from fewbits.io.outputs import begins_with, write_bytes
from fewbits.io.tabular.cells import inert, is_missing_number, is_number, to_numbers
from fewbits.io.tabular.delimited import Delimited
from fewbits.io.tabular.grid import Grid
from fewbits.io.tabular.matrix import BLOCK_CELLS, read_columns
from fewbits.io.tabular.names import name_key, places_of
from fewbits.runtime.errors import InputError

MOST_UNNAMED = 16  # columns of signals; a wider file with no names is an image
MOST_CODES = 10  # distinct numbers in a column of codes or settings
TIME_WORDS = "t|time|timestamp|datetime|date|year|quarter|month|week|weekday|day|hour|minute|second|seconds|ts|elapsed"
AXIS_NAME = re.compile(
    rf"({TIME_WORDS}|index|id|frame|trial|label|class|epoch|event|marker|code|zip|postcode)"
    r"( ?[(\[/].*| (s|ms|us|µs|ns|sec|min|h))?|.* (id|code|label)"
)


def _is_numeric(cells: pa.Array) -> bool:
    """Mostly numbers, so that a mistyped one is reported and not passed over."""
    cells = cells[:: max(1, len(cells) // 2000)]
    n_numbers = np.count_nonzero(is_number(cells, ".") | is_number(cells, ","))
    return bool(2 * n_numbers > np.count_nonzero(~is_missing_number(cells)))


def _is_codes(values: np.ndarray) -> bool:
    return len(np.unique(values)) <= min(MOST_CODES, len(values) / 2)


def _is_clock(values: np.ndarray) -> bool:
    """Rising at an even pace, with jitter of under 1% of the whole span."""
    lag = max(1, len(values) // 100)
    rises = values[lag:] - values[:-lag]
    if not len(rises) or np.mean(rises > 0) < 0.98:
        return False
    return bool(np.abs(values - np.linspace(values[0], values[-1], len(values))).max() < 0.01 * np.ptp(values))


def _is_signal(name: str, values: np.ndarray) -> bool:
    """Noise goes up and down at nearly every step. Times, counters, labels and markers do not."""
    values = values[np.isfinite(values)]
    if _is_codes(values) or _is_clock(values):
        return False
    steps = np.diff(values)
    rarer = min(np.count_nonzero(steps > 0), np.count_nonzero(steps < 0))
    return bool(rarer > 0.02 * len(steps)) and not AXIS_NAME.fullmatch(name_key(name))


def _codes(cells: pa.Array) -> np.ndarray:
    """A number for each distinct text, whatever its padding and, but for single letters, its case."""
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.greater(pc.utf8_length(cells), 1), pc.utf8_lower(cells), cells)
    return np.asarray(cells.dictionary_encode().indices, np.int64)


def _spelled_like(values: np.ndarray, cells: pa.Array, before: np.ndarray) -> list[str]:
    """With the decimal mark and the decimal places of `cells`, which hold the numbers `before`."""
    mark = "." if np.array_equal(to_numbers(cells, "."), before, equal_nan=True) else ","
    if pc.any(pc.match_substring_regex(cells, "[0-9][eE]")).as_py():
        texts = map(repr, values.tolist())
    else:
        decimals = pc.extract_regex(cells, f"[{mark}](?P<digits>[0-9]*)")
        places = pc.max(pc.utf8_length(pc.struct_field(decimals, "digits"))).as_py() or 0
        texts = map(f"{{:z.{places}f}}".format, values.tolist())
    return [text.replace(".", mark) for text in texts]


def is_image(grid: Grid) -> bool:
    """Whether a file is wide, and has no names but the numbers that pandas gives."""
    names = [name for name in grid.names or [] if name.strip()]
    return grid.width > MOST_UNNAMED and names == list(map(str, range(len(names))))


def open_grid(path: Path, options: CsvOptions) -> Grid:
    return Grid(path, options.encoding or "utf-8", options.header, needs_names=False)


class SignalTable:
    """`values` (rows, numeric columns) has NaN for gaps. Change its columns `signals`, and then `write`."""

    def __init__(self, grid: Grid, options: CsvOptions, wanted: Sequence[str] = ()) -> None:
        self.grid, self.encoding = grid, options.encoding or "utf-8"
        self.names = [name.strip() for name in grid.names or [""] * grid.width]
        self.names = [name or f"column {place + 1}" for place, name in enumerate(self.names)]
        blocks = list(grid.blocks(BLOCK_CELLS))
        self._cells = [pa.concat_arrays([block.take([place]) for block in blocks]) for place in range(grid.width)]
        chosen = places_of(wanted, self.names, str(grid.path))
        self.numeric = [place for place, cells in enumerate(self._cells) if place in chosen or _is_numeric(cells)]
        if not self.numeric:
            raise InputError(f"{grid.path} has no column of numbers.")
        self._read = read_columns(grid, self.numeric, options.decimal)
        self.values = self._read.copy()
        if not chosen:
            columns = zip(self.numeric, self.values.T)
            chosen = [place for place, values in columns if grid.width == 1 or _is_signal(self.names[place], values)]
        self.signals = [self.numeric.index(place) for place in chosen]
        if not self.signals:
            raise InputError(f"{grid.path} has no column that looks like a noisy signal. Name one with --column.")

    def name(self, signal: int) -> str:
        return self.names[self.numeric[signal]]

    def series(self) -> tuple[list[str], np.ndarray]:
        """The names of the columns that tell series apart, if any do, and each row's series."""
        signals = {self.numeric[signal] for signal in self.signals}
        codes = {place: _codes(cells) for place, cells in enumerate(self._cells) if place not in signals}
        candidates = [place for place in codes if not re.fullmatch(TIME_WORDS, name_key(self.names[place]))]
        keys, series = find_series(self._read[:, self.signals], codes, candidates)
        return [self.names[key] for key in keys], series

    def _columns(self) -> list[list[str]]:
        columns = [cells.to_pylist() for cells in self._cells]
        for signal in self.signals:
            place, values, before = self.numeric[signal], self.values[:, signal], self._read[:, signal]
            texts = _spelled_like(values, self._cells[place], before)
            for row in np.flatnonzero((values != before) & ~np.isnan(values)):
                columns[place][row] = texts[row]
        return columns

    def write(self, path: Path) -> None:
        """To a file of the same kind, the lines above the values are copied. Otherwise the names alone are."""
        source, rows, text = self.grid.source, zip(*self._columns()), io.StringIO()
        encoding = self.encoding
        if isinstance(source, Delimited) and path.suffix.lower() == source.path.suffix.lower():
            *above, first = islice(lines(source.path, encoding), self.grid.head[0].line)
            text.writelines(above)
            line_end = first[len(first.rstrip("\r\n")) :] or "\n"
            csv.writer(text, delimiter=source.dialect.separator, lineterminator=line_end).writerows(rows)
            encoding = "utf-8-sig" if begins_with(source.path, codecs.BOM_UTF8) else encoding
        else:
            writer = csv.writer(text, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", lineterminator="\n")
            writer.writerows(map(inert, row) for row in [*filter(None, [self.grid.names]), *rows])
        write_bytes(path, text.getvalue().encode(encoding))
