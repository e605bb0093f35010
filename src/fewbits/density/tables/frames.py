"""Between DataFrames and a model's columns, which are matched by name."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from fewbits.density.tables.columns import Categories, Column, Numbers
from fewbits.density.tables.spelling import Cells, Spelling, inert, name_key
from fewbits.io.rows import as_rows
from fewbits.io.tables import MOST_COLUMNS, TableFile
from fewbits.runtime.errors import InputError


def as_frame(X: Any, encoding: str = "utf-8") -> pd.DataFrame:
    if isinstance(X, str | PathLike):
        return TableFile(Path(X), encoding).whole()
    frame = X if isinstance(X, pd.DataFrame) else pd.DataFrame(as_rows(X)[:])
    if frame.empty or frame.shape[1] > MOST_COLUMNS or frame.columns.nlevels > 1:
        raise InputError(
            f"the table needs rows, and one line of 1 to {MOST_COLUMNS:,} names. Its shape is {frame.shape}."
        )
    return frame


def places_of(names: Iterable[Any], among: Sequence[Any], what: str = "the table") -> list[int]:
    """Letter case, spaces and underscores matter only where two names differ in nothing else."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for place, name in enumerate(among):
        exact.setdefault(str(name), []).append(place)
        loose.setdefault(name_key(name), []).append(place)
    found = []
    for name in names:
        matches = exact.get(str(name)) or loose.get(name_key(name), [])
        if not matches or matches[0] in found:
            raise InputError(f"{what} has no column {name!r}. Its columns are {', '.join(map(str, among))[:300]}.")
        if len(matches) > 1:
            raise InputError(f"{what} has {len(matches)} columns named {name!r}. Give each a name of its own.")
        found += matches
    return found


class Sheet:
    """A DataFrame, and the `values` that it has in a model's columns."""

    def __init__(self, frame: pd.DataFrame, columns: Sequence[Column], spelling: Spelling) -> None:
        self.frame, self.columns, self.spelling = frame, columns, spelling
        source = str(frame.index.name).rpartition(", ")[0] or "the table"
        self.places = places_of((column.name for column in columns), list(frame.columns), source)
        cells = [Cells(frame.iloc[:, place]) for place in self.places]
        spelling.learn(own for own, column in zip(cells, columns) if column.kind in ("integer", "real"))
        self.values = np.stack([column.read(own, spelling) for column, own in zip(columns, cells)], axis=1)

    def filled(self, values: np.ndarray, for_csv: bool = False) -> pd.DataFrame:
        """The frame, with these values in its holes and every other cell as it was."""
        found = self.frame.copy()
        for place, column, before, after in zip(self.places, self.columns, self.values.T, values.T):
            if (holes := np.isnan(before)).any():
                own, new = found.iloc[:, place], np.empty(len(holes), object)
                if for_csv or infer_dtype(own) == "string":
                    texts = column.spelled(after[holes], self.spelling.mark)
                    new[holes] = list(map(inert, texts)) if for_csv else texts
                else:
                    new[holes] = typed(column, after[holes], own.dtype).to_numpy(object)
                new[~holes] = own.to_numpy(object)[~holes]
                found.isetitem(place, _cast(pd.Series(new, own.index, object), own.dtype))
        return found


def _cast(values: pd.Series, dtype: Any) -> pd.Series:
    """To that type, if it holds them."""
    with suppress(TypeError, ValueError, NotImplementedError):
        if isinstance(dtype, pd.CategoricalDtype):
            added = values.dropna().drop_duplicates()
            dtype = pd.CategoricalDtype([*dtype.categories, *added[~added.isin(dtype.categories)]], dtype.ordered)
        return values.astype(dtype)
    return values.infer_objects()


def typed(column: Column, values: np.ndarray, dtype: Any = None) -> pd.Series:
    """Values in the type that the column had in training, or in `dtype`. Numbers and dates do not become text."""
    found, dtype = column.typed(values), column.dtype if dtype is None else dtype
    if str(dtype).startswith(("str", "object", "large_str", "decimal")):
        return found
    if column.kind == "date" and "," in str(dtype):  # it names a time zone
        found = found.dt.tz_localize("UTC")
    return _cast(found, dtype)


def given_row(columns: Sequence[Column], given: Mapping, spelling: Spelling) -> np.ndarray:
    """Values from a map of some names to cells, which must be ones that the model could draw."""
    row = np.full(len(columns), np.nan)
    for t, value in zip(places_of(given, [column.name for column in columns], "the model"), given.values()):
        column = columns[t]
        cell = Cells(pd.Series([value], pd.Index([1], name="given value"), name=column.name))
        row[t] = column.read(cell, spelling)[0]
        if np.isnan(row[t]) or (isinstance(column, Categories) and row[t] == len(column.values)):
            raise InputError(f"{value!r} is not a value that the model knows in the column {column.name!r}.")
        if isinstance(column, Numbers) and not column.low <= row[t] <= column.high:
            low, high = column.spelled(np.array([column.low, column.high]))
            raise InputError(f"{column.name!r} cannot be {value!r}: the model knows values from {low} to {high}.")
    return row
