"""Denoising by groups of similar patches (Herbreteau and Kervrann: NL-Ridge, 2022, and LIChI, 2024).

A pass does this for patches on a grid:

1. Find the patch's nearest neighbours, which form its group.
2. Replace each member by a ridge combination of the members. The weights are those that would be best if a guide
   were the clean image.
3. Average the patches where they overlap.

The first pass is guided by the noisy image, and each later one by the last result. These take the noise away a share
at a time. Patches change in size and place from pass to pass, so that the passes' errors differ.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fewbits.images.frames import grid
from fewbits.images.schedules import Pass, Sides
from fewbits.kernels.groups import RUN, add_shifted, filter_groups
from fewbits.kernels.matching import SLACK, match_patches
from fewbits.runtime.threads import map_blocks, stop_if_abandoned

LEAST_BLOCK, MOST_BLOCKS = 128, 64  # of groups, for the threads


@dataclass
class Geometry:
    """Where a patch's pixels lie in a flat image."""

    shape: Sides
    patch: Sides

    def __post_init__(self) -> None:
        _, height, width = self.shape
        self.steps = height * width, width, 1
        self.offsets = self._indices([np.arange(side) for side in self.patch])
        length = self.patch[2]
        firsts = np.flatnonzero(np.arange(len(self.offsets)) % length % RUN == 0)
        self.runs = np.column_stack([self.offsets[firsts], firsts])
        self.masks = (firsts[:, None] % length + np.arange(RUN) < length).astype(np.float32)

    def _indices(self, places: list[np.ndarray]) -> np.ndarray:
        return np.ravel_multi_index(np.ix_(*places), self.shape).ravel()

    def corners(self, stride: Sides, shift: int) -> np.ndarray:
        """Of a grid of patches that covers the image."""
        axes = zip(self.shape, self.patch, stride)
        return self._indices([grid([side], [size], step, [shift])[0] for side, size, step in axes])

    def patch_means(self, values: np.ndarray) -> np.ndarray:
        """At each corner, the mean of its patch."""
        for step, size in zip(self.steps, self.patch):
            values = add_shifted(values, step, size) if size > 1 else values
        return values / np.float32(len(self.offsets))

    def spread(self, values: np.ndarray) -> np.ndarray:
        """At each pixel, the sum over the corners of the patches that hold it."""
        for step, size in zip(self.steps, self.patch):
            values = add_shifted(values, -step, size) if size > 1 else values
        return values


def _flat(planes: np.ndarray) -> np.ndarray:
    flat = np.zeros((len(planes), planes[0].size + SLACK), np.float32)
    flat[:, :-SLACK] = planes.reshape(len(planes), -1)
    return flat


def _fitted(step: Pass, shape: Sides) -> tuple[Sides, Sides]:
    """A pass's patch and window, cut to fit. The window grows along the last axis if it would hold too few."""
    depth, height, width = map(min, step.patch, shape)
    n_planes = min(step.window[0], shape[0] - depth + 1)
    n_lines = min(step.window[1], shape[1] - height + 1)
    n_columns = max(step.window[2], math.ceil(4 * step.count / (n_planes * n_lines)))
    return (depth, height, width), (n_planes, n_lines, min(n_columns, shape[2] - width + 1))


def _least_width(shape: Sides, passes: list[Pass]) -> int:
    """The width at which every window holds a whole group."""
    return max(step.patch[2] - 1 + math.ceil(step.count / math.prod(_fitted(step, shape)[1][:2])) for step in passes)


@dataclass
class _State:
    """Flat images of (components, values)."""

    shape: Sides
    noisy: np.ndarray
    variance: np.ndarray  # of the noise at first
    current: np.ndarray  # with a share of the noise still in it
    clean: np.ndarray  # the best guess so far


def _run_pass(state: _State, step: Pass, shift: int, n_matched: int) -> None:
    patch, window = _fitted(step, state.shape)
    geometry = Geometry(state.shape, patch)
    corners = geometry.corners(step.stride, shift)
    clean, current = state.clean[:n_matched], state.current[:n_matched]
    matched = (clean + np.float32(step.match_noise) * (current - clean)).ravel()
    offsets = np.add.outer(np.arange(n_matched) * state.noisy.shape[1], geometry.offsets).ravel()
    removed = [geometry.patch_means(np.square(a - b)) for a, b in zip(state.noisy, state.current)]
    variance = [geometry.patch_means(plane) for plane in state.variance]

    def work(block: slice) -> tuple[int, np.ndarray]:
        groups = np.empty((block.stop - block.start, step.count), np.int32)
        match_patches(matched, state.shape, patch, window, offsets, corners[block], groups)
        origin = int(groups.min())
        sums = np.zeros((len(removed), 3, groups.max() - origin + geometry.offsets[-1] + RUN), np.float32)
        for *images, out in zip(state.current, state.clean, variance, removed, sums):
            stop_if_abandoned()
            settings = step.ridge, step.shrink, min(step.keep + 1e-3, 1.0)
            filter_groups(*images, groups, geometry.runs, geometry.masks, *settings, origin, out)
        return origin, sums

    totals = np.zeros((len(removed), 3, state.noisy.shape[1]), np.float32)
    for origin, sums in map_blocks(work, len(corners), max(LEAST_BLOCK, len(corners) // MOST_BLOCKS)):
        totals[:, :, origin : origin + sums.shape[2]] += sums
    for number, (total, weights, weights_over_left) in enumerate(totals):
        cover = geometry.spread(weights)
        cover[-SLACK:] = 1
        state.clean[number] = total / cover
        share = np.float32(step.keep) * geometry.spread(weights_over_left) / cover
        state.current[number] = state.clean[number] + share * (state.current[number] - state.clean[number])


def denoise_components(
    noisy: np.ndarray, variance: np.ndarray, passes: list[Pass], n_matched: int, advance: Callable[[], None]
) -> np.ndarray:
    """Denoise (components, depth, height, width), whose noise is white and of this variance at each pixel.

    Patches are matched on the first `n_matched` components together. `advance` is called after each pass.
    """
    _, depth, height, width = noisy.shape
    shape = depth, height, max(width, _least_width((depth, height, width), passes))
    margins = [(0, 0), (0, 0), (0, 0), (0, shape[2] - width)]
    noisy, variance = (_flat(np.pad(planes, margins, "symmetric")) for planes in (noisy, variance))
    state = _State(shape, noisy, variance, current=noisy.copy(), clean=noisy.copy())
    for number, step in enumerate(passes):
        _run_pass(state, step, number, n_matched)
        advance()
    return state.clean[:, :-SLACK].reshape(-1, *shape)[..., :width]
