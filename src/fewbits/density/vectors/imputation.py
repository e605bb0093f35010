"""Filling gaps from the values after them as well as before."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fewbits.density.values import MISSING
from fewbits.runtime.threads import blocks

if TYPE_CHECKING:
    from fewbits.density.vectors.base import VectorDensity

MOST_ENUMERATED = 1024
PROPOSALS, SWEEPS = 32, 4
CANDIDATE_VALUES = 2**21


def _pick(scores: np.ndarray, generator: Any) -> np.ndarray:
    """The best in each row or, given a generator, one drawn in proportion to exp(scores)."""
    return (scores if generator is None else scores + generator.gumbel(size=scores.shape)).argmax(axis=1)


def _enumerate(model: "VectorDensity", values: np.ndarray, rows: np.ndarray, gaps: np.ndarray, generator: Any) -> None:
    """Set values[rows[i], gaps[i]] by trying every way. All the rows' gaps take the same numbers of values."""
    sizes = model.n_values_[gaps[0]]
    ways = np.arange(sizes.prod())[:, None] // (sizes.cumprod() // sizes) % sizes
    for part in blocks(len(rows), max(1, CANDIDATE_VALUES // (len(ways) * values.shape[1]))):
        blanked = values[rows[part]]
        np.put_along_axis(blanked, gaps[part], MISSING, axis=1)
        new = np.r_[True, (blanked[1:] != blanked[:-1]).any(axis=1)]  # a row's draws share their scores
        candidates = blanked[new, None].repeat(len(ways), axis=1)
        np.put_along_axis(candidates, gaps[part][new, None], ways[None], axis=2)
        scores = model.log_probability(candidates.reshape(-1, values.shape[1])).reshape(-1, len(ways))
        values[rows[part, None], gaps[part]] = ways[_pick(scores[new.cumsum() - 1], generator)]


def _propose(model: "VectorDensity", values: np.ndarray, generator: np.random.Generator, likeliest: bool) -> np.ndarray:
    """One of several completions of each row, chosen by how well it accounts for the given values."""
    proposals = values.repeat(PROPOSALS, axis=0)
    scores = model.fill(proposals, generator, 0.5 if likeliest else 1.0)
    scores = model.log_probability(proposals) if likeliest else scores
    chosen = _pick(scores.reshape(-1, PROPOSALS), None if likeliest else generator)
    return proposals[np.arange(len(values)) * PROPOSALS + chosen]


def _revisit(model: "VectorDensity", values: np.ndarray, rows: np.ndarray, missing: np.ndarray, generator: Any) -> None:
    """Gibbs sampling; or, without a generator, a climb that ends when no one value can be bettered."""
    for _ in range(SWEEPS):
        before, (owners, columns) = values[rows], missing[rows].nonzero()
        ranks = np.arange(len(owners)) - owners.searchsorted(owners)
        turns = ranks * (model.n_values_.max() + 1) + model.n_values_[columns]
        order = np.argsort(turns, kind="stable")
        for turn in np.split(order, np.flatnonzero(np.diff(turns[order])) + 1):
            _enumerate(model, values, rows[owners[turn]], columns[turn, None], generator)
        if generator is None and not len(rows := rows[(values[rows] != before).any(axis=1)]):
            break


def impute_block(model: "VectorDensity", values: np.ndarray, generator: np.random.Generator, likeliest: bool) -> None:
    missing, chance = values == MISSING, None if likeliest else generator
    exact = missing @ np.log(model.n_values_) <= np.log(MOST_ENUMERATED + 0.5)
    alike: dict[tuple, list[int]] = {}
    for row in np.flatnonzero(exact & missing.any(axis=1)).tolist():
        alike.setdefault(tuple(model.n_values_[missing[row]].tolist()), []).append(row)
    for rows in map(np.array, alike.values()):
        _enumerate(model, values, rows, missing[rows].nonzero()[1].reshape(len(rows), -1), chance)
    if len(rows := np.flatnonzero(~exact)):
        for part in blocks(len(rows), max(1, model.walked_rows() // PROPOSALS)):
            values[rows[part]] = _propose(model, values[rows[part]], generator, likeliest)
        _revisit(model, values, rows, missing, chance)
