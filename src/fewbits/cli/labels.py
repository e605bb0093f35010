"""What --labels stands for: a file, an array of the data's .npz file, or a column of the data."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from cyclopts import Parameter

from fewbits.density.base import Density
from fewbits.density.conditional import ClassConditional
from fewbits.io.arrays import CsvOptions, read_array
from fewbits.io.images import is_pictures
from fewbits.io.suffixes import NUMPY
from fewbits.runtime.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

WHOLE_NUMBER = re.compile(r"-?\d{1,18}(\.0*)?")
Labels = Annotated[
    str | None,
    Parameter(
        help="For FVSBN, NADE, MADE and PixelCNN: each item's class. A .npy or one-column CSV file, or the name of a "
        "column or array of the data."
    ),
]


def label_file(source: str | None) -> Path | None:
    """The input that an output must not replace, if the labels have a file of their own."""
    return Path(source) if source and Path(source).is_file() else None


def conditional(model: Density) -> ClassConditional:
    if not isinstance(model, ClassConditional):
        raise InputError(f"labels are for FVSBN, NADE, MADE and PixelCNN, not {type(model).__name__}.")
    return model


def from_texts(texts: list[str], model: ClassConditional) -> list[int | str]:
    """Labels as the model has them; or for a new model, numbers if all of them are whole numbers."""
    texts = [text.strip() for text in texts]
    numbers = {text: int(text.partition(".")[0]) for text in set(texts) if WHOLE_NUMBER.fullmatch(text)}
    if model.classes_ is None:
        return [numbers[text] for text in texts] if numbers.keys() >= set(texts) else list(texts)
    known = {str(label): label for label in model.classes_.tolist()}
    return [known.get(text, numbers.get(text, text)) for text in texts]


def _table(path: Path, reading: CsvOptions, header: bool | None) -> "pd.DataFrame":
    from fewbits.io.tabular.tables import TableFile  # loads pandas

    return TableFile(path, reading.encoding or "utf-8", header).whole()


def _texts(column: "pd.Series") -> list[str]:
    return column.astype("string").fillna("").tolist()


def _of_file(path: Path, reading: CsvOptions) -> list[str]:
    table = _table(path, reading, header=False)
    if table.shape[1] != 1:
        raise InputError(f"{path} has {table.shape[1]} columns. A file of labels has one, with a line for each item.")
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
            is_array = path.suffix.lower() in NUMPY
            self.labels = read_array(path) if is_array else _of_file(path, reading)
            self.may_have_header = not is_array
        elif Path(source).suffix.lower() in (*NUMPY, ".csv") or data.suffix.lower() == ".npy" or is_pictures(data):
            raise InputError(f"{source}: no such file of labels.")
        elif data.suffix.lower() == ".npz":
            self.labels = read_array(data, source)
        else:
            self.labels = self._take_column(source, data, reading)
            self.is_column = True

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
        is_word_above_numbers = not WHOLE_NUMBER.fullmatch(first.strip()) and all(map(WHOLE_NUMBER.fullmatch, rest))
        is_one_too_many = len(rest) == n_items and first not in rest
        has_header = self.may_have_header and bool(rest) and (is_one_too_many or is_word_above_numbers)
        return np.array(from_texts(rest if has_header else self.labels, self.model), object)
