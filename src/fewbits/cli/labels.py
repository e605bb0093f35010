"""What --labels stands for: a file, an array of the data's .npz file, or a column of the data."""

import re
from collections import Counter
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated

import numpy as np
from cyclopts import Parameter

from fewbits.cli.inputs import image_names
from fewbits.density.base import Density
from fewbits.density.conditional import ClassConditional
from fewbits.io.arrays import CsvOptions, read_array
from fewbits.io.images import is_pictures
from fewbits.io.suffixes import NUMPY
from fewbits.runtime.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

NUMBER = re.compile(r"-?\d{1,18}(\.\d*(e[+-]\d\d)?)?")  # np.savetxt writes 5 as 5.000000000000000000e+00
Labels = Annotated[
    str | None,
    Parameter(
        help="For FVSBN, NADE, MADE and PixelCNN: each item's class. A .npy or one-column CSV file, or the name of a "
        "column or array of the data. For a folder of images, a CSV file of their names and labels."
    ),
]


def label_file(source: str | None) -> Path | None:
    """The input that an output must not replace, if the labels have a file of their own."""
    return Path(source) if source and Path(source).is_file() else None


def conditional(model: Density) -> ClassConditional:
    if not isinstance(model, ClassConditional):
        raise InputError(f"labels are for FVSBN, NADE, MADE and PixelCNN, not {type(model).__name__}.")
    return model


def _is_whole_number(text: str) -> bool:
    return bool(NUMBER.fullmatch(text.strip())) and Decimal(text) == int(Decimal(text))


def from_texts(texts: list[str], model: ClassConditional) -> list[int | str]:
    """Labels as the model has them; or for a new model, numbers if all of them are whole numbers."""
    texts = [text.strip() for text in texts]
    numbers = {text: int(Decimal(text)) for text in set(texts) if _is_whole_number(text)}
    if model.classes_ is None:
        return [numbers[text] for text in texts] if numbers.keys() >= set(texts) else list(texts)
    known = {str(label): label for label in model.classes_.tolist()}
    return [known.get(text, numbers.get(text, text)) for text in texts]


def _table(path: Path, reading: CsvOptions, header: bool | None) -> "pd.DataFrame":
    from fewbits.io.tabular.tables import TableFile  # loads pandas

    return TableFile(path, reading.encoding or "utf-8", header).whole()


def _texts(column: "pd.Series") -> list[str]:
    return column.astype("string").fillna("").tolist()


def _without_empty_columns(table: "pd.DataFrame") -> "pd.DataFrame":
    return table.loc[:, [any(_texts(column)) for _, column in table.items()]]


def _without_row_numbers(table: "pd.DataFrame") -> "pd.DataFrame":
    """pandas writes them first, under no name."""
    is_numbered = _texts(table.iloc[:, 0]) == ["", *map(str, range(len(table) - 1))]
    return table.iloc[1:, 1:] if is_numbered and table.shape[1] > 1 else table


def _by_file_name(path: Path, table: "pd.DataFrame", names: list[str]) -> list[str]:
    """From two columns, in either order. An image goes by its path in the folder, or by its name, or by its stem."""
    first, second = ([text.strip() for text in _texts(column)] for _, column in table.items())
    files = list(map(PurePosixPath, names))
    spellings = names, [file.name for file in files], [file.stem for file in files]
    _, wanted, keys, labels = max(
        (
            (len(set(wanted) & set(keys)), wanted, keys, labels)
            for wanted in spellings
            for keys, labels in ((first, second), (second, first))
            if len(set(wanted)) == len(wanted)
        ),
        key=lambda reading: reading[0],
    )
    n_lines = Counter(keys)
    for name, key in zip(names, wanted):
        if n_lines[key] != 1:
            raise InputError(f"{path} has {n_lines[key]} lines for {name}. Give each image one.")
    label_of = dict(zip(keys, labels))
    return [label_of[key] for key in wanted]


def _require_one_order(path: Path, names: list[str]) -> None:
    """Labels that go by position are safe only if numbers sort alike as text and as numbers."""
    by_number = sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(30), name))
    for as_text, as_number in zip(sorted(names), by_number):
        if as_text != as_number:
            raise InputError(
                f"{path} could have {as_text} before {as_number} or after it. "
                "Give a CSV file with two columns: each image's name, and its label."
            )


def _of_column(path: Path, table: "pd.DataFrame") -> list[str]:
    if table.shape[1] != 1:
        raise InputError(
            f"{path} has {table.shape[1]} columns. A file of labels has one, with a line for each item; "
            "or for a folder of images two, with their names."
        )
    if len(gaps := np.flatnonzero(np.diff(table.index) > 1)):  # skipping it would give later labels to other items
        raise InputError(f"{table.index.name} {table.index[gaps[0]] + 1}, is empty. Give every item a label.")
    return _texts(table.iloc[:, 0])


class LabelReader:
    """Make it before the data is read: a model must know which columns are left once that of the labels is taken."""

    def __init__(self, source: str, data: Path, model: Density, reading: CsvOptions | None) -> None:
        self.model = conditional(model)
        self.labels: np.ndarray | list[str]
        self.may_have_header = self.is_column = False
        reading = reading or CsvOptions()
        if path := label_file(source):
            self.labels = self._of_file(path, image_names(data), reading)
        elif Path(source).suffix.lower() in (*NUMPY, ".csv") or data.suffix.lower() == ".npy" or is_pictures(data):
            raise InputError(f"{source}: no such file of labels.")
        elif data.suffix.lower() == ".npz":
            self.labels = read_array(data, source)
        else:
            self.labels = self._take_column(source, data, reading)
            self.is_column = True

    def _of_file(self, path: Path, names: list[str], reading: CsvOptions) -> np.ndarray | list[str]:
        if path.suffix.lower() in NUMPY:
            _require_one_order(path, names)
            return read_array(path)
        whole = _without_empty_columns(_table(path, reading, header=False))
        table = _without_row_numbers(whole)
        if names and table.shape[1] == 2:
            return _by_file_name(path, table, names)
        labels = _of_column(path, table)
        _require_one_order(path, names)
        self.may_have_header = table is whole
        return labels

    def _take_column(self, name: str, data: Path, reading: CsvOptions) -> list[str]:
        from fewbits.io.tabular.names import places_of

        table = _table(data, reading, reading.header)
        names = list(map(str, table.columns))
        (place,) = places_of([name], names, str(data))
        del names[place]
        if "trained_on_" not in vars(self.model):
            self.model.trained_on_ = {"names": [other for other in names if other]}
        return _texts(table.iloc[:, place])

    def read(self, n_items: int) -> np.ndarray:
        if isinstance(self.labels, np.ndarray):
            return self.labels
        first, *rest = self.labels
        is_word_above_numbers = not _is_whole_number(first) and all(map(_is_whole_number, set(rest)))
        is_one_too_many = len(rest) == n_items and first not in rest
        has_header = self.may_have_header and bool(rest) and (is_one_too_many or is_word_above_numbers)
        if self.may_have_header and not has_header and len(rest) == n_items:
            raise InputError(
                f"there are {n_items + 1:,} labels for {n_items:,} items. "
                f"If the first, {first!r}, is a heading, delete or rename it."
            )
        return np.array(from_texts(rest if has_header else self.labels, self.model), object)
