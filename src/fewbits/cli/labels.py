"""What --labels stands for: a file, an array of the data's .npz file, or a column of the data."""

import re
from pathlib import Path
from typing import Annotated

import numpy as np
from cyclopts import Parameter

from fewbits.density.base import Density
from fewbits.density.conditional import ClassConditional
from fewbits.io.arrays import CsvOptions, read_array
from fewbits.io.images import is_pictures
from fewbits.io.suffixes import NUMPY
from fewbits.runtime.errors import InputError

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
    numbers = {text: int(text.partition(".")[0]) for text in set(texts) if re.fullmatch(r"-?\d{1,18}(\.0*)?", text)}
    if model.classes_ is None:
        return [numbers[text] for text in texts] if numbers.keys() >= set(texts) else list(texts)
    known = {str(label): label for label in model.classes_.tolist()}
    return [known.get(text, numbers.get(text, text)) for text in texts]


def _columns(path: Path, reading: CsvOptions, header: bool | None) -> dict[str, list[str]]:
    from fewbits.io.tabular.tables import TableFile  # loads pandas

    table = TableFile(path, reading.encoding or "utf-8", header).whole()
    return {str(name): column.astype("string").fillna("").tolist() for name, column in table.items()}


def _of_file(path: Path, reading: CsvOptions) -> list[str]:
    columns = _columns(path, reading, header=False)
    if len(columns) != 1:
        raise InputError(f"{path} has {len(columns)} columns. A file of labels has one, with a line for each item.")
    return next(iter(columns.values()))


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

        columns = _columns(data, reading, reading.header)
        names = list(columns)
        labels = columns[names.pop(places_of([name], names, str(data))[0])]
        if "trained_on_" not in vars(self.model):
            self.model.trained_on_ = {"names": [other for other in names if other]}
        return labels

    def read(self, n_items: int) -> np.ndarray:
        if isinstance(self.labels, np.ndarray):
            return self.labels
        first, *rest = self.labels
        has_header = self.may_have_header and len(rest) == n_items and first not in rest
        return np.array(from_texts(rest if has_header else self.labels, self.model), object)
