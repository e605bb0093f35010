"""Refusing at once what cannot fit."""

import psutil

from fewbits.errors import InputError


def require_memory(size: int, purpose: str) -> None:
    total = psutil.virtual_memory().total
    if size > total:
        raise InputError(f"{purpose} need {size / 2**30:,.1f} GiB of memory, and this machine has {total / 2**30:.1f}.")
