"""Between DataFrames and a model's columns, which are matched by name."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.types import infer_dtype
from scipy.special import ndtri

from fewbits.density.tables.data.categories import Categories
from fewbits.density.tables.data.cells import Cells, Name, Spelling
from fewbits.density.tables.data.numbers import Numbers
from fewbits.io.outputs import Location
from fewbits.io.rows import as_rows
from fewbits.io.tabular.cells import inert
from fewbits.io.tabular.names import places_of
from fewbits.io.tabular.tables import MOST_COLUMNS, TableFile
from fewbits.runtime.errors import InputError

Column = Categories | Numbers
MAX_CLASSES, N_INTERVALS = 50, 10
type Table = pd.DataFrame | Location | ArrayLike


def as_frame(X: Table, encoding: str = "utf-8", header: bool | None = None) -> pd.DataFrame:
    if isinstance(X, str | PathLike):
        return TableFile(Path(X), encoding, header).whole()
    frame = X if isinstance(X, pd.DataFrame) else pd.DataFrame(as_rows(X)[:])
    if frame.empty or frame.shape[1] > MOST_COLUMNS or frame.columns.nlevels > 1:
        raise InputError(
            f"the table needs rows, and one line of 1 to {MOST_COLUMNS:,} names. Its shape is {frame.shape}."
        )
    return frame


class Sheet:
    """A DataFrame, and the `values` that it has in a model's columns: floats, with NaN where one is missing."""

    def __init__(
        self, frame: pd.DataFrame, columns: Sequence[Column], spelling: Spelling, without: int | None = None
    ) -> None:
        """The column numbered `without` is taken as empty, and the frame need not have it."""
        self.frame, self.columns, self.spelling = frame, columns, spelling
        source = str(frame.index.name).rpartition(", ")[0] or "the table"
        names = [column.name for c, column in enumerate(columns) if c != without]
        self.positions = places_of(names, list(frame.columns), source)
        series = [frame.iloc[:, position] for position in self.positions]
        if without is not None:
            series.insert(without, pd.Series(pd.NA, frame.index, "string"))
        self.cells = [
            Cells(cells, spelling.missing, isinstance(column, Categories) and column.keeps_na)
            for cells, column in zip(series, columns)
        ]
        spelling.learn(cells for cells, column in zip(self.cells, columns) if column.kind in ("integer", "real"))
        self.values = np.stack([column.read(cells, spelling) for column, cells in zip(columns, self.cells)], axis=1)

    @cached_property
    def intended(self) -> np.ndarray:
        """Like `values`: the category that a cell is a misspelling of, or was swapped for; or NaN."""
        units, is_unknown = np.full_like(self.values, np.nan), np.zeros(self.values.shape, bool)
        categories = {c: column for c, column in enumerate(self.columns) if isinstance(column, Categories)}
        for c, column in categories.items():
            is_unknown[:, c] = self.values[:, c] == len(column.values)
            if is_unknown[:, c].any():
                units[:, c] = column.intended(self.cells[c])

        rows = np.flatnonzero(is_unknown.sum(axis=1) == 2)
        for a, b in np.unique(is_unknown[rows].nonzero()[1].reshape(-1, 2), axis=0).tolist():
            first, second = categories[a], categories[b]
            if len(set(first.texts) & set(second.texts)) > 1:  # like two ends of a trip, each with its own rare values
                continue
            in_first, in_second = first.read(self.cells[b], self.spelling), second.read(self.cells[a], self.spelling)
            fit_better = (in_first < len(first.values)) & (in_second < len(second.values))
            swapped = is_unknown[:, a] & is_unknown[:, b] & fit_better
            units[swapped, a], units[swapped, b] = in_first[swapped], in_second[swapped]
        return units

    def unreadable(self) -> np.ndarray:
        """Like `values`: whether a cell holds something that a lenient spelling passed over."""
        holds_something = np.stack([cells.by_row(cells.blank) == 0 for cells in self.cells], axis=1)
        return holds_something & np.isnan(self.values)

    def name(self, c: int) -> str:
        return str(self.frame.columns[self.positions[c]]).strip()

    def spelled(self, c: int, values: np.ndarray) -> list[str]:
        """As column c of this table spells them."""
        column = self.columns[c]
        if isinstance(column, Numbers) and column.kind != "date":
            return column.spelled(values, self.spelling.decimal_of(self.cells[c], column.decimal))
        return column.spelled(values)

    def filled(self, values: np.ndarray, for_csv: bool = False) -> pd.DataFrame:
        """The frame, with these values where it had none, and every other cell as it was."""
        frame = self.frame.copy()
        for c, position in enumerate(self.positions):
            gaps = np.isnan(self.values[:, c]) & ~np.isnan(values[:, c])
            if not gaps.any():
                continue
            series = frame.iloc[:, position]
            cells = series.astype(object).to_numpy(copy=True)
            if for_csv or infer_dtype(series) == "string":
                texts = self.spelled(c, values[gaps, c])
                cells[gaps] = list(map(inert, texts)) if for_csv else texts
            else:
                cells[gaps] = typed(self.columns[c], values[gaps, c], series.dtype).to_numpy(object)
            frame.isetitem(position, _cast(pd.Series(cells, series.index, object), series.dtype))
        return frame


