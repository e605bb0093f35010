"""What a command's MODEL and DATA stand for."""

from pathlib import Path
from typing import Any

import numpy as np

import fewbits
from fewbits.cli.options import Reading
from fewbits.io.arrays import CsvOptions, read_named
from fewbits.io.documents import documents
from fewbits.io.images import is_pictures, read_stack
from fewbits.io.rows import checked_rows
from fewbits.io.suffixes import EXCEL, NUMPY, PARQUET
from fewbits.runtime.errors import InputError


def load_model(path: Path, needs: str | None = None, reading: Reading | None = None) -> Any:
    """A model, or a run's dictionary. It must have the method `needs`."""
    loaded = fewbits.load(path)
    model = getattr(loaded, "dictionary", loaded)
    if needs and not hasattr(model, needs):
        raise InputError(f"{path} holds a {type(model).__name__}, which this command is not for.")
    apply_reading(model, reading)
    return model


def apply_reading(model: Any, reading: CsvOptions | None) -> None:
    """A model of tables reads its own files, so these are options of its own."""
    given = {name: value for name, value in vars(reading or CsvOptions()).items() if value is not None}
    if is_of_tables(model):
        if others := given.keys() - model.get_params().keys():
            raise InputError(f"--{min(others)} is not for models of tables.")
        model.set_params(**given).check_options()
    elif "day_first" in given:
        raise InputError("--day-first is for models of tables.")


def is_of_tables(model: Any) -> bool:
    return hasattr(model, "kinds")


def _column_names(model: Any) -> list[str]:
    return getattr(model, "trained_on_", {}).get("names") or list(getattr(model, "feature_names_in_", []))


def _is_images(data: Path) -> bool:
    return data.suffix.lower() not in PARQUET and is_pictures(data)


def dictionary_rows(
    data: Path,
    key: str | None,
    model: Any = None,
    n: int | None = None,
    patching: dict[str, Any] | None = None,
    reading: CsvOptions | None = None,
) -> tuple[Any, dict[str, Any]]:
    """Rows from an array of items or from n patches of photos, and what a model should remember of them."""
    if not _is_images(data):
        array, names = read_named(data, key, wanted=_column_names(model), options=reading)
        rows = array.reshape(len(array), -1) if array.ndim > 2 and array.size else array
        return checked_rows(rows, str(data)), {"shape": np.shape(array)[1:], "names": names}
    patching = patching or model.trained_on_.get("patching")
    if patching is None:
        raise InputError(f"this model was not fitted on image files, so it cannot read {data}. Give it an array.")
    from fewbits.images.photos import Patching

    cutter = Patching(**patching)
    rows = cutter.rows(data, n)
    return rows, {"shape": (cutter.size, cutter.size, cutter.channels), "patching": vars(cutter)}


def is_of_text(model: Any, data: Path | None = None) -> bool:
    """Whether a fitted model reads text, or an unfitted one is to."""
    if hasattr(model, "vocabulary_") or data is None:
        return getattr(model, "vocabulary_", None) is not None
    return hasattr(model, "subwords") and data.suffix.lower() not in (".csv", *NUMPY, *PARQUET, *EXCEL)


def density_items(
    data: Path,
    key: str | None,
    model: Any = None,
    holes: bool = False,
    lines: bool = False,
    reading: CsvOptions | None = None,
) -> tuple[Any, list[str]]:
    """Items, and the names of their columns."""
    if is_of_tables(model):
        return data, []
    if is_of_text(model, data):
        texts = [document.text() for document in documents(data, encoding=(reading and reading.encoding) or "utf-8")]
        return [line for text in texts for line in text.split("\n") if line.strip()] if lines else texts, []
    if _is_images(data):
        return read_stack(data), []
    items, names = read_named(data, key, holes, _column_names(model), reading)
    if hasattr(model, "subwords") and (items.ndim == 1 or items.shape[1:] == (1,)):
        return items.reshape(1, -1), []  # one column is one sequence
    return items, names
