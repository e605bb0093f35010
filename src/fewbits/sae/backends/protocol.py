"""The operations that every kind of dictionary is made of. Each back end implements them."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, Protocol

import numpy as np

from fewbits.training.streams import Array


class Codes(NamedTuple):
    """A CSR matrix of (rows, features). Entries past starts[-1] are padding, of value 0."""

    starts: Array
    indices: Array
    values: Array


class Primitives(Protocol):
    """Where dropping an entry would make the host wait for a device, the entry stays, as a zero."""

    xp: ModuleType  # the arrays' own module

    def put(self, array: Array) -> Array:
        """A NumPy array or a tensor, on this back end. What is there already is not copied."""

    def get(self, array: Array) -> np.ndarray: ...

    def fill(self, array: Array, number: float) -> None:
        """Without making the host wait."""

    def replayed[Result](self, function: Callable[..., Result]) -> Callable[..., Result]:
        """`function`, or a quicker stand-in whose result is good until its next call.

        The function takes arrays, reads no value back to the host, and changes other arrays only in place.
        """

    def normalised(self, rows: Array, mean: Array, scale: float) -> Array:
        """(rows − mean) / scale in float32, for rows of 16 or 32 bits."""

    def matmul(self, left: Array, right: Array) -> Array: ...

    def whitened(self, x: Array, precision: Array) -> Array:
        """About x @ precision, for a symmetric matrix that is the same in every call."""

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

    def adam(self, weight: Array, gradient: Array, moments: Array, rates: Array) -> None:
        """Step each row of `weight` whose rate is positive, in place. moments is (rows, 2, width)."""

    def update_rows(
        self, codes: Codes, per_entry: Array, source: Array, weight: Array, moments: Array, rates: Array, unit: bool
    ) -> None:
        """`adam`, where a feature's gradient is the sum over its entries of per_entry × source[the entry's row].

        With `unit`, rows move along the sphere, and stay of length 1.
        """

    def per_entry(self, codes: Codes, per_row: Array) -> Array:
        """Each entry's row's value."""

    def per_feature(self, codes: Codes, per_entry: Array, n_features: int) -> Array:
        """The sum over each feature's entries."""

    def kth_largest(self, values: Array, rank: int) -> Array:
        """Or 0, if there are fewer."""

    def kept(self, codes: Codes, wanted: Array) -> Codes: ...

    def covering(self, mask: Array) -> Array | slice:
        """An index that takes all of the mask's true places: just those, or everything."""

    def may_be_positive(self, number: Array) -> bool:
        """True without looking, where looking would make the host wait."""


class Normaliser:
    """Brings rows of any type and place to a back end, as (rows − mean) / scale in float32."""

    def __init__(self, ops: Primitives, mean: np.ndarray, scale: float = 1.0) -> None:
        self.ops, self.mean, self.scale = ops, mean, scale
        self.device_mean = ops.put(mean.astype(np.float32))

    def __call__(self, rows: Array) -> Array:
        if isinstance(rows, np.ndarray) and rows.dtype not in (np.float16, np.float32):
            centred = rows - self.mean  # before rounding to float32, which a large mean would swamp
            return self.ops.put(np.ascontiguousarray(centred / self.scale, np.float32))
        return self.ops.normalised(self.ops.put(rows), self.device_mean, self.scale)


def squared_lengths(rows: Array) -> Array:
    return (rows[:, None, :] @ rows[:, :, None])[:, 0, 0]
