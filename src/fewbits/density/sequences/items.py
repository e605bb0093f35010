"""Texts and integer sequences of any length, checked at the door."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fewbits.density.sequences.vocabulary import check_text
from fewbits.density.values import MAX_VALUES, as_int32, as_items, check_values
from fewbits.runtime.errors import InputError

Item = str | np.ndarray


def _as_texts(items: list) -> list[Item]:
    for number, item in enumerate(items):
        if not isinstance(item, str):
            raise InputError(f"item {number} of X is {item!r}, but the others are text.")
    check_text(items)
    return list(map(str, items))


def _as_integers(item: Any, number: int, limit: int, allow_missing: bool) -> np.ndarray:
    if np.ndim(item) != 1:
        raise InputError(f"item {number} of X has shape {np.shape(item)}, but a sequence has one axis.")
    values = np.asarray(item)
    if len(values):
        name = f"item {number}"
        check_values(as_items(values[None], name)[0], limit, name, allow_missing)
    return as_int32(values)


def as_sequences(X: Any, limit: int = MAX_VALUES, allow_missing: bool = False) -> tuple[list[Item], bool]:
    """A list of strings or of int32 arrays, and whether X was one alone."""
    if isinstance(X, str):
        return _as_texts([X]), True
    if isinstance(X, bytes) or not isinstance(X, Iterable):
        raise InputError(f"X must be a string, or a list of strings or of integer sequences, not {type(X).__name__}.")
    is_array = hasattr(X, "ndim")  # of NumPy, pandas or PyTorch
    items = np.asarray(X) if is_array else list(X)
    if not len(items):
        raise InputError("X is empty.")
    if isinstance(items[0], str):
        return _as_texts(list(items)), False
    if np.ndim(items[0]) == 0:
        return [_as_integers(items, 0, limit, allow_missing)], True
    if isinstance(items, np.ndarray) and items.ndim == 2 and items.size:
        rows, _ = as_items(X)
        check_values(rows, limit, allow_missing=allow_missing)
        return list(as_int32(rows)), False
    return [_as_integers(item, number, limit, allow_missing) for number, item in enumerate(items)], False
