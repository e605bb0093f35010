"""How every kernel is compiled."""

from collections.abc import Callable
from typing import Any

import numba

# No other fast-math flag: comparisons with NaN and infinity must keep their meaning.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on first use, and cached on disk if the package's folder or the user's cache can be written."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """For other kernels to call. It compiles faster, having no entry from Python."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
