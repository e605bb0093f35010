"""Refusing at once what cannot fit, and reusing what can."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from fewbits.runtime.errors import InputError


def total_memory() -> int:
    """The machine's memory, or less under the limit of a container or of ulimit -v."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if psutil.LINUX:
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def require_memory(size: int, purpose: str) -> None:
    if size > 2**26 and size > (total := total_memory()):
        raise InputError(f"{purpose} need {size / 2**30:,.1f} GiB of memory, and this machine has {total / 2**30:.1f}.")


@contextmanager
def gpu_memory(work: str, advice: str) -> Iterator[None]:
    """Running out of it in this block, or in a function with this decorator, is an InputError. The innermost speaks."""
    try:
        yield
    except RuntimeError as error:
        torch = sys.modules.get("torch")
        # PyTorch's allocator has an error of its own. CUDA, cuBLAS and Apple's MPS have only these words.
        reasons = "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "MPS backend out of memory"
        if (torch and isinstance(error, torch.OutOfMemoryError)) or any(reason in str(error) for reason in reasons):
            raise InputError(f"the GPU ran out of memory while {work}. {advice}") from error
        raise


def keep_freed_memory() -> None:
    """Freeing one large block makes glibc keep smaller ones, instead of faulting each batch's memory in afresh."""
    np.empty(31 * 2**20, np.uint8)


def release_freed_memory() -> None:
    """glibc seldom reuses a freed tensor's place for one of the same size, so wide batches grow its heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
