"""Ready-made atoms."""

import math
from functools import reduce

import numpy as np

from fewbits.dictionary.codes import unit_rows
from fewbits.runtime.errors import check_count


def dct_dictionary(shape: int | tuple[int, ...], n_components: int) -> np.ndarray:
    """Unit cosines for signals of this length, or for flattened patches of this shape, lowest frequencies first.

    With as many atoms as values it is an orthonormal basis; with more, the overcomplete DCT (Elad and Aharon 2006).
    """
    sides = np.atleast_1d(shape).tolist()
    for side in sides:
        check_count("shape", side)
    check_count("n_components", n_components)
    growth = max(1, n_components / math.prod(sides)) ** (1 / max(1, sum(side > 1 for side in sides)))
    factors, frequencies = [], []
    for side in sides:
        count = math.ceil(side * growth - 1e-9) if side > 1 else 1
        # Centred samples make the complete basis orthogonal; in an overcomplete one they would repeat atoms.
        waves = np.cos(np.pi / count * np.outer(np.arange(count), np.arange(side) + 0.5 * (count == side)))
        waves[1:] -= waves[1:].mean(axis=1, keepdims=True)
        factors.append(unit_rows(waves))
        frequencies.append((np.arange(count) / count) ** 2)
    order = np.argsort(reduce(np.add.outer, frequencies).ravel(), kind="stable")
    return reduce(np.kron, factors)[np.resize(order, n_components)]
