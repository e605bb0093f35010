import time

import numba

import fewbits.kernels.jit  # noqa: F401
from fewbits.runtime import clock


def test_compiling_is_left_out_of_a_budget(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    before = clock.now()
    assert numba.njit(lambda x: x + 1)(1) == 2
    assert clock.now() < before
