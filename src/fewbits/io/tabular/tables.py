"""Tables in CSV, Excel and Parquet files, a block of rows at a time. A CSV's cells stay text, as they were typed."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa

from fewbits.io.outputs import replacing
from fewbits.io.suffixes import PARQUET
from fewbits.io.tabular.cells import MISSING, inert
from fewbits.io.tabular.excel import Workbook
from fewbits.io.tabular.grid import Grid
from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.memory import require_memory

BLOCK_CELLS = 2**19
MOST_COLUMNS = 4096


def is_parquet(path: Path) -> bool:
    """A file, or a folder of partitions."""
    return path.suffix.lower() in PARQUET


class TableFile:
    """Iterates over DataFrames. Their index is the line or row in the file, and its name says which.

    `header` says whether there is a line of names, where that is in doubt. `separator` is None unless it is a CSV file.
    """

    def __init__(self, path: Path, encoding: str = "utf-8", header: bool | None = None) -> None:
        if not path.exists():
            raise InputError(f"{path}: no such file.")
        self.path = path
        self._grid = None if is_parquet(path) or path.is_dir() else Grid(path, encoding, header, needs_names=True)
        self.separator = self._grid.source.separator if self._grid else None

    def _check_width(self, width: int) -> None:
        if width > MOST_COLUMNS:
            raise InputError(f"{self.path} has {width:,} columns, and the most is {MOST_COLUMNS:,}.")

    def _of_grid(self, grid: Grid) -> Iterator[pd.DataFrame]:
        self._check_width(grid.width)
        numbered = list(map(str, range(grid.width)))
        unit, types = "line", {}
        if isinstance(grid.source, Workbook):
            unit, types = "row", grid.source.number_columns(grid.head[0].line)
        for block in grid.blocks(BLOCK_CELLS):
            table = pa.table([block.take([place]) for place in range(grid.width)], numbered)
            frame = table.to_pandas(types_mapper=lambda _: pd.StringDtype())
            for place, dtype in types.items():
                frame[str(place)] = frame[str(place)].replace(MISSING, None).astype(dtype)
            frame.columns = pd.Index(grid.names or numbered)
            frame.index = pd.Index(block.lines, name=f"{self.path}, {unit}")
            yield frame

    def _of_parquet(self) -> Iterator[pd.DataFrame]:
        from pyarrow import dataset

        first = 1
        try:
            file_format = dataset.ParquetFileFormat(page_checksum_verification=True)
            files = dataset.dataset(self.path, format=file_format, partitioning="hive")
            index = (files.schema.pandas_metadata or {}).get("index_columns", [])
            names = [name for name in files.schema.names if name not in index]
            if not names:
                raise InputError(f"{self.path} has no columns but its index. Save the table after reset_index().")
            self._check_width(len(names))
            size = BLOCK_CELLS // max(len(names), 8)
            for batch in files.to_batches(columns=names, batch_size=size, batch_readahead=1, fragment_readahead=1):
                batch.validate(full=True)
                block = batch.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
                if len(block):
                    yield block.set_axis(pd.RangeIndex(first, first + len(block), name=f"{self.path}, row"))
                    first += len(block)
        except InputError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{self.path} is damaged, or is not a Parquet file ({first_line(error)}).") from error

    def __iter__(self) -> Iterator[pd.DataFrame]:
        block = None
        for block in self._of_grid(self._grid) if self._grid else self._of_parquet():
            yield block
        if block is None:
            raise InputError(f"{self.path} has no rows.")

    def whole(self) -> pd.DataFrame:
        blocks, size = [], 0
        for block in self:
            blocks.append(block)
            size += int(block.memory_usage().sum())
            require_memory(3 * size, f"the rows of {self.path}")
        return pd.concat(blocks)


def _write_parquet(file: Path, first: pd.DataFrame, others: Iterable[pd.DataFrame]) -> None:
    from pyarrow import parquet

    if first.columns.has_duplicates:
        raise InputError("Parquet needs a different name for each column. Write a .csv file.")
    schema = pa.Schema.from_pandas(first, preserve_index=False).remove_metadata()
    with parquet.ParquetWriter(file, schema) as writer:
        for block in chain([first], others):
            writer.write_table(pa.Table.from_pandas(block, schema, preserve_index=False))


def write_table(path: Path, blocks: Iterable[pd.DataFrame], separator: str | None = ",") -> None:
    """A .csv file is separated by `separator`, unless that is a tab.

    With None the cells did not come from a CSV file, so any text that a spreadsheet would run is made inert.
    """
    blocks = iter(blocks)
    first = next(blocks)
    with replacing(path) as temporary:
        if is_parquet(path):
            return _write_parquet(temporary, first, blocks)
        with temporary.open("w", encoding="utf-8", newline="") as file:
            # The writer quotes a lone carriage return only while that is part of its own line end.
            unix = SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n"))
            delimiter = "\t" if path.suffix.lower() == ".tsv" else (separator or ",").replace("\t", ",")
            writer = csv.writer(unix, delimiter=delimiter)
            writer.writerow(first.columns if separator else map(inert, first.columns))
            for block in chain([first], blocks):
                columns = (column.to_numpy(object, na_value="").tolist() for _, column in block.items())
                writer.writerows(zip(*(cells if separator else map(inert, cells) for cells in columns)))
