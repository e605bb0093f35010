"""One pool of threads. Each runs compiled kernels and single-threaded BLAS on a block of its own."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_local = threading.local()


@cache
def _cores() -> int:
    from joblib import cpu_count  # knows of affinity and of containers' quotas

    return cpu_count()


def thread_count() -> int:
    """Every core that this process may use, or OMP_NUM_THREADS, which BLAS and PyTorch obey too."""
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(setting)) if setting.isdecimal() else _cores()


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, "fewbits")


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_pool.cache_clear)  # threads do not survive a fork


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (SciPy brings a BLAS of its own, which must be loaded to be found)

    return ThreadpoolController().select(user_api="blas")


class _Holders:
    """BLAS's thread count belongs to the process, so the last caller to leave restores it."""

    lock = threading.Lock()
    count = 0
    restore: Callable[[], None]


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS on one thread: its idle threads spin and would slow the pool, and its sums would depend on them."""
    with _Holders.lock:
        if not _Holders.count:
            _Holders.restore = _blas().limit(limits=1).restore_original_limits
        _Holders.count += 1
    try:
        yield
    finally:
        with _Holders.lock:
            _Holders.count -= 1
            if not _Holders.count:
                _Holders.restore()


def blocks(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


class _Abandoned(Exception):
    pass


def stop_if_abandoned() -> None:
    """For long work inside `map_blocks` to call: it ends when another block has failed, or met Ctrl-C."""
    if getattr(_local, "working", False) and _local.failures:
        raise _Abandoned


def map_blocks[T](work: Callable[[slice], T], total: int, size: int) -> list[T]:
    """work(block) for each block of range(total), in order. Blocks do not depend on the thread count."""
    parts = blocks(total, size)
    if len(parts) <= 1 or getattr(_local, "working", False):
        return [work(part) for part in parts]
    results: dict[int, T] = {}
    failures: dict[int, BaseException] = {}
    waiting = iter(enumerate(parts))

    def drain() -> None:
        _local.working, _local.failures = True, failures
        try:
            for number, part in waiting:
                results[number] = work(part)
                if failures:
                    break
        except _Abandoned:
            pass
        except BaseException as error:
            failures[number] = error
        finally:
            _local.working = False

    helpers = thread_count() - 1
    with serial_blas():
        futures = [_pool(helpers).submit(drain) for _ in range(min(helpers, len(parts) - 1))]
        try:
            drain()
            wait(futures)
        except KeyboardInterrupt as error:
            failures[-1] = error
    if failures:
        raise failures[min(failures)]
    return [results[number] for number in range(len(parts))]
