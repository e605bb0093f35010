"""The clock for budgets of time. It leaves out compiling, so that a first run learns as much as later ones."""

import time

_compiling_seconds = 0.0


def now() -> float:
    return time.monotonic() - _compiling_seconds


def discount(seconds: float) -> None:
    global _compiling_seconds
    _compiling_seconds += seconds
