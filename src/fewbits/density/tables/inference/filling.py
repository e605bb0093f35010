"""Filling missing cells within the rules.

An early choice can leave a later cell no good value, as when the parts outgrow a known total. Those rows are sampled
again, and for any that are still faulty the solutions are searched for.
"""

import numpy as np

from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.inference.block import Block, Sampler
from fewbits.density.tables.inference.conditionals import Candidates
from fewbits.density.tables.inference.search import MAX_SOLUTIONS, solutions
from fewbits.density.tables.network import TableNetwork
from fewbits.density.tables.rules import Formula
from fewbits.density.tables.schema import Schema
from fewbits.runtime.threads import blocks

RETRIES = 8
SEARCHED_ROWS = 64  # at a time
NEW_VALUE, OUT_OF_RANGE, BROKEN = 1, 2, 3  # the worse fault is the greater


def _faults(schema: Schema, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Each row's worst fault among its filled cells, or 0."""
    filled, faults = np.isnan(before), np.zeros(len(before), int)
    for rule in schema.rules:
        faults = np.maximum(faults, BROKEN * (rule.broken(after.T) & filled[:, rule.members].any(axis=1)))
        for c in rule.members:
            if not isinstance(column := schema.columns[c], Numbers):
                continue
            follows_from_known = (c == rule.target) & ~filled[:, rule.sources].any(axis=1)
            is_out = filled[:, c] & ~column.in_range(after[:, c]) & ~follows_from_known
            faults = np.maximum(faults, OUT_OF_RANGE * is_out)
            if isinstance(rule, Formula):
                is_bound = filled[:, c] & ~filled[:, rule.target]
                faults = np.maximum(faults, NEW_VALUE * (is_bound & ~column.could_hold(after[:, c])))
    return faults


def _solved(schema: Schema, network: TableNetwork, values: np.ndarray, sampler: Sampler | None) -> np.ndarray:
    """Each row's likeliest solution, or a sampled one. A row that has none is unchanged."""
    generator = sampler.generator if sampler else np.random.default_rng(0)
    trials = np.repeat(values[:, None], MAX_SOLUTIONS, axis=1)
    log_weights = np.full(trials.shape[:2], -1e30)
    searched: dict[bytes, np.ndarray] = {}  # rows that are sampled round given cells are all alike
    for r, row in enumerate(values):
        if row.tobytes() not in searched:
            searched[row.tobytes()] = solutions(schema, row, generator)
        found = searched[row.tobytes()]
        trials[r, : len(found)], log_weights[r, : len(found)] = found, 0
    if (is_found := log_weights == 0).any():
        log_weights[is_found] = -np.nansum(Block(schema, network, trials[is_found]).chain_surprise(), axis=1)
    numbers = Candidates(np.indices(log_weights.shape)[1], log_weights, True)
    chosen = numbers.sample(generator, sampler.temperature) if sampler else numbers.mode()
    return trials[np.arange(len(values)), chosen]


def fill(
    schema: Schema, network: TableNetwork, values: np.ndarray, sampler: Sampler | None, leave_gaps: bool = False
) -> np.ndarray:
    """The values, with those that are missing sampled or, with no sampler, at their best.

    With `leave_gaps`, cells stay missing as they do in the data.
    """
    result, faults = values.copy(), np.full(len(values), BROKEN + 1)

    def attempt(rows: np.ndarray, start: np.ndarray, sampler: Sampler | None) -> None:
        block = Block(schema, network, start)
        gaps = block.sample_patterns(sampler) if sampler and leave_gaps and schema.missing else None
        filled = block.fill_with_samples(sampler, gaps) if sampler else block.fill_with_best()
        new_faults = _faults(schema, values[rows], filled)
        is_better = new_faults < faults[rows]
        result[rows[is_better]] = (filled if gaps is None else np.where(gaps, np.nan, filled))[is_better]
        faults[rows[is_better]] = new_faults[is_better]

    attempt(np.arange(len(values)), values, sampler)
    retrying = sampler or Sampler(np.random.default_rng(0), temperature=0.7)
    for _ in range(RETRIES):
        if len(rows := np.flatnonzero(faults)):
            attempt(rows, values[rows], retrying)
    if len(rows := np.flatnonzero(faults)):
        starts = [_solved(schema, network, values[rows[part]], sampler) for part in blocks(len(rows), SEARCHED_ROWS)]
        attempt(rows, np.concatenate(starts), sampler)

    # No fill keeps the rules in the rows that are left. A broken sum is then better than a negative fee.
    for c, column in enumerate(schema.columns):
        if isinstance(column, Numbers) and column.kind != "date" and column.low >= 0:
            result[(faults > 0) & np.isnan(values[:, c]) & (result[:, c] < 0), c] = column.low
    return result
