"""Filling in missing values from those after them as well as before.

Where `generator` is None, a function takes the likeliest values instead of drawing them.
"""

from collections import defaultdict

import numpy as np
from numpy.random import Generator

from fewbits.density.arrays import ArrayDensity
from fewbits.density.values import MISSING
from fewbits.runtime.threads import blocks

MAX_ENUMERATED = 1024
PROPOSALS, SWEEPS = 32, 4
CANDIDATE_VALUES = 2**21


def _pick(scores: np.ndarray, generator: Generator | None) -> np.ndarray:
    """One in each row, in proportion to exp(scores)."""
    if generator is not None:
        scores = scores + generator.gumbel(size=scores.shape)
    return scores.argmax(axis=1)


def _enumerate(
    model: ArrayDensity, values: np.ndarray, rows: np.ndarray, gaps: np.ndarray, generator: Generator | None
) -> None:
    """Set values[rows[i], gaps[i]] by trying every setting. All the rows' gaps take the same numbers of values."""
    sizes = model.n_values_[gaps[0]]
    strides = sizes.cumprod() // sizes
    settings = np.arange(sizes.prod())[:, None] // strides % sizes
    for block in blocks(len(rows), max(1, CANDIDATE_VALUES // (len(settings) * values.shape[1]))):
        blanked = values[rows[block]]
        np.put_along_axis(blanked, gaps[block], MISSING, axis=1)
        is_new = np.r_[True, (blanked[1:] != blanked[:-1]).any(axis=1)]  # a row's draws share their scores
        candidates = blanked[is_new, None].repeat(len(settings), axis=1)
        np.put_along_axis(candidates, gaps[block][is_new, None], settings[None], axis=2)
        scores = model.log_probability(candidates.reshape(-1, values.shape[1])).reshape(-1, len(settings))
        chosen = _pick(scores[is_new.cumsum() - 1], generator)
        values[rows[block, None], gaps[block]] = settings[chosen]


def _resample(model: ArrayDensity, values: np.ndarray, generator: Generator, likeliest: bool) -> np.ndarray:
    """Importance resampling: one of several completions of each row, by how well it explains the given values."""
    proposals = values.repeat(PROPOSALS, axis=0)
    evidence = model.fill(proposals, generator, 0.5 if likeliest else 1.0)
    scores = model.log_probability(proposals) if likeliest else evidence
    chosen = _pick(scores.reshape(-1, PROPOSALS), None if likeliest else generator)
    return proposals[np.arange(len(values)) * PROPOSALS + chosen]


def _gibbs(
    model: ArrayDensity, values: np.ndarray, rows: np.ndarray, missing: np.ndarray, generator: Generator | None
) -> None:
    """Gibbs sampling; or iterated conditional modes, which end when no one value can be bettered."""
    for _ in range(SWEEPS):
        before = values[rows]
        gap_rows, gap_columns = missing[rows].nonzero()
        # A group is every row's first gap, or its second and so on, among columns with one number of values.
        gap_numbers = np.arange(len(gap_rows)) - gap_rows.searchsorted(gap_rows)
        group_keys = gap_numbers * (model.n_values_.max() + 1) + model.n_values_[gap_columns]
        by_group = np.argsort(group_keys, kind="stable")
        for group in np.split(by_group, np.flatnonzero(np.diff(group_keys[by_group])) + 1):
            _enumerate(model, values, rows[gap_rows[group]], gap_columns[group, None], generator)
        if generator is None:
            rows = rows[(values[rows] != before).any(axis=1)]
            if not len(rows):
                break


def impute_block(model: ArrayDensity, values: np.ndarray, generator: Generator, likeliest: bool) -> None:
    missing = values == MISSING
    picker = None if likeliest else generator
    is_exact = missing @ np.log(model.n_values_) <= np.log(MAX_ENUMERATED + 0.5)
    rows_by_sizes = defaultdict(list)
    for row in np.flatnonzero(is_exact & missing.any(axis=1)).tolist():
        rows_by_sizes[tuple(model.n_values_[missing[row]].tolist())].append(row)
    for rows in map(np.array, rows_by_sizes.values()):
        gaps = missing[rows].nonzero()[1].reshape(len(rows), -1)
        _enumerate(model, values, rows, gaps, picker)
    rows = np.flatnonzero(~is_exact)
    if len(rows):
        for block in blocks(len(rows), max(1, model.walk_block_rows() // PROPOSALS)):
            values[rows[block]] = _resample(model, values[rows[block]], generator, likeliest)
        _gibbs(model, values, rows, missing, picker)
