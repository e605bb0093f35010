"""Finding sums and products.

For each column of numbers, grow the sum of others that leaves the narrowest remainder. Keep it if that remainder is one
of a few amounts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy.stats import entropy

from fewbits.density.tables.data.frames import Column
from fewbits.density.tables.data.identifiers import MIN_PEOPLE, count_people
from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.data.scales import NEARLY_ALL
from fewbits.density.tables.discovery.base import (
    MAX_TARGETS,
    MIN_ROWS,
    NEARBY,
    PAIRED,
    amount_columns,
    can_join,
    nearest_columns,
)
from fewbits.density.tables.rules import Formula

SEARCHED_ROWS = 400
MAX_TERMS, MAX_AMOUNTS = 16, 16
UNITS = np.array([7, 10, 12, 24, 60, 100, 1000, 3600])  # days in a week, and so on
Terms = dict[int, int]  # a source and its sign, as in `Formula`


def _spreads(remainders: np.ndarray) -> np.ndarray:
    """Each row's mean distance from its median, with the outermost 2 % left out, since some rows are wrong."""
    ordered = np.sort(remainders, axis=1)  # NaN goes last
    n_known = np.isfinite(ordered).sum(axis=1, keepdims=True)
    distances = np.sort(np.abs(ordered - np.take_along_axis(ordered, np.maximum(n_known - 1, 0) // 2, 1)), axis=1)
    n_kept = (0.98 * n_known).astype(int)
    totals = np.where(np.arange(ordered.shape[1]) < n_kept, distances, 0).sum(axis=1)
    return np.where(n_known[:, 0] >= MIN_ROWS, totals / np.maximum(n_kept[:, 0], 1), np.inf)


def _grown(terms: Terms, remainder: np.ndarray, table: np.ndarray, others: Sequence[int]) -> Iterator[Terms]:
    """The terms, and then one more at a time for as long as each narrows the remainder."""
    spread = _spreads(remainder[None])[0]
    yield terms
    while len(terms) < MAX_TERMS and (unused := [c for c in others if c not in terms]):
        trials = np.r_[remainder - table[unused], remainder + table[unused]]
        spreads = _spreads(trials)
        best = int(spreads.argmin())
        if not spreads[best] < 0.98 * spread:
            return
        is_subtracted, position = divmod(best, len(unused))
        terms = terms | {unused[position]: -1 if is_subtracted else 1}
        remainder, spread = trials[best], spreads[best]
        yield terms


def _proposals(target: int, table: np.ndarray, amounts: Sequence[int]) -> Iterator[Terms]:
    """From nothing, from the best multiple, and from the best pairs: a difference is often far from each term alone."""
    others, nearest = nearest_columns(target, amounts, NEARBY), nearest_columns(target, amounts, PAIRED)
    yield from _grown({}, table[target], table, others)
    if not nearest:
        return
    remainders = np.concatenate(table[target] - table[nearest, None] * UNITS[:, None])
    best = int(_spreads(remainders).argmin())
    position, unit = divmod(best, len(UNITS))
    yield from _grown({nearest[position]: int(UNITS[unit])}, remainders[best], table, others)
    pairs = list(combinations(nearest, 2))
    if not pairs:
        return
    first, second = table[np.array(pairs).T]
    for signs, terms in ((1, -1), first - second), ((-1, 1), second - first), ((0, 0), first * second):
        remainders = table[target] - terms
        best = int(_spreads(remainders).argmin())
        yield from _grown(dict(zip(pairs[best], signs)), remainders[best], table, others)


def _entropy(values: np.ndarray) -> float:
    return float(entropy(np.unique(values, return_counts=True)[1]))


def _checked(formula: Formula, table: np.ndarray, people: np.ndarray) -> tuple[float, Formula] | None:
    """The formula with its amounts, and the entropy of its remainder; or None if it does not hold."""
    remainder = formula.remainder(table)
    known = np.isfinite(remainder)
    n_rows = int(known.sum())
    distinct, codes, counts = np.unique(remainder[known], return_inverse=True, return_counts=True)
    common = np.argsort(-counts, kind="stable")[:MAX_AMOUNTS]
    common = common[counts[common] >= max(3 if n_rows < 500 else 5, 0.001 * n_rows)]
    if n_rows < MIN_ROWS or counts[common].sum() < NEARLY_ALL * n_rows:
        return None
    common = common[count_people(codes, len(distinct), people[:, known])[common] >= MIN_PEOPLE]
    if not len(common):
        return None
    if counts[common[0]] >= NEARLY_ALL * n_rows:  # beside one exact amount, a few repeats are repeated mistakes
        common = common[counts[common] >= 0.02 * n_rows]
    # Small counts always leave few remainders, so a formula must also explain most of its target.
    uncertainty, before = float(entropy(counts)), _entropy(table[formula.target, known])
    is_exact = len(common) == 1 and before > 1 and uncertainty < 0.2 * before
    if not is_exact and (uncertainty > 0.5 * before or before - uncertainty < 2):
        return None
    formula = replace(formula, amounts=distinct[common].tolist(), n_rows=n_rows)
    broken = formula.broken(table)
    # A term that is nearly always zero spoils few rows, so it must be borne out where it is not.
    terms = [table[c] for c in formula.sources if c not in formula.factors]
    terms += [table[formula.factors].prod(axis=0)] if formula.factors else []
    if any(np.sum(broken & (term != 0)) >= np.sum(known & (term != 0)) / 2 for term in terms):
        return None
    return uncertainty, replace(formula, holds=1 - float(broken.sum()) / n_rows)


def _decimals(columns: Sequence[Numbers], target: Numbers, has_product: bool) -> int:
    """Floats keep about twelve digits through a sum."""
    size = max(max(abs(column.low), abs(column.high)) for column in (*columns, target))
    written = target.decimals if has_product else max(column.decimals for column in (*columns, target))
    return min(written, max(0, 11 - int(np.log10(size + 1e-300))))


def _with_rare_terms(formula: Formula, table: np.ndarray, others: Sequence[int]) -> Formula:
    """A fee that is nearly always zero hardly narrows the remainder, but it mends the rows that have one."""
    for c in (c for c in others if c not in formula.members and np.mean(table[c] == 0) >= NEARLY_ALL):
        broken = formula.broken(table)
        for sign in 1, -1:
            longer = replace(formula, sources=[*formula.sources, c], signs=[*formula.signs, sign])
            still_broken = longer.broken(table)
            n_mended = np.sum(broken & ~still_broken & np.isfinite(table[c]))
            if n_mended >= max(2, np.sum(np.abs(table[c]) > 0) / 2):
                formula = replace(longer, holds=1 - float(still_broken.sum()) / formula.n_rows)
                break
    return formula


def _is_too_coarse(formula: Formula, numbers: dict[int, Numbers]) -> bool:
    """A round loan is its balance plus what was repaid, but two sampled amounts would not add up to a round one."""
    target = numbers[formula.target]
    added = [(numbers[c], sign) for c, sign in zip(formula.sources, formula.signs) if sign]
    return any(abs(sign) * (term.multiple or term.grain) < (target.multiple or target.grain) for term, sign in added)


def find_formulas(columns: Sequence[Column], table: np.ndarray, people: np.ndarray) -> list[Formula]:
    """Independent of one another; where one equation has several forms, one with a fine target and few minus signs."""
    numbers = amount_columns(columns)
    searched = table[:, np.argsort(np.isnan(table[list(numbers)]).sum(axis=0), kind="stable")[:SEARCHED_ROWS]]
    formulas: list[Formula] = []
    for target in list(numbers)[-MAX_TARGETS:]:
        valid = []
        for terms in {tuple(sorted(terms.items())) for terms in _proposals(target, searched, list(numbers))} - {()}:
            sources, signs = map(list, zip(*terms))
            decimals = _decimals([numbers[c] for c in sources], numbers[target], 0 in signs)
            if checked := _checked(Formula(target, sources, signs, decimals), table, people):
                valid.append((checked[0] + 0.02 * len(terms), terms, checked[1]))
        # One with a product, and one without.
        best = {bool(formula.factors): formula for *_, formula in sorted(valid, key=lambda v: v[:2], reverse=True)}
        others = nearest_columns(target, list(numbers), NEARBY)
        formulas += [_with_rare_terms(formula, table, others) for formula in best.values()]
    # A product has one form only, so it has the first choice of a target.
    formulas.sort(key=lambda f: (_is_too_coarse(f, numbers), f.signs.count(-1), -f.target))
    formulas.sort(key=lambda f: (len(f.amounts) > 1, not f.factors))

    independent: list[Formula] = []
    for formula in formulas:
        if not can_join(formula, independent):
            continue
        equations = [_coefficients(other) for other in (*independent, formula)]
        terms_used = list({term for equation in equations for term in equation})
        matrix = [[equation.get(term, 0) for term in terms_used] for equation in equations]
        if np.linalg.matrix_rank(matrix) == len(equations):
            independent.append(formula)
    return independent


def _coefficients(formula: Formula) -> dict[tuple[int, ...], int]:
    """A product counts as a term of its own."""
    coefficients: dict[tuple[int, ...], int] = {(c,): sign for c, sign in zip(formula.sources, formula.signs) if sign}
    return coefficients | {(formula.target,): -1} | ({tuple(formula.factors): 1} if formula.factors else {})
