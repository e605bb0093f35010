"""Refusing at once what cannot fit, and reusing what can."""

import numpy as np
import psutil

from fewbits.errors import InputError


def require_memory(size: int, purpose: str) -> None:
    total = psutil.virtual_memory().total
    if size > total:
        raise InputError(f"{purpose} need {size / 2**30:,.1f} GiB of memory, and this machine has {total / 2**30:.1f}.")


def keep_freed_memory() -> None:
    """Freeing one large block makes glibc keep smaller ones, instead of faulting each batch's memory in afresh."""
    np.empty(31 * 2**20, np.uint8)
