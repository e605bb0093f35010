"""Which back end serves a device."""

import logging
import os
from functools import cache

import numpy as np

from fewbits.runtime.errors import first_line
from fewbits.sae.backends.protocol import Primitives


def worth_a_shortlist(n_features: int, dim: int, k: int) -> bool:
    return dim >= 64 and n_features >= max(512, 16 * k)


@cache
def _triton_starts() -> bool:
    """PyTorch brings Triton only on Linux, and Triton needs a C compiler and Python's headers."""
    try:
        import triton

        return triton.runtime.driver.active.get_current_target().backend == "cuda"
    except Exception as error:  # a missing module, compiler, header or library: each raises its own kind
        logging.getLogger("fewbits").warning(f"Triton cannot start ({first_line(error)[:200]}), so training is slower.")
        return False


def primitives_for(device: str, k: int, spread: np.ndarray | None = None, training: bool = False) -> Primitives:
    """`spread`, the size of each input column, lets candidates be shortlisted in 8 or 16 bits.

    Unless `training`, the weights must not change between calls.
    """
    if device == "cpu":
        from fewbits.sae.backends.numba import CpuPrimitives

        return CpuPrimitives(spread, training)
    from fewbits.sae.backends.torch import TorchPrimitives
    from fewbits.training.devices import has_bfloat16

    ops = TorchPrimitives(device, exact=spread is None)
    if has_bfloat16(ops.device) and os.environ.get("FEWBITS_TRITON") != "0" and _triton_starts():
        from fewbits.sae.backends.triton_check import CheckedPrimitives

        return CheckedPrimitives(device, exact=spread is None)
    return ops
