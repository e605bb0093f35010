"""Refusing at once what cannot fit, and reusing what can."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from fewbits.runtime.errors import InputError


def total_memory() -> int:
    """The machine's memory, or less under the limit of a container or of ulimit -v."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def require_memory(size: int, purpose: str) -> None:
    if size > 2**26 and size > (total := total_memory()):
        raise InputError(f"{purpose} need {size / 2**30:,.1f} GiB of memory, and this machine has {total / 2**30:.1f}.")


def keep_freed_memory() -> None:
    """Freeing one large block makes glibc keep smaller ones, instead of faulting each batch's memory in afresh."""
    np.empty(31 * 2**20, np.uint8)
