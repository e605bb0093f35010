"""Checking that a network is autoregressive."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fewbits.density.values import Order, ordering
from fewbits.runtime.errors import InputError, check_count

TOLERANCE = 1e-6  # of the outputs' size: some convolutions mix rounding errors across positions


def _is_tensor(array: object) -> bool:
    """Without loading PyTorch for a network that does not use it."""
    return hasattr(array, "detach")


def causality_leaks(
    network: Callable, example: Any, order: Order = "natural", n_values: int = 2, n_rows: int = 16
) -> list[tuple[int, int]]:
    """The pairs (i, j) in which the outputs for value i change with value j, though j is not before i.

    An empty list means that no leak was found, on `n_rows` random inputs with each value changed in turn.

    Parameters
    ----------
    network
        Takes a batch (rows, *shape) and returns (rows, *shape), or (rows, *shape, parameters).
    example
        A batch as the network takes it, a NumPy array or a PyTorch tensor. Only its type and shape matter.
    order
        The order that is claimed, over the flattened values: natural, reverse, or a list.
    n_values
        Inputs are whole numbers below this.
    """
    check_count("n_values", n_values, least=2)
    check_count("n_rows", n_rows)
    shape = tuple(np.shape(example)[1:])
    width = math.prod(shape)
    generator = np.random.default_rng(0)
    places = np.argsort(ordering(order, width, generator))

    def outputs_of(rows: np.ndarray) -> np.ndarray:
        batch = rows.reshape(n_rows, *shape)
        outputs = network(example.new_tensor(batch) if _is_tensor(example) else batch.astype(np.asarray(example).dtype))
        outputs = np.array(outputs.detach().cpu().double().numpy() if _is_tensor(outputs) else outputs, float)
        if outputs.shape[: batch.ndim] != batch.shape and outputs.shape[:2] != rows.shape:
            raise InputError(
                f"the network turned shape {batch.shape} into {outputs.shape}. Put its parameters' axis last."
            )
        if np.isnan(outputs).any():
            raise InputError("the network gives NaN.")
        return np.nan_to_num(outputs, posinf=0, neginf=0).reshape(n_rows, width, -1)

    rows = generator.integers(n_values, size=(n_rows, width))
    before = outputs_of(rows)
    tolerance = TOLERANCE * np.abs(before).max()
    if np.abs(outputs_of(rows) - before).max() > tolerance:
        raise InputError("the network's outputs change from call to call. Turn dropout off, as with .eval().")
    leaks = []
    for j in range(width):
        changed = rows.copy()
        changed[:, j] = (rows[:, j] + generator.integers(1, n_values, n_rows)) % n_values
        has_moved = np.abs(outputs_of(changed) - before).max(axis=(0, 2)) > tolerance
        leaks += [(i, j) for i in np.flatnonzero(has_moved & (places <= places[j])).tolist()]
    return sorted(leaks)
