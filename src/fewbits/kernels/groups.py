"""Each patch of a group as a ridge combination of the others. Images are flat, as in `matching`.

The matrices are too small for BLAS and LAPACK, whose calls would cost more than the arithmetic.
"""

import numpy as np

from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.lanes import load_some, store
from fewbits.kernels.matching import REGISTER
from fewbits.kernels.vectors import dot, fill

RUN = 8  # pixels of a patch's line that are moved at once
BLOCK = 8  # rows of a product, and pivots of an inverse, that are worked on at once
LEAST_RIDGE = 2e-6  # as a share of the Gram matrix's trace: float32 cannot invert a worse condition


@helper
def _matrix(rows: int, columns: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    memory = np.zeros(rows * columns + 16, np.float32)
    start = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[start : start + rows * columns].reshape(rows, columns)


@helper
def _subtract_product(out: np.ndarray, a: np.ndarray, b: np.ndarray, columns: int) -> None:
    """out[:, :columns] -= aᵀ b[:, :columns]"""
    for i in range(0, len(out), BLOCK):
        for j in range(0, columns, REGISTER):
            r0, r1 = load_some(out, (i, j), REGISTER), load_some(out, (i + 1, j), REGISTER)
            r2, r3 = load_some(out, (i + 2, j), REGISTER), load_some(out, (i + 3, j), REGISTER)
            r4, r5 = load_some(out, (i + 4, j), REGISTER), load_some(out, (i + 5, j), REGISTER)
            r6, r7 = load_some(out, (i + 6, j), REGISTER), load_some(out, (i + 7, j), REGISTER)
            u = np.uint64(i)  # unsigned, so no index is checked for wrapping
            for p in range(len(a)):
                row = load_some(b, (p, j), REGISTER)
                r0, r1 = r0 - row * a[p, u], r1 - row * a[p, u + np.uint64(1)]
                r2, r3 = r2 - row * a[p, u + np.uint64(2)], r3 - row * a[p, u + np.uint64(3)]
                r4, r5 = r4 - row * a[p, u + np.uint64(4)], r5 - row * a[p, u + np.uint64(5)]
                r6, r7 = r6 - row * a[p, u + np.uint64(6)], r7 - row * a[p, u + np.uint64(7)]
            store(out, (i, j), r0)
            store(out, (i + 1, j), r1)
            store(out, (i + 2, j), r2)
            store(out, (i + 3, j), r3)
            store(out, (i + 4, j), r4)
            store(out, (i + 5, j), r5)
            store(out, (i + 6, j), r6)
            store(out, (i + 7, j), r7)


@helper
def _sweep(matrix: np.ndarray, pivots: np.ndarray, factor: np.ndarray) -> None:
    """matrix ← −matrix⁻¹, for a positive definite matrix whose diagonal is at most 1. The others are workspace.

    This is the sweep operator, BLOCK pivots at a time. With L Lᵀ their diagonal block, and C their rows less the
    identity's, a sweep takes away WᵀW for W = L⁻¹C, and 2 from their diagonal.
    """
    size = len(matrix)
    for first in range(0, size, BLOCK):
        for q in range(BLOCK):
            store(factor, (q, 0), load_some(matrix, (first + q, first), BLOCK))
        for q in range(BLOCK):
            scale = np.float32(1) / np.sqrt(factor[q, q])
            column = load_some(factor, (q, 0), BLOCK) * scale
            store(factor, (q, 0), column)
            for later in range(q + 1, BLOCK):
                store(factor, (later, 0), load_some(factor, (later, 0), BLOCK) - column * factor[q, later])
            factor[q, q] = scale
            matrix[first + q, first + q] -= np.float32(1)
        for q in range(BLOCK):
            for j in range(0, size, REGISTER):
                row = load_some(matrix, (first + q, j), REGISTER)
                for earlier in range(q):
                    row = row - load_some(pivots, (earlier, j), REGISTER) * factor[earlier, q]
                store(pivots, (q, j), row * factor[q, q])
        _subtract_product(matrix, pivots, pivots, size)
        for q in range(first, first + BLOCK):
            matrix[q, q] -= np.float32(1)


@helper
def _gather(image: np.ndarray, group: np.ndarray, runs: np.ndarray, rows: np.ndarray) -> None:
    for member in range(len(group)):
        for run in range(len(runs)):  # each overwrites what the last one read beyond its end
            store(rows, (member, runs[run, 1]), load_some(image, group[member] + runs[run, 0], RUN))


@helper
def _centre(rows: np.ndarray, centred: np.ndarray, columns: int) -> None:
    for j in range(0, columns, REGISTER):
        total = load_some(rows, (0, j), REGISTER)
        for member in range(1, len(rows)):
            total = total + load_some(rows, (member, j), REGISTER)
        mean = total * np.float32(1 / len(rows))
        for member in range(len(rows)):
            store(centred, (member, j), load_some(rows, (member, j), REGISTER) - mean)


@kernel
def filter_groups(
    source: np.ndarray,
    guide: np.ndarray,
    variance: np.ndarray,
    removed: np.ndarray,
    groups: np.ndarray,
    runs: np.ndarray,
    masks: np.ndarray,
    ridge: float,
    shrink: float,
    least_left: float,
    origin: int,
    sums: np.ndarray,
) -> None:
    """Add up each group's estimate Y − shrink·λ(XXᵀ + ridge·λI)⁻¹(Y − its mean patch).

    Y (count, pixels) holds the source's patches, and X the guide's less their mean patch. λ is the energy of the noise
    left in a patch: the noise had `variance`, of which `removed` has gone, both given at patches' corners.

    runs (runs, 2) holds where each run of pixels starts, in the image and in a row of Y, and masks (runs, RUN) is 1 at
    its pixels. sums (3, values) starts at the image's index `origin`, and gets the weighted patches; their weights, at
    their corners; and there too, the weights over the share of the noise's deviation that was left.
    """
    count = groups.shape[1]
    n_pixels = int(masks.sum())
    columns = (n_pixels + REGISTER - 1) // REGISTER * REGISTER
    rows, centred = _matrix(count, columns + 16), _matrix(count, columns + 16)
    transposed, mix = _matrix(n_pixels, count), _matrix(count, count)
    pivots, factor = _matrix(BLOCK, count), _matrix(BLOCK, BLOCK)
    flat_mix, total = mix.reshape(-1), sums[0]
    for group in groups:
        noise = gone = np.float32(0)
        for corner in group:
            noise += variance[np.uint64(corner)]
            gone += removed[np.uint64(corner)]
        left = max(1 - np.sqrt(gone / noise), least_left)
        energy = n_pixels * left**2 * noise / count

        _gather(guide, group, runs, rows)
        _centre(rows, centred, columns)
        for member in range(count):
            for pixel in range(n_pixels):
                transposed[pixel, member] = centred[member, pixel]
        fill(flat_mix, np.float32(0))
        _subtract_product(mix, transposed, transposed, count)
        trace = np.float32(0)
        for member in range(count):
            trace -= mix[member, member]
        diagonal = ridge * energy + LEAST_RIDGE * trace
        scale = 1 / (trace + diagonal)
        for i in range(len(flat_mix)):
            flat_mix[i] *= np.float32(-scale)
        for member in range(count):
            mix[member, member] += np.float32(diagonal * scale)
        _sweep(mix, pivots, factor)
        # The mean patch is an eigenvector, and is kept: its part of the inverse is taken out.
        gain, mean_part = np.float32(-shrink * energy * scale), np.float32(shrink * energy / diagonal / count)
        for i in range(len(flat_mix)):
            flat_mix[i] = flat_mix[i] * gain - mean_part

        _gather(source, group, runs, rows)
        _centre(rows, centred, columns)
        _subtract_product(rows, mix, centred, columns)
        for member in range(count):
            passed = 1 - 2 * mix[member, member] + dot(mix[member], mix[member])  # the share of the noise let through
            weight = np.float32(1 / min(max(passed, 1 / count), 1))
            corner = group[member] - origin
            sums[1, corner] += weight
            sums[2, corner] += weight / left
            for run in range(len(runs)):
                values = load_some(rows, (member, runs[run, 1]), RUN) * load_some(masks, (run, 0), RUN)
                place = corner + runs[run, 0]
                store(total, place, load_some(total, place, RUN) + values * weight)


@kernel
def add_shifted(values: np.ndarray, step: int, count: int) -> np.ndarray:
    """out[i] = values[i] + values[i + step] + ..., of `count` terms, with zeros beyond the ends."""
    out = values.copy()
    for term in range(1, count):
        shift = abs(term * step)
        target, shifted = (out[:-shift], values[shift:]) if step > 0 else (out[shift:], values[:-shift])
        for i in range(len(target)):
            target[i] += shifted[i]
    return out
