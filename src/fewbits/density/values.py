"""Arrays of whole numbers, and the options that describe their columns, checked at the door."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fewbits.io.rows import as_rows, block_rows
from fewbits.runtime.errors import InputError
from fewbits.runtime.threads import blocks

MAX_VALUES = 2**16
MAX_UNITS = 2**20  # in a hidden layer
MISSING = -1
Order = str | Sequence[int] | np.ndarray
ValueCounts = int | Sequence[int] | np.ndarray


def as_items(X: Any, name: str = "X") -> tuple[np.ndarray, tuple[int, ...]]:
    """Flat rows, and the shape of one item. X may be a list, or an array, frame or tensor of any library."""
    if np.ma.is_masked(X):
        X = X.astype(float).filled(np.nan)
    if hasattr(X, "isna") and X.isna().any(axis=None):  # pandas has a missing value of its own
        X = X.mask(X.isna()).astype(object).where(X.notna(), np.nan)
    shape = getattr(X, "shape", None) or np.asarray(X, object).shape
    if len(shape) > 2 and all(shape):
        X = np.reshape(X, (len(X), -1))
    return as_rows(X, name)[:], tuple(shape[1:])


def _advice(value: float, limit: int) -> str:
    if np.isnan(value):
        return "Fill it with impute, or drop the row"
    if value < 0 or not value.is_integer():
        return "Values must be whole numbers from 0 up. Number the categories, or bin the column"
    if limit == MAX_VALUES:
        return f"A variable can have at most {MAX_VALUES:,} values. Bin the column"
    return f"The model takes 0 to {limit - 1} there. Code the data as for fitting, or raise n_values"


def check_values(rows: np.ndarray, limits: ArrayLike, name: str = "X", allow_missing: bool = False) -> None:
    """Each value must be a whole number from 0 to below its column's limit."""
    limits = np.broadcast_to(limits, rows.shape[1])
    for part in blocks(len(rows), block_rows(rows)):
        block = rows[part]
        if block.dtype.kind != "f" and block.min() >= 0 and block.max() < limits.min():
            continue
        is_valid = (block >= 0) & (block < limits)
        if block.dtype.kind == "f":
            is_valid &= block == np.floor(block)
            is_valid |= allow_missing & np.isnan(block)
        if not is_valid.all():
            row, column = np.unravel_index(is_valid.argmin(), is_valid.shape)
            value = float(block[row, column])
            shown = "NaN" if np.isnan(value) else f"{value:.12g}"
            advice = _advice(value, limits[column])
            raise InputError(f"{name} has {shown} in row {part.start + row}, column {column}. {advice}.")


def as_int32(block: np.ndarray) -> np.ndarray:
    """A copy of checked values, with MISSING for NaN."""
    if block.dtype.kind == "f":
        block = np.nan_to_num(block, nan=MISSING)
    return np.array(block, np.int32, order="C")


def value_counts(n_values: ValueCounts | None, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """How many values each column can take."""
    width = arrays[0].shape[1]
    if n_values is None:
        return np.full(width, max(2, *(int(array.max()) + 1 for array in arrays)))
    counts = np.asarray(n_values)
    is_whole = counts.dtype.kind in "iu" and counts.size in (1, width)
    if not is_whole or counts.min() < 1 or counts.max() > MAX_VALUES:
        raise InputError(f"n_values must be a number from 1 to {MAX_VALUES:,}, or one for each of {width} columns.")
    return np.resize(counts, width).astype(np.int64)


def ordering(order: Order, width: int, generator: np.random.Generator) -> np.ndarray:
    """The columns, in the order in which they are modelled."""
    natural = np.arange(width)
    if isinstance(order, str) and order in ("natural", "reverse", "random"):
        return {"natural": natural, "reverse": natural[::-1], "random": generator.permutation(width)}[order]
    columns = np.asarray(order)
    if columns.dtype.kind not in "iu" or columns.ndim != 1 or not np.array_equal(np.sort(columns), natural):
        raise InputError(f"order must be natural, reverse, random, or the columns 0 to {width - 1} once each.")
    return columns.astype(np.int64)
