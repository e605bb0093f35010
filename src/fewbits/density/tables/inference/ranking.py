"""How much of an outlier a row is, and which cell makes it one.

A cell's *term*, in nats, is its surprise given the row's other cells, beyond what is usual there; plus the rarity of
any rule that it breaks, or a fixed amount if it misspells a category. A row has three signals:

1. Its terms: the worst in full and the others by a third. This sees one wrong cell.
2. Its total surprise. This sees many cells that are each a little unusual.
3. The distance of its numbers from other rows'. This sees numbers that are far out together, and so explain each other.

Each is scaled by its spread among sampled rows, and the score is a soft maximum of them. The cell that is named has the
largest term, once the distance has been shared out among the terms.
"""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp

from fewbits.density.calibration import p_values_among
from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.inference.block import Block
from fewbits.density.tables.inference.centres import log_distances, numeric_columns, standardised
from fewbits.density.tables.rules import Curve, Lookup, Order, Rule, n_choices
from fewbits.density.tables.schema import Schema

OTHERS_SHARE = 1 / 3
MIN_SPREADS = 0.5, 1.0, 0.2
MIN_SIDE_ROWS = 20
RULE_WEIGHT = 4
MISSPELLING = 25.0
REPAIR_MARGIN = 2.0  # nats by which a source's repair must gain, for it to take the blame from a rule's target
SUSPECT = 6.0  # nats, from which that is looked into
TIE_BREAK = 0.04  # so small that the least p-value of twenty rows stays below 0.05


