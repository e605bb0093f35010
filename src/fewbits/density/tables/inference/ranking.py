"""How much of an outlier a row is. Each cell has a term, in nats, and the largest names the cell.

A cell counts by
1. its surprise given the row's other cells, beyond its column's median surprise;
2. the rarity of a rule that it breaks, or a fixed amount if it misspells a category;
3. its share of the row's distance from sampled rows. This sees numbers that are far out together, and so explain
   one another.

The worst cell counts in full and the others by a third, so that one wrong cell outranks many slightly unusual ones.
"""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from fewbits.density.calibration import p_values_among
from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.inference.block import Block
from fewbits.density.tables.rules import Equation, Formula, Lookup, Rule, n_choices
from fewbits.density.tables.schema import Schema

GROUPS = 3  # of the reference rows; the nearest of each group stand in for the three nearest of all
WORST_SHARE = 2 / 3
DISTANCE_WEIGHT = 0.7  # of the spread of the surprises
RULE_WEIGHT = 4
MISSPELLING = 25.0
REPAIR_MARGIN = 2.0  # nats by which a source's repair must gain, for it to take the blame from a rule's target
SUSPECT = 6.0  # nats, from which that is looked into
MIN_SQUARED_DISTANCE = 0.01
TIE_BREAK = 0.04  # so small that the least p-value of twenty rows stays below 0.05


