"""Filling a row's missing cells so that its formulas hold exactly.

Given a total, only a few products, quantities and fees add up to it, and one cell at a time seldom finds them. So:

1. Start from the row, and take the formulas that lead to a known result.
2. Where a rule lacks only one cell, solve for it. Otherwise try each value of the cell that has the fewest.
3. Drop the trials that break a rule or leave a column's range, and go back to 2.
"""

import numpy as np

from fewbits.density.tables.data.categories import Categories
from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.rules import Formula, Lookup
from fewbits.density.tables.schema import Schema

TRIAL_CELLS = 2**18  # trials times columns; beyond that, trials are drawn at random
MAX_SOLUTIONS = 32


def _binding_formulas(schema: Schema, row: np.ndarray) -> list[Formula]:
    """Those whose result is known, or is a missing source of another such."""
    is_bound, formulas = np.isfinite(row), []
    for c in reversed(schema.order):
        if isinstance(rule := schema.rule_for.get(c), Formula) and is_bound[c]:
            formulas.append(rule)
            is_bound[rule.sources] = True
    return [formula for formula in formulas if np.isnan(row[formula.members]).any()]


def _options(column: Categories | Numbers, most: int) -> np.ndarray:
    if isinstance(column, Categories):
        return np.arange(len(column.values), dtype=float)
    if column.only_spikes:
        return np.array(column.values)
    n_steps = round((column.high - column.low) / (column.multiple or column.grain))
    return np.union1d(column.rounded(np.linspace(column.low, column.high, min(n_steps + 1, most))), column.values)


def _branched(trials: np.ndarray, c: int, options: np.ndarray, most: int, generator: np.random.Generator) -> np.ndarray:
    """Each trial with each of its (trials, options) values in column c."""
    options = np.broadcast_to(options, (len(trials), options.shape[-1]))
    chosen = generator.choice(options.size, min(options.size, most), replace=False)
    parents, places = np.unravel_index(chosen, options.shape)
    trials = trials[parents]
    trials[:, c] = options[parents, places]
    return trials


def _next_cell(schema: Schema, formulas: list[Formula], trials: np.ndarray, most: int) -> tuple[int, np.ndarray] | None:
    """A missing column, and the values to try in it. The same columns are missing in every trial."""
    missing = np.isnan(trials[0])
    cells = trials.T[:, :, None]
    unknown = sorted({c for formula in formulas for c in formula.members if missing[c]})
    for c in unknown:
        if isinstance(rule := schema.rule_for.get(c), Lookup):
            for key in rule.sources:
                if missing[key]:
                    return key, _options(schema.columns[key], most)
            if np.isfinite(decided := rule.decided(cells)).any():
                return c, decided
    for formula in formulas:
        if len(lacking := [c for c in formula.members if missing[c]]) == 1:
            column = schema.columns[lacking[0]]
            assert isinstance(column, Numbers)
            return lacking[0], column.to_grain(formula.solve(lacking[0], cells, np.array([formula.amounts])))
    options = [(c, _options(schema.columns[c], most)) for c in unknown]
    return min(options, key=lambda entry: len(entry[1]), default=None)


def solutions(schema: Schema, row: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Some copies of the row, or none, in which the cells that its formulas bind are filled."""
    formulas, trials = _binding_formulas(schema, row), row[None]
    if not formulas:
        return trials[:0]
    most = max(MAX_SOLUTIONS, TRIAL_CELLS // len(row))
    while len(trials) and (step := _next_cell(schema, formulas, trials, most)):
        c, options = step
        trials = _branched(trials, c, options, most, generator)
        column = schema.columns[c]
        is_good = column.could_hold(trials[:, c]) if isinstance(column, Numbers) else np.ones(len(trials), bool)
        for rule in schema.rules_with[c]:
            is_good &= ~rule.broken(trials.T)
        trials = trials[is_good]
    return trials[:MAX_SOLUTIONS]
