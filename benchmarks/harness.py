"""Each side of a comparison runs alone, in a process of its own."""

import json
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("SPARSIFY_DISABLE_TRITON", "1")
# In the environment of a new process, these hold every library to AVX2.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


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


def ratio(job, peer, value):
    """How many times as fast fewbits is, as a cell. `speed.py` collects these."""
    if path := os.environ.get("FEWBITS_RATIOS"):
        with Path(path).open("a") as file:
            print(json.dumps([job, peer, value]), file=file)
    return f"{value:,.1f}"


def peak_gib():
    """This process's highest resident memory. Unlike getrusage's, it does not start from the parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