def standardised(schema: Schema, values: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The numbers of the numeric columns, and those columns in standard deviations. Codes such as 9999 are missing."""
    numeric = {c: column for c, column in enumerate(schema.columns) if isinstance(column, Numbers)}
    points = np.empty((len(values), len(numeric)), np.float32)
    for i, (c, column) in enumerate(numeric.items()):
        amounts = np.where(np.isin(values[:, c], column.codes_apart), np.nan, values[:, c])
        points[:, i] = ((amounts - column.warp[0]) / column.deviation).clip(-1e6, 1e6)
    return list(numeric), points


def _combined(terms: np.ndarray) -> np.ndarray:
    return WORST_SHARE * terms.max(axis=1) + (1 - WORST_SHARE) * terms.sum(axis=1)


def _spread(scores: np.ndarray) -> float:
    return float(np.diff(np.quantile(scores, [0.5, 0.9]))[0])


@dataclass
class Ranking:
    """Scaled to rows that the model sampled, so it holds nothing of the training rows."""

    medians: np.ndarray  # of each variable's surprise
    usual: np.ndarray  # each column's mean excess; a missing cell counts as that, so that it cannot hide an outlier
    reference: np.ndarray  # standardised rows
    distance_scale: np.ndarray  # the median log squared distance, and the nats that one more unit of it counts for

    @classmethod
    def fit(cls, schema: Schema, reference: np.ndarray, sampled: np.ndarray, surprise: np.ndarray) -> Self:
        """`reference` rows have no missing cells. The `sampled` ones do, and `surprise` is their usual one."""
        with warnings.catch_warnings(action="ignore"):  # a variable may be missing in every row
            medians = np.nanmedian(surprise, axis=0)
            for t in np.flatnonzero(np.isnan(medians)):
                medians[t] = SUSPECT
            points = np.nan_to_num(standardised(schema, reference)[1])
            self = cls(medians, np.zeros(len(schema.columns)), points, np.zeros(2))
            excess = self._excess(schema, surprise)
            self.usual = np.nan_to_num(np.nanmean(np.where(np.isnan(sampled), np.nan, excess), axis=0))
        numeric, points = standardised(schema, sampled)
        if numeric:
            log_distances = self._log_distances(points)[0]
            weight = DISTANCE_WEIGHT * _spread(_combined(excess[:, numeric])) / max(_spread(log_distances), 0.2)
            self.distance_scale = np.array([np.median(log_distances), weight])
        return self

    def check(self, schema: Schema) -> None:
        n_numeric = sum(isinstance(column, Numbers) for column in schema.columns)
        n_reference = GROUPS * max(1, len(self.reference) // GROUPS)
        shapes = [(len(schema.variables),), (len(schema.columns),), (n_reference, n_numeric), (2,)]
        if [array.shape for array in vars(self).values()] != shapes:
            raise ValueError("ranking_ does not fit the columns")

    def _excess(self, schema: Schema, surprise: np.ndarray) -> np.ndarray:
        by_variable = np.nan_to_num(surprise - self.medians, posinf=1e30).clip(min=0)
        excess = np.zeros((len(surprise), len(schema.columns)))
        for t, variable in enumerate(schema.variables):
            if variable.role != "pattern":
                excess[:, variable.column] += by_variable[:, t]
        return excess

    def _log_distances(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log of the mean squared distance to the nearest reference rows, and each column's share of that."""
        known, points = np.isfinite(points), np.nan_to_num(points)
        queries = torch.tensor(np.c_[known, -2 * points])
        keys = torch.tensor(np.c_[self.reference**2, self.reference])
        group_size = len(keys) // GROUPS
        products = (queries @ keys.T).numpy().reshape(len(points), GROUPS, group_size)
        nearest = products.argmin(axis=2) + group_size * np.arange(GROUPS)
        squares = np.mean((points[:, None] - self.reference[nearest]) ** 2, axis=1, dtype=float) * known
        totals = squares.sum(axis=1)
        scaled_up = totals * known.shape[1] / known.sum(axis=1).clip(min=1)
        return np.log(scaled_up + MIN_SQUARED_DISTANCE), squares / (totals[:, None] + 1e-30)

    def judge(self, block: Block, misspelt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's score, and each cell's part in it: NaN for a missing cell."""
        schema, values = block.schema, block.values
        terms = self._excess(schema, block.leave_one_out_surprise()) + MISSPELLING * misspelt
        broken = [rule.broken(values.T) for rule in schema.rules]
        for rule, rows in zip(schema.rules, broken):
            terms[rows, rule.target] += RULE_WEIGHT * rule.rarity
        for rule, rows in zip(schema.rules, broken):
            _shift_blame(block, rule, rows, terms)

        missing = np.isnan(values)
        scores = _combined(np.where(missing, self.usual, terms))
        numeric, points = standardised(schema, values)
        if numeric:
            log_distances, shares = self._log_distances(points)
            median, weight = self.distance_scale
            by_distance = weight * (log_distances - median) * np.isfinite(points).any(axis=1)
            scores += by_distance
            terms[:, numeric] += by_distance.clip(min=0)[:, None] * shares / (1 - WORST_SHARE)
        return scores, np.where(missing, np.nan, terms)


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


def _shift_blame(block: Block, rule: Rule, broken: np.ndarray, terms: np.ndarray) -> None:
    """Any of a rule's cells could be the wrong one. It is the target, unless a source is far likelier once repaired."""
    known = np.isfinite(block.values[:, rule.members]).all(axis=1)
    has_odd_remainder = isinstance(rule, Equation) and not isinstance(rule, Formula) and terms[:, rule.target] > SUSPECT
    rows = np.flatnonzero(known & (broken | has_odd_remainder))
    if not len(rows):
        return
    suspects = Block(block.schema, block.network, block.values[rows])
    gains = np.stack([suspects.gain_from_repair(c) for c in rule.sources], axis=1)
    if isinstance(rule, Lookup):  # a slip is less likely to hit on one of many values than on one of few
        key, target = (block.schema.columns[c] for c in rule.members)
        gains -= max(0, np.log(n_choices(key) / n_choices(target)))
    for i, c in enumerate(rule.sources):  # one cell that breaks two rules is likelier than two cells
        others = [other for other in block.schema.rules_with[c] if other is not rule]
        gains[:, i] += sum(other.rarity * other.broken(suspects.values.T) for other in others)
    shifted = gains.max(axis=1) > REPAIR_MARGIN
    rows, culprits = rows[shifted], np.array(rule.sources)[gains.argmax(axis=1)[shifted]]
    terms[rows, culprits] += terms[rows, rule.target]
    terms[rows, rule.target] = 0
