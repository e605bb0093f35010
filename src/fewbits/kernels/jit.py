"""How every kernel is compiled and cached."""

import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, event
from numba.core.compiler import CompileResult

from fewbits.runtime import clock

Compiled = Callable[..., Any]  # Numba is untyped, and takes scalars of any width

# No other fast-math flag: comparisons with NaN and infinity must keep their meaning.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Watcher(event.Listener):
    """Numba compiles one function at a time, and its helpers within that."""

    announced = False
    depth, began = 0, 0.0

    def on_start(self, compilation: event.Event) -> None:
        if not self.depth:
            self.began = time.perf_counter()
        self.depth += 1
        if not self.announced and compilation.data["dispatcher"].py_func.__module__.startswith("fewbits."):
            self.announced = True
            logging.getLogger("fewbits").warning(
                "Compiling for this processor. It takes some seconds, the first time only."
            )

    def on_end(self, compilation: event.Event) -> None:
        self.depth -= 1
        if not self.depth:
            clock.discount(time.perf_counter() - self.began)


event.register("numba:compile", _Watcher())


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class _Cache(caching.FunctionCache):
    """Numba's own watches only the kernel's file, and would miss a change to a helper in another."""

    def __init__(self, function: Compiled) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp(), _source_digest()
        self._cache_file = caching.IndexDataCacheFile(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: tuple, compiled: CompileResult) -> None:
        with suppress(OSError):  # a full disk is no reason to stop
            super().save_overload(signature, compiled)


def kernel(function: Compiled) -> Compiled:
    """Compiled on first use, and cached on disk if the package's folder or the user's cache can be written."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):
        dispatcher._cache = _Cache(function)
    return dispatcher


def helper(function: Compiled) -> Compiled:
    """For other kernels to call. It compiles faster, having no entry from Python."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
