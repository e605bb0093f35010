"""Tables in CSV, TSV and Parquet files, a block of rows at a time. A CSV's cells stay text, as they were typed."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from fewbits.io.arrays import PARQUET
from fewbits.io.delimited import NUMBER, PROBED_LINES, Delimited, Record, count_numbers
from fewbits.io.outputs import replacing
from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.memory import require_memory

BLOCK_CELLS = 2**19
MOST_COLUMNS = 4096


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _header(path: Path, head: list[Record]) -> int:
    """Which record names the columns. Those above it are titles."""
    rows = [cells for _, cells in head]
    width = Counter(len(_filled(cells)) for cells in reversed(rows)).most_common(1)[0][0]

    def is_names(n: int) -> bool:
        recurs = any(name.strip() and name == cell for cells in rows[n + 1 :] for name, cell in zip(rows[n], cells))
        return not recurs and not count_numbers(rows[n])

    place = next(n for n, cells in enumerate(rows) if 2 * len(_filled(cells)) > width)
    for later in range(place + 1, min(place + 4, len(rows) - 1)):  # a title may have several cells
        if len(_filled(rows[later])) > len(_filled(rows[place])) + (not rows[place][0].strip()) and is_names(later):
            place = later
    numbers = [cell.strip() for cell in rows[place] if NUMBER.fullmatch(cell)]
    counting = len(numbers) > 1 and all(map(str.isdecimal, numbers)) and set(np.diff(list(map(float, numbers)))) == {1}
    if numbers and not counting and len(numbers) >= max(map(count_numbers, rows[place + 1 :]), default=0):
        raise InputError(
            f"{path}, line {head[place][0]}, holds values, not names. Put a line of column names above it."
        )
    return place


class TableFile:
    """Iterates over DataFrames. Their index is the line or row in the file, and its name says which."""

    def __init__(self, path: Path, encoding: str = "utf-8") -> None:
        if not path.is_file():
            raise InputError(f"{path}: no such file.")
        if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".npy", ".npz", ".gz", ".zip"):
            raise InputError(f"{path} is not a CSV, TSV or Parquet file. Save the table as one of those.")
        self.path, self.separator = path, ","
        if path.suffix.lower() not in PARQUET:
            self._records = Delimited(path, encoding)
            self.separator = self._records.separator

    def _block_rows(self, width: int) -> int:
        if width > MOST_COLUMNS:
            raise InputError(f"{self.path} has {width:,} columns, and the most is {MOST_COLUMNS:,}.")
        return BLOCK_CELLS // max(width, 8)

    def _of_csv(self) -> Iterator[pd.DataFrame]:
        records = iter(self._records)
        if not (head := list(islice(records, PROBED_LINES))):
            raise InputError(f"{self.path} is empty.")
        (top, names), *head = head[_header(self.path, head) :]
        records, size = chain(head, records), self._block_rows(len(names))
        while block := list(islice(records, size)):
            for line, cells in block:
                if len(cells) != len(names):
                    shorter, longer = sorted((cells, names), key=len)
                    if _filled(longer[len(shorter) :]):
                        raise InputError(
                            f"{self.path}, line {line}, has {len(cells)} cells, but the header on line {top} has "
                            f"{len(names)}. Put quotation marks round a cell that holds {self.separator!r}."
                        )
                    cells[:] = (cells + [""] * len(names))[: len(names)]
            numbers, rows = zip(*block)
            yield pd.DataFrame(list(rows), pd.Index(numbers, name=f"{self.path}, line"), names, "string")

    def _of_parquet(self) -> Iterator[pd.DataFrame]:
        try:
            file, first = parquet.ParquetFile(self.path, page_checksum_verification=True), 1
            for batch in file.iter_batches(self._block_rows(len(file.schema_arrow))):
                batch.validate(full=True)
                block = batch.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
                yield block.set_axis(pd.RangeIndex(first, first := first + len(block), name=f"{self.path}, row"))
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(f"{self.path} is damaged, or is not a Parquet file ({first_line(error)}).") from error

    def __iter__(self) -> Iterator[pd.DataFrame]:
        block = None
        for block in self._of_parquet() if self.path.suffix.lower() in PARQUET else self._of_csv():
            yield block
        if block is None:
            raise InputError(f"{self.path} has no rows.")

    def whole(self) -> pd.DataFrame:
        found, size = [], 0
        for block in self:
            found.append(block)
            require_memory(3 * (size := size + int(block.memory_usage().sum())), f"the rows of {self.path}")
        return pd.concat(found)


def write_table(path: Path, blocks: Iterable[pd.DataFrame], separator: str = ",") -> None:
    """A .csv file is separated by `separator`, unless that is a tab."""
    blocks = iter(blocks)
    first, suffix = next(blocks), path.suffix.lower()
    with replacing(path) as temporary:
        if suffix in PARQUET:
            if first.columns.has_duplicates:
                raise InputError("Parquet needs a different name for each column. Write a .csv file.")
            schema = pa.Schema.from_pandas(first, preserve_index=False).remove_metadata()
            with parquet.ParquetWriter(temporary, schema) as writer:
                for block in chain([first], blocks):
                    writer.write_table(pa.Table.from_pandas(block, schema, preserve_index=False))
            return
        with temporary.open("w", encoding="utf-8", newline="") as file:
            # The writer quotes a lone carriage return only while that is part of its own line end.
            unix = SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n"))
            writer = csv.writer(unix, delimiter="\t" if suffix == ".tsv" else separator.replace("\t", ","))
            writer.writerow(first.columns)
            for block in chain([first], blocks):
                writer.writerows(zip(*(column.to_numpy(object, na_value="").tolist() for _, column in block.items())))