def _cast(values: pd.Series, dtype: object) -> pd.Series:
    """To that type, if it holds them."""
    has_gaps = values.isna().any()
    with suppress(TypeError, ValueError, NotImplementedError, OverflowError):
        if isinstance(dtype, pd.CategoricalDtype):
            added = values.dropna().drop_duplicates()
            dtype = pd.CategoricalDtype([*dtype.categories, *added[~added.isin(dtype.categories)]], dtype.ordered)
        cast = values.astype("boolean" if has_gaps and str(dtype) == "bool" else dtype)
        would_truncate = cast.dtype.kind in "iu" and not has_gaps and np.any(cast != values)
        if not would_truncate:
            return cast
    return values.infer_objects()


def typed(column: Column, values: np.ndarray, dtype: object = None) -> pd.Series:
    """Values in the type that the column had in training, or in `dtype`. Numbers and dates do not become text."""
    series = column.typed(values)
    dtype = column.dtype if dtype is None else dtype
    if str(dtype).startswith(("str", "object", "large_str", "decimal")):
        return series
    if column.kind == "date" and "," in str(dtype) and series.dt.tz is None:  # the type names a time zone
        series = series.dt.tz_localize("UTC")
    return _cast(series, dtype)


def classes_of(column: Column) -> tuple[pd.Index, np.ndarray]:
    """The labels of a column's categories, few values or intervals; and the edges between them."""
    if isinstance(column, Categories):
        points = np.arange(len(column.values), dtype=float)
    elif column.high - column.low < MAX_CLASSES * (step := column.multiple or column.grain):
        points = np.union1d(column.rounded(np.arange(column.low, column.high + step, step)), column.values)
    else:
        inner = column.to_grain(column.at(ndtri(np.arange(1, N_INTERVALS) / N_INTERVALS)))
        ends = column.to_grain(np.array([column.low, column.high + column.grain]))
        edges = np.union1d(inner.clip(*ends), ends)
        return pd.IntervalIndex.from_breaks(column.typed(edges), closed="left"), edges
    return pd.Index(typed(column, points)), np.r_[-np.inf, (points[1:] + points[:-1]) / 2, np.inf]


def given_row(columns: Sequence[Column], given: Mapping[Name, object], spelling: Spelling) -> np.ndarray:
    """Values from a map of some names to cells, which must be ones that the model could sample."""
    row = np.full(len(columns), np.nan)
    for c, value in zip(places_of(given, [column.name for column in columns], "the model"), given.values()):
        column = columns[c]
        series = pd.Series([value], pd.Index([1], name="given value"), name=column.name)
        row[c] = column.read(Cells(series, keeps_na=isinstance(column, Categories) and column.keeps_na), spelling)[0]
        if np.isnan(row[c]) or (isinstance(column, Categories) and row[c] == len(column.values)):
            raise InputError(f"{value!r} is not a value that the model knows in the column {column.name!r}.")
        if isinstance(column, Numbers) and not column.in_range(row[c]):
            low, high = column.spelled(np.array([column.low, column.high]))
            raise InputError(f"{column.name!r} cannot be {value!r}: the model knows values from {low} to {high}.")
    return row
