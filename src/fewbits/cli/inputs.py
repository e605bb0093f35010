"""What a command's MODEL and DATA stand for."""

from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

import fewbits
from fewbits.cli.options import Reading
from fewbits.estimator import Model
from fewbits.io.arrays import CsvOptions, read_named
from fewbits.io.images import is_pictures, picture_files, read_stack
from fewbits.io.outputs import Json
from fewbits.io.rows import Rows, checked_rows
from fewbits.io.suffixes import EXCEL, NUMPY, PARQUET
from fewbits.io.texts.documents import documents
from fewbits.runtime.errors import InputError


# Protocols, since importing the classes themselves would make every command load PyTorch.
@runtime_checkable
class TableLike(Protocol):
    kinds: object


@runtime_checkable
class SequenceLike(Protocol):
    subwords: int | None


@runtime_checkable
class RunLike(Protocol):
    dictionary: Model
    metrics: Json


def load_model(path: Path, needs: str | None = None, reading: Reading | None = None) -> Any:
    """A model, or a run's dictionary. It must have the method `needs`."""
    loaded = fewbits.load(path)
    model = loaded.dictionary if isinstance(loaded, RunLike) else loaded
    if not isinstance(model, Model) or (needs and needs not in dir(model)):
        raise InputError(f"{path} holds a {type(model).__name__}, which this command is not for.")
    apply_reading(model, reading)
    if "feature_names_in_" in vars(model) and not is_of_tables(model):
        # A command matches the names itself and then passes arrays, which scikit-learn would warn of.
        model.trained_on_["names"] = model.column_names()
        del model.feature_names_in_
    return model


def apply_reading(model: Model, reading: CsvOptions | None) -> None:
    """A model of tables reads its own files, so these become its options."""
    given = {name: value for name, value in vars(reading or CsvOptions()).items() if value is not None}
    if is_of_tables(model):
        if others := given.keys() - model.get_params().keys():
            raise InputError(f"--{min(others)} is not for models of tables.")
        model.set_params(**given).check_options()
    elif others := given.keys() & {"day_first", "missing"}:
        raise InputError(f"--{min(others).replace('_', '-')} is for models of tables.")


def is_of_tables(model: Model) -> bool:
    return isinstance(model, TableLike)


def _is_images(data: Path) -> bool:
    return data.suffix.lower() not in PARQUET and is_pictures(data)


def image_names(data: Path) -> list[str]:
    """The files of a folder or a pattern of images, in the order in which they are read; or else nothing."""
    if data.is_file() or not _is_images(data):
        return []
    return [(file.relative_to(data) if data.is_dir() else file).as_posix() for file in picture_files(data)]


def dictionary_rows(
    data: Path,
    key: str | None,
    model: Model | None = None,
    n: int | None = None,
    patching: Json | None = None,
    reading: CsvOptions | None = None,
) -> tuple[Rows, Json]:
    """Rows from an array of items or from n patches of photos, and what a model should remember of them."""
    if not _is_images(data):
        if patching and patching["whiten"]:
            raise InputError(f"--whiten is for image files, and {data} is not one. Whiten its rows first.")
        array, names = read_named(data, key, wanted=model.column_names() if model is not None else (), options=reading)
        rows = array.reshape(len(array), -1) if array.ndim > 2 and array.size else array
        return checked_rows(rows, str(data)), {"shape": np.shape(array)[1:], "names": names}
    if model is not None:
        patching = model.trained_on_.get("patching")
    if patching is None:
        raise InputError(f"this model was not fitted on image files, so it cannot read {data}. Give it an array.")
    from fewbits.images.photos import Patching

    cutter = Patching(**patching)
    rows = cutter.rows(data, n)
    return rows, {"shape": (cutter.size, cutter.size, cutter.channels), "patching": vars(cutter)}


def is_of_text(model: Model, data: Path | None = None) -> bool:
    """Whether a fitted model reads text, or an unfitted one is to."""
    if "vocabulary_" in vars(model) or data is None:
        return vars(model).get("vocabulary_") is not None
    return isinstance(model, SequenceLike) and data.suffix.lower() not in (".csv", *NUMPY, *PARQUET, *EXCEL)


def reads_lines(model: Model, lines: bool) -> bool:
    """To a model of lines, a whole file would be one very strange line."""
    return lines or bool(getattr(model, "trained_on_", {}).get("lines"))


def density_items(
    data: Path,
    key: str | None,
    model: Model,
    allow_missing: bool = False,
    lines: bool = False,
    reading: CsvOptions | None = None,
) -> tuple[Any, list[str]]:
    """Items in the form that this model takes, and the names of their columns."""
    if is_of_tables(model):
        return data, []
    if is_of_text(model, data):
        encoding = (reading or CsvOptions()).encoding or "utf-8"
        texts = [document.text() for document in documents(data, encoding=encoding)]
        if reads_lines(model, lines):
            return [line for text in texts for line in text.split("\n") if line.strip()], []
        return texts, []
    if _is_images(data):
        return read_stack(data), []
    items, names = read_named(data, key, allow_missing, model.column_names(), reading)
    if isinstance(model, SequenceLike) and (items.ndim == 1 or items.shape[1:] == (1,)):
        return items.reshape(1, -1), []  # one column is one sequence
    return items, names
