"""Each side of a comparison runs alone, in a process of its own."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def timed(function):
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def best_seconds(function, least=3, seconds=2.0):
    """The fastest of several calls, after one that warms up."""
    function()
    times = []
    while len(times) < least or sum(times) < seconds:
        times.append(timed(function)[0])
    return min(times)


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
