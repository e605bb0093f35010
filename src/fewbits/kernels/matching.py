"""Block matching: each patch's nearest patches in a window round it.

An image is a flat float32 array of (depth, height, width), followed by SLACK spare values. A patch is known by the
index of its first corner, and its pixels lie at that index plus `offsets`.
"""

import numpy as np

from fewbits.kernels.jit import helper, kernel
from fewbits.kernels.lanes import LANE_BYTES, load_some, store

REGISTER = LANE_BYTES // 16  # float32 values in one vector register
SLACK = 16  # a vector may be read from an image's last pixel on


@helper
def _distances(image: np.ndarray, corner: int, offsets: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
    """Squared distances to the REGISTER patches from each of `starts` on, four starts to a pass."""
    blank = np.float32(0)
    for n in range(0, len(starts), 4):
        first, second, third, fourth = starts[n], starts[n + 1], starts[n + 2], starts[n + 3]
        a = b = c = d = load_some(image, corner, REGISTER) * blank
        for offset in offsets:
            value = image[np.uint64(corner + offset)]
            step = load_some(image, first + offset, REGISTER) - value
            a = a + step * step
            step = load_some(image, second + offset, REGISTER) - value
            b = b + step * step
            step = load_some(image, third + offset, REGISTER) - value
            c = c + step * step
            step = load_some(image, fourth + offset, REGISTER) - value
            d = d + step * step
        store(out, n * REGISTER, a)
        store(out, (n + 1) * REGISTER, b)
        store(out, (n + 2) * REGISTER, c)
        store(out, (n + 3) * REGISTER, d)


@helper
def _smallest(keys: np.ndarray, count: int, places: np.ndarray) -> None:
    """Put the places of the `count` smallest keys first in `places`. Counting vectorises, so the cut is bisected."""
    low, high = -1, 2**31 - 1  # fewer than `count` keys are below low, and at least `count` are below high
    n_below_high = len(keys)
    while high - low > 1 and n_below_high != count:
        middle = np.int32((low + high) // 2)
        n_below = np.int32(0)
        for i in range(len(keys)):
            n_below = np.int32(n_below + np.int32(keys[i] < middle))
        if n_below < count:
            low = int(middle)
        else:
            high, n_below_high = int(middle), int(n_below)
    cut = high if n_below_high == count else low
    filled = 0
    for i in range(len(keys)):
        places[np.uint64(filled)] = i
        filled += keys[i] < cut
    for i in range(len(keys) if filled < count else 0):  # ties
        places[np.uint64(filled)] = i
        filled += keys[i] == cut


@kernel
def match_patches(
    image: np.ndarray,
    shape: tuple[int, int, int],
    patch: tuple[int, int, int],
    window: tuple[int, int, int],
    offsets: np.ndarray,
    corners: np.ndarray,
    groups: np.ndarray,
) -> None:
    """Fill groups (corners, count) with the corners of each patch and of its nearest others, in no order.

    `window` counts corners along each axis. It must fit in the image, and is moved inwards at the edges.
    """
    _, height, width = shape
    per_line = (window[2] + REGISTER - 1) // REGISTER
    n_lines = window[0] * window[1]
    starts = np.zeros((n_lines * per_line + 3) // 4 * 4, np.int64)
    distances = np.empty(len(starts) * REGISTER, np.float32)
    keys = distances.view(np.int32)  # floats of one sign are ordered as their bits are
    places = np.empty(len(keys) + 1, np.int32)
    for number, corner in enumerate(corners):
        z, y, x = corner // (height * width), corner // width % height, corner % width
        front = min(max(z - window[0] // 2, 0), shape[0] - patch[0] + 1 - window[0])
        top = min(max(y - window[1] // 2, 0), height - patch[1] + 1 - window[1])
        left = min(max(x - window[2] // 2, 0), width - patch[2] + 1 - window[2])
        n = 0
        for plane in range(front, front + window[0]):
            for line in range(top, top + window[1]):
                for part in range(per_line):
                    starts[n] = (plane * height + line) * width + left + part * REGISTER
                    n += 1
        _distances(image, corner, offsets, starts, distances)
        for line in range(n_lines):
            for column in range(window[2], per_line * REGISTER):
                keys[line * per_line * REGISTER + column] = 2**31 - 1
        for place in range(n * REGISTER, len(keys)):
            keys[place] = 2**31 - 1
        keys[((z - front) * window[1] + y - top) * per_line * REGISTER + x - left] = -1  # itself, even among ties
        _smallest(keys, groups.shape[1], places)
        for member in range(groups.shape[1]):
            groups[number, member] = starts[places[member] // REGISTER] + places[member] % REGISTER
