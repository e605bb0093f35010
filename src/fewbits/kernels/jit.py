"""How every kernel is compiled."""

import logging
from collections.abc import Callable
from typing import Any

import numba
from numba.core import event

# No other fast-math flag: comparisons with NaN and infinity must keep their meaning.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Announcer(event.Listener):
    told = False

    def on_start(self, happening: Any) -> None:
        if not self.told and happening.data["dispatcher"].py_func.__module__.startswith("fewbits."):
            self.told = True
            logging.getLogger("fewbits").warning(
                "Compiling for this processor. It takes some seconds, the first time only."
            )

    def on_end(self, happening: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on first use, and cached on disk if the package's folder or the user's cache can be written."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS)(function)


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """For other kernels to call. It compiles faster, having no entry from Python."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
