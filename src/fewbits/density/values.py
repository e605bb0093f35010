"""Arrays of whole numbers, and the options that describe their columns, checked at the door."""

from typing import Any

import numpy as np

from fewbits.io.rows import as_rows, block_rows
from fewbits.runtime.errors import InputError
from fewbits.runtime.threads import blocks

MOST_VALUES = 2**16
MOST_UNITS = 2**20  # in a hidden layer
MISSING = -1


def as_items(X: Any, name: str = "X") -> tuple[np.ndarray, tuple[int, ...]]:
    """Flat rows, and the shape of one item."""
    if np.ma.is_masked(X):
        X = X.astype(float).filled(np.nan)
    if hasattr(X, "isna") and X.isna().any(axis=None):  # pandas has a missing value of its own
        X = X.mask(X.isna()).astype(object).where(X.notna(), np.nan)
    shape = getattr(X, "shape", None) or np.asarray(X, object).shape
    if len(shape) > 2 and all(shape):
        X = X.reshape(len(X), -1) if hasattr(X, "reshape") else np.reshape(X, (len(X), -1))
    return as_rows(X, name)[:], tuple(shape[1:])


def check_values(rows: np.ndarray, limits: Any, name: str = "X", holes: bool = False) -> None:
    """Each value must be a whole number from 0 up to its column's limit, or with `holes` NaN."""
    for part in blocks(len(rows), block_rows(rows)):
        block = rows[part]
        if block.dtype.kind != "f" and block.min() >= 0 and block.max() < np.min(limits):
            continue
        fine = (block >= 0) & (block < np.asarray(limits))
        if block.dtype.kind == "f":
            fine &= block == np.floor(block)
            fine |= holes & np.isnan(block)
        if not fine.all():
            row, column = np.unravel_index(fine.argmin(), fine.shape)
            value, limit = float(block[row, column]), np.broadcast_to(limits, rows.shape[1])[column]
            if np.isnan(value):
                advice = "Fill it with impute, or drop the row"
            elif value < 0 or not value.is_integer():
                advice = "Values must be whole numbers from 0 up. Number the categories, or bin the column"
            elif limit == MOST_VALUES:
                advice = f"A variable can have at most {MOST_VALUES:,} values. Bin the column"
            else:
                advice = f"The model takes 0 to {limit - 1} there. Code the data as for fitting, or raise n_values"
            shown = "NaN" if np.isnan(value) else f"{value:.12g}"
            raise InputError(f"{name} has {shown} in row {part.start + row}, column {column}. {advice}.")


def coded(block: np.ndarray) -> np.ndarray:
    """Checked values as int32, with MISSING for NaN."""
    return np.array(np.nan_to_num(block, nan=MISSING) if block.dtype.kind == "f" else block, np.int32, order="C")


def value_counts(n_values: Any, parts: list[np.ndarray]) -> np.ndarray:
    """How many values each column can take."""
    width = parts[0].shape[1]
    if n_values is None:
        return np.full(width, max(2, *(int(part.max()) + 1 for part in parts)))
    counts = np.asarray(n_values)
    whole = counts.dtype.kind in "iu" and counts.size in (1, width)
    if not whole or counts.min() < 1 or counts.max() > MOST_VALUES:
        raise InputError(f"n_values must be a number from 1 to {MOST_VALUES:,}, or one for each of {width} columns.")
    return np.resize(counts, width).astype(np.int64)


def ordering(order: Any, width: int, generator: np.random.Generator) -> np.ndarray:
    """The columns, in the order in which they are modelled."""
    if isinstance(order, str) and order in ("natural", "reverse", "random"):
        return (
            generator.permutation(width) if order == "random" else np.arange(width)[:: -1 if order == "reverse" else 1]
        )
    columns = np.asarray(order)
    if columns.dtype.kind not in "iu" or columns.ndim != 1 or not np.array_equal(np.sort(columns), np.arange(width)):
        raise InputError(f"order must be natural, reverse, random, or the columns 0 to {width - 1} once each.")
    return columns.astype(np.int64)
