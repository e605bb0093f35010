"""Which back end serves a device."""

import numpy as np

from fewbits.sae.backends.protocol import Primitives


def worth_a_shortlist(n_features: int, dim: int, k: int) -> bool:
    return dim >= 64 and n_features >= max(512, 16 * k)


def primitives_for(device: str, k: int, spread: np.ndarray | None = None, training: bool = False) -> Primitives:
    """`spread`, the size of each input column, lets candidates be shortlisted in 8 or 16 bits.

    Unless `training`, the weights must not change between calls.
    """
    if device == "cpu":
        from fewbits.sae.backends.numba import CpuPrimitives

        return CpuPrimitives(spread, training)
    from fewbits.sae.backends.torch import TorchPrimitives

    return TorchPrimitives(device, exact=spread is None)
