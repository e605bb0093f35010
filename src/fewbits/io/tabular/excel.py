"""The first sheet of a workbook, as records of text. Formulas give the values that were saved with them."""

import zipfile
from collections.abc import Iterator
from datetime import datetime, time
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from fewbits.io.tabular.cells import MISSING
from fewbits.io.tabular.delimited import ROWS_TYPE, Rows
from fewbits.io.tabular.header import PROBED_RECORDS, Record
from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.memory import require_memory
from fewbits.runtime.progress import console
from fewbits.runtime.threads import blocks


def _text(cell: object) -> str:
    if isinstance(cell, CellError):  # such as #REF!
        return cell.value
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    return str(cell.date() if isinstance(cell, datetime) and cell.time() == time() else cell)


def _first_sheet(path: Path) -> list[list]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            require_memory(4 * sum(member.file_size for member in archive.infolist()), f"the cells of {path}")
    with CalamineWorkbook.from_path(path) as book:
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        for name in names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            if sheet.height:
                if name != names[-1]:
                    console.print(f"{path} has {len(names)} sheets. Only {name!r} is read.")
                require_memory(100 * (sheet.total_height + 1) * (sheet.total_width + 1), f"the cells of {path}")
                margin = sheet.start[1] if sheet.start else 0
                return [row[margin:] for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
    return []


class Workbook:
    """Like `Delimited`. A line is a row's number in the sheet."""

    separator = None

    def __init__(self, path: Path) -> None:
        try:
            self._cells = _first_sheet(path)
        except (CalamineError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is damaged, or is not a workbook ({first_line(error)}).") from error
        records = (Record(line, list(map(_text, row))) for line, row in enumerate(self._cells, 1))
        self.head = list(islice((record for record in records if "".join(record.cells).strip()), PROBED_RECORDS))

    def rows(self, first_line: int, size: int) -> Iterator[Rows]:
        body = self._cells[first_line - 1 :]
        for part in blocks(len(body), size):
            texts = [list(map(_text, row)) for row in body[part]]
            yield np.arange(part.start, part.stop) + first_line, pa.array(texts, ROWS_TYPE)

    def number_columns(self, first_line: int) -> dict[int, str]:
        """The columns that the sheet holds as numbers, whose point is surely a decimal mark, with a pandas type."""
        types = {}
        for place, column in enumerate(zip(*self._cells[first_line - 1 :])):
            filled = [
                cell for cell in column if cell != "" and not (isinstance(cell, CellError) and cell.value in MISSING)
            ]
            if filled and all(type(cell) in (int, float) for cell in filled):
                are_whole = all(float(cell).is_integer() and abs(cell) < 2**53 for cell in filled)
                types[place] = "Int64" if are_whole else "Float64"
        return types