@dataclass
class Ranking:
    """A missing cell counts as a usual one, so that it cannot hide an outlier."""

    baselines: np.ndarray  # see `_baselines`
    means: np.ndarray  # of each variable's surprise
    usual_terms: np.ndarray  # of each column
    centres: np.ndarray  # see `centres.group_means`
    scales: np.ndarray  # each signal's median; and its spread, from there to the ninth decile

    @classmethod
    def fit(cls, schema: Schema, centres: np.ndarray, sampled: np.ndarray, surprise: np.ndarray) -> Self:
        """`surprise` is `Block.usual_surprise`, of the `sampled` rows."""
        states = schema.expand(sampled)
        is_exact = _are_exact(schema, states)
        with warnings.catch_warnings(action="ignore"):  # a variable may be missing in every row
            baselines = _baselines(surprise, is_exact)
            means = np.nan_to_num(np.nanmean(surprise, axis=0), nan=SUSPECT)
            counted = np.where(schema.counted(states), surprise, np.nan)
            terms = np.where(np.isnan(sampled), np.nan, _excess(schema, counted, is_exact, baselines))
            usual_terms = np.nan_to_num(np.nanmean(terms, axis=0))
        self = cls(baselines, means, usual_terms, centres, np.empty(0))
        distances, _ = log_distances(standardised(schema, sampled), centres)
        middle, ninth_decile = np.quantile(self._signals(terms, counted, distances), [0.5, 0.9], axis=0)
        self.scales = np.stack([middle, np.maximum(ninth_decile - middle, MIN_SPREADS)])
        return self

    def check(self, schema: Schema) -> None:
        n_variables = len(schema.variables)
        of_centres = max(1, len(self.centres)), len(numeric_columns(schema))
        shapes = [(2, n_variables), (n_variables,), (len(schema.columns),), of_centres, (2, 3)]
        if [array.shape for array in vars(self).values()] != shapes:
            raise ValueError("ranking_ does not fit the columns")

    def _signals(self, terms: np.ndarray, surprise: np.ndarray, distances: np.ndarray) -> np.ndarray:
        terms = np.where(np.isnan(terms), self.usual_terms, terms)
        of_terms = (1 - OTHERS_SHARE) * terms.max(axis=1) + OTHERS_SHARE * terms.sum(axis=1)
        total = np.nan_to_num(surprise - self.means, posinf=1e30).sum(axis=1)
        return np.c_[of_terms, total, distances]

    def judge(self, block: Block, misspelt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's score, and each cell's term: NaN for a missing cell."""
        schema, values = block.schema, block.values
        surprise = block.leave_one_out_surprise()
        terms = _excess(schema, surprise, _are_exact(schema, block.states), self.baselines) + MISSPELLING * misspelt
        broken = [rule.broken(values.T) for rule in schema.rules]
        for rule, rows in zip(schema.rules, broken):
            terms[rows, rule.target] += RULE_WEIGHT * rule.surprise(values[rows].T)
        for rule, rows in zip(schema.rules, broken):
            _shift_blame(block, rule, rows, terms)
        terms[np.isnan(values)] = np.nan

        distances, shares = log_distances(standardised(schema, values), self.centres)
        middle, spread = self.scales
        worst, total, far = ((self._signals(terms, surprise, distances) - middle) / spread).T
        terms[:, list(numeric_columns(schema))] += spread[0] * far.clip(min=0)[:, None] * shares
        # A surprising cell is likelier to be wrong if it also takes its row far from the others.
        return logsumexp([worst + far / 2, total, far + np.log(2)], axis=0), terms


def _are_exact(schema: Schema, states: np.ndarray) -> np.ndarray:
    """Which of the (rows, variables) are categories or spikes."""
    exact = [
        np.isin(column, variable.codec.values) if isinstance(variable.codec, Numbers) else np.isfinite(column)
        for variable, column in zip(schema.variables, states.T)
    ]
    return np.stack(exact, axis=1)


def _baselines(surprise: np.ndarray, is_exact: np.ndarray) -> np.ndarray:
    """(2, variables): the usual surprise of exact values, and that of others.

    A refund of 29.60 is far less probable than none, only because there are so many amounts. So each side is measured
    against its own median, and counts besides by how rare that side is.
    """
    overall = np.nan_to_num(np.nanmedian(surprise, axis=0), nan=SUSPECT)
    known = np.isfinite(surprise)
    baselines = []
    for side in known & is_exact, known & ~is_exact:
        n_rows = side.sum(axis=0)
        medians = np.nanmedian(np.where(side, surprise, np.nan), axis=0)
        baselines.append(np.where(n_rows >= MIN_SIDE_ROWS, medians + np.log(n_rows / known.sum(axis=0)), overall))
    return np.array(baselines)


def _excess(schema: Schema, surprise: np.ndarray, is_exact: np.ndarray, baselines: np.ndarray) -> np.ndarray:
    """From (rows, variables) to (rows, columns)."""
    by_variable = np.nan_to_num(surprise - np.where(is_exact, *baselines), posinf=1e30).clip(min=0)
    excess = np.zeros((len(surprise), len(schema.columns)))
    for t, variable in enumerate(schema.variables):
        if variable.role != "pattern":
            excess[:, variable.column] += by_variable[:, t]
    return excess


def p_values_of(scores: np.ndarray, calibration: np.ndarray) -> np.ndarray:
    """`calibration` has the sorted negatives of ordinary rows' scores. If it is empty, the result is NaN."""
    if not len(calibration):
        return np.full(len(scores), np.nan)
    # A fraction of one rank is added, so that rows beyond all the held-out ones are still in order.
    fraction = np.arctan2(10, scores) / np.pi / (len(calibration) + 1)
    return np.minimum(p_values_among(calibration, -scores) + fraction * TIE_BREAK, 1)


def worst_columns(terms: np.ndarray) -> np.ndarray:
    """The column with the largest term in each row, or −1 where all are missing."""
    return np.where(np.isnan(terms).all(axis=1), -1, np.nan_to_num(terms, nan=-1).argmax(axis=1))


def _gain_in_other_rules(block: Block, rule: Rule, c: int, repaired: np.ndarray) -> np.ndarray:
    """In nats, for those that a repair of column c mends, less those that it breaks: one slip is likelier than two."""
    gains = np.zeros(len(repaired))
    for other in block.schema.rules_with[c]:
        if other is not rule:
            gains += other.rarity * (other.broken(block.values.T).astype(int) - other.broken(repaired.T))
    return gains


def _gain_from_repair(block: Block, rule: Rule, source: int) -> np.ndarray:
    """In nats. A repair must mend the rule."""
    repaired, gains = block.repair(source)
    return np.where(rule.broken(repaired.T), -np.inf, gains + _gain_in_other_rules(block, rule, source, repaired))


def _support_for_target(block: Block, rule: Rule) -> np.ndarray:
    """In nats: what it costs that no new value of the target mends this rule and keeps the others."""
    repaired, _ = block.repair(rule.target)
    cost = rule.rarity * rule.broken(repaired.T) - _gain_in_other_rules(block, rule, rule.target, repaired)
    return cost.clip(min=0)


def _evidence_against(block: Block, c: int) -> np.ndarray:
    """log p of each row, if column c holds any value of its range at random and the other cells are right."""
    column, values = block.schema.columns[c], block.values.copy()
    assert isinstance(column, Numbers)
    values[:, c] = np.nan
    of_others = np.nansum(Block(block.schema, block.network, values).chain_surprise(), axis=1)
    return -of_others - np.log1p((column.high - column.low) / column.step)


def _likeliest_culprits(suspects: Block, rule: Rule) -> np.ndarray:
    """Any of a rule's cells could be the wrong one. It is the target, unless a source is far likelier once repaired."""
    if isinstance(rule, Curve):  # its target is only the member that a polynomial fits best
        return np.array(rule.members)[np.argmax([_evidence_against(suspects, c) for c in rule.members], axis=0)]
    gains = np.stack([_gain_from_repair(suspects, rule, c) for c in rule.sources], axis=1)
    gains += _support_for_target(suspects, rule)[:, None]
    if isinstance(rule, Lookup):  # a slip is less likely to hit on one of many values than on one of few
        *of_keys, of_target = (n_choices(suspects.schema.columns[c]) for c in rule.members)
        gains -= np.log(np.array(of_keys) / of_target).clip(min=0)
    return np.where(gains.max(axis=1) > REPAIR_MARGIN, np.array(rule.sources)[gains.argmax(axis=1)], rule.target)


def _shift_blame(block: Block, rule: Rule, broken: np.ndarray, terms: np.ndarray) -> None:
    known = np.isfinite(block.values[:, rule.members]).all(axis=1)
    has_rare_duration = isinstance(rule, Order) and terms[:, rule.target] > SUSPECT
    rows = np.flatnonzero(known & (broken | has_rare_duration))
    if not len(rows):
        return
    culprits = _likeliest_culprits(Block(block.schema, block.network, block.values[rows]), rule)
    rows, culprits = rows[culprits != rule.target], culprits[culprits != rule.target]
    terms[rows, culprits] += terms[rows, rule.target]
    terms[rows, rule.target] = 0
