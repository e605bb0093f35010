"""The four operations that every kind of autoencoder is made of. `cpu.py` and `device.py` each implement them."""

from typing import Any, NamedTuple, Protocol

import numpy as np

Array = Any  # NumPy's on the CPU, PyTorch's on other devices


class Codes(NamedTuple):
    """A CSR matrix of (rows, features)."""

    starts: Array
    indices: Array
    values: Array


class Primitives(Protocol):
    """Where dropping an entry would make the host wait for a device, the entry stays, as a zero."""

    xp: Any  # the arrays' own module

    def put(self, array: np.ndarray) -> Array: ...

    def get(self, array: Array) -> np.ndarray: ...

    def candidates(
        self, x: Array, encoder: Array, bias: Array, limit: int | None = None, room: int | None = None
    ) -> Codes:
        """Each row's positive entries of x @ encoder.T + bias: the `limit` largest, or else all, by feature.

        With `room`, only that many of the batch's largest need be there.
        """

    def decode(self, codes: Codes, decoder: Array, out: Array) -> None:
        """out += codes @ decoder."""

    def value_gradient(self, codes: Codes, decoder: Array, error: Array) -> Array:
        """The entries of error @ decoder.T that the codes have."""

    def update(
        self,
        codes: Codes,
        value_gradient: Array,
        x: Array,
        error: Array,
        encoder: Array,
        decoder: Array,
        moments: Array,
        rates: Array,
    ) -> None:
        """An Adam step, in place, for each feature that has entries. Atoms stay of length 1."""

    def per_entry(self, codes: Codes, per_row: Array) -> Array:
        """Each entry's row's value."""

    def per_feature(self, codes: Codes, per_entry: Array, n_features: int) -> Array:
        """The sum over each feature's entries."""

    def kth_largest(self, values: Array, rank: int) -> Array:
        """Or 0, if there are fewer."""

    def kept(self, codes: Codes, wanted: Array) -> Codes: ...

    def may_have_any(self, mask: Array) -> bool: ...


def primitives_for(device: str, spread: np.ndarray | None = None) -> Primitives:
    """`spread`, the size of each input column, lets candidates be shortlisted in 8 or 16 bits."""
    if device == "cpu":
        from fewbits.sae.backends.numba import CpuPrimitives

        return CpuPrimitives(spread)
    from fewbits.sae.backends.torch import TorchPrimitives

    return TorchPrimitives(device, exact=spread is None)
