"""Arrays of rows, checked once at the door and never copied whole."""

import hashlib
import sys
from typing import Any

import numpy as np
from scipy import sparse

from fewbits.io.shards import ShardedRows
from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.threads import blocks, map_blocks

Rows = np.ndarray | ShardedRows
BLOCK_VALUES = 2**21
LARGEST = 1e140  # beyond this, or below its inverse, sums of squares leave float64's range


class _NotNumbers(InputError, TypeError):
    """scikit-learn's checks expect a TypeError."""


def block_rows(rows: Rows) -> int:
    return max(1, BLOCK_VALUES // rows.shape[1])


def as_rows(data: Any, name: str = "X", vector: bool = False) -> Rows:
    """A two-dimensional array of real numbers. The messages use the phrases that scikit-learn's checks expect."""
    if sparse.issparse(data):
        raise InputError(f"{name} is sparse, but dense data is required. Use .toarray().")
    torch = sys.modules.get("torch")  # if it is not loaded, there are no tensors
    if torch and isinstance(data, torch.Tensor):  # perhaps on a device, or of a type that NumPy lacks
        data = data.detach().cpu()
        data = data.float() if data.is_floating_point() and data.element_size() < 4 else data
    if np.ma.is_masked(data):
        raise InputError(f"{name} has masked entries. Fill or drop them first.")
    try:
        rows = data if isinstance(data, ShardedRows) else np.asarray(data)
        if rows.dtype == object:
            rows = np.asarray(rows, np.float64)
    except (ValueError, TypeError) as error:
        advice = "Leave out its text and dates, and fill its missing values"
        raise _NotNumbers(f"{name} is not a table of numbers ({first_line(error)}). {advice}.") from error
    if rows.dtype.kind == "c":
        raise InputError(f"Complex data not supported: give the real and imaginary parts of {name} as columns.")
    if rows.dtype.kind not in "buif":
        raise InputError(f"{name} holds {rows.dtype.name} values, but numbers are needed.")
    if vector and rows.ndim == 1:
        rows = rows[:][None]
    if rows.ndim != 2:
        raise InputError(f"{name} has shape {rows.shape}, but a 2D array is needed. Reshape your data to rows.")
    if not len(rows) or not rows.shape[1]:
        empty = "feature" if len(rows) else "sample"
        raise InputError(f"{name} has 0 {empty}(s) (shape={rows.shape}) while a minimum of 1 is required.")
    return rows


def check_finite(rows: Rows, name: str = "X", known: np.ndarray | None = None) -> None:
    if isinstance(rows, ShardedRows):  # checked as they were written
        return

    def faults(part: slice) -> tuple[int, int, int]:
        finite = np.isfinite(rows[part]) if rows.dtype.itemsize < 8 else np.abs(rows[part]) <= LARGEST
        if known is not None:
            finite |= ~known[part]
        row, column = divmod(int(finite.argmin()), rows.shape[1])
        return finite.size - int(np.count_nonzero(finite)), part.start + row, column

    results = map_blocks(faults, len(rows), block_rows(rows)) if rows.dtype.kind == "f" else []
    if faulty := [result for result in results if result[0]]:
        _, row, column = faulty[0]
        value = rows[row][column]
        more = sum(count for count, _, _ in faulty) - 1
        place = f"in row {row}, column {column}{f' (and {more} more)' if more else ''}"
        if np.isfinite(value):
            raise InputError(f"{name} has {value:g} {place}, which is too large to square. Rescale the data first.")
        raise InputError(f"{name} has {'NaN' if np.isnan(value) else 'infinity'} {place}. Fill or drop them first.")


def check_not_tiny(rows: Rows, name: str = "X") -> None:
    largest = 0.0
    for part in blocks(len(rows), block_rows(rows)):
        largest = max(largest, float(np.abs(rows[part].astype(float)).max()))
        if largest >= 1 / LARGEST:
            return
    if largest:
        raise InputError(
            f"{name}'s values reach only {largest:g}, which is too small to square. Rescale the data first."
        )


def checked_rows(data: object, name: str = "X", vector: bool = False) -> Rows:
    rows = as_rows(data, name, vector)
    check_finite(rows, name)
    return rows


def float_type(rows: Rows) -> type:
    """float32 for floats of that size or less, and float64 for everything else."""
    return np.float32 if rows.dtype.kind == "f" and rows.dtype.itemsize <= 4 else np.float64


def sample_rows(rows: Rows, most: int, generator: np.random.Generator) -> np.ndarray:
    return rows[np.sort(generator.choice(len(rows), min(most, len(rows)), replace=False))]


def rows_digest(rows: Rows) -> str:
    if isinstance(rows, ShardedRows):
        return rows.digest
    total = hashlib.sha256(f"{rows.dtype} {rows.shape}".encode())
    for part in blocks(len(rows), block_rows(rows)):
        total.update(np.ascontiguousarray(rows[part]).data)
    return total.hexdigest()
