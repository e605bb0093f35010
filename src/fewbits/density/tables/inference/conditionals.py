"""The distribution of one cell in each of some rows, as weighted candidates.

The network gives each variable's conditional. Where a rule's other cells are known, the candidates come through the
rule: a missing tip is the total less the other parts less each likely remainder.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit, log_softmax, logit, softmax
from torch import Tensor

from fewbits.density.tables.data.categories import Categories
from fewbits.density.tables.data.numbers import DAY, Numbers
from fewbits.density.tables.inference.mending import mended
from fewbits.density.tables.network import TableNetwork
from fewbits.density.tables.rules import ByColumn, Curve, Equation, Formula, Lookup, Rule
from fewbits.density.tables.schema import Schema
from fewbits.training.devices import to_device

QUANTILES = (np.arange(16) + 0.5) / 16
BREAKS_A_RULE, OUT_OF_RANGE = 30.0, 15.0  # nats; finite, so that a row with no good candidate still has a best one
MENDED = 5.0  # nats by which a candidate that had to be moved gives way to one that kept the rules


@dataclass
class Candidates:
    """`points` and `log_weights` are (rows, candidates). Where they are `discrete`, a value between two is none."""

    points: np.ndarray
    log_weights: np.ndarray
    discrete: bool

    def _at(self, chosen: np.ndarray) -> np.ndarray:
        return self.points[np.arange(len(chosen)), chosen]

    def weights(self) -> np.ndarray:
        return softmax(self.log_weights, axis=1)

    def mode(self) -> np.ndarray:
        return self._at(self.log_weights.argmax(axis=1))

    def sample(self, generator: np.random.Generator, temperature: float) -> np.ndarray:
        gaps = self.log_weights - self.log_weights.max(axis=1, keepdims=True)
        cumulative = np.exp(gaps / max(temperature, 1e-100)).cumsum(axis=1)
        thresholds = generator.random((len(gaps), 1)) * cumulative[:, -1:]
        return self._at(np.sum(cumulative[:, :-1] <= thresholds, axis=1))

    def median(self) -> np.ndarray:
        if self.discrete:
            return self.mode()
        return np.quantile(self.points, 0.5, axis=1, weights=self.weights(), method="inverted_cdf")

    def mean(self, codes_apart: list[float]) -> np.ndarray:
        """Codes such as 9999-12-31 are no amounts, so they are chosen whole or left out."""
        weights = self.weights()
        is_code = np.isin(self.points, codes_apart)
        amounts = np.where(is_code, 0, weights)
        share = amounts.sum(axis=1)
        likeliest_code = self._at(np.where(is_code, weights, 0).argmax(axis=1))
        return np.where(share >= 0.5, np.sum(amounts * self.points, axis=1) / share.clip(min=0.5), likeliest_code)


class Conditionals:
    """Of some rows, from the network's `hidden` state for each.

    A mixture component stands for its `quantiles`: one at random in each row to sample, or a grid for all.
    """

    def __init__(
        self, schema: Schema, network: TableNetwork, hidden: Tensor, quantiles: np.ndarray = QUANTILES
    ) -> None:
        self.schema, self.network, self.hidden = schema, network, hidden
        self.quantiles = np.broadcast_to(quantiles, (len(hidden), quantiles.shape[-1]))

    def _outputs(self, t: int, rows: np.ndarray) -> Tensor:
        hidden = self.hidden if len(rows) == len(self.hidden) else self.hidden[torch.from_numpy(rows)]
        return self.network.outputs(hidden, t)

    def of_variable(self, t: int, rows: np.ndarray, exact_only: bool = False) -> Candidates:
        """Rare categories, and numbers outside the known range, are left out."""
        codec = self.schema.variables[t].codec
        parts = self.network.layout(t).parts(self._outputs(t, rows))
        logits, means, log_precisions = (part.flatten(0, -2).T.cpu().numpy().astype(float) for part in parts)
        n_exact = len(codec.values)
        if isinstance(codec, Categories):
            units = np.arange(n_exact, dtype=float) if n_exact else np.array([np.nan])
            return Candidates(np.tile(units, (len(rows), 1)), log_softmax(logits[:, : len(units)], axis=1), True)
        spikes = np.tile(codec.values, (len(rows), 1))
        if exact_only:
            return Candidates(spikes, log_softmax(logits[:, :n_exact], axis=1), True)
        means, scales = means[:, :, None], np.exp(-log_precisions)[:, :, None]
        low, high = (expit((end - means) / scales) for end in codec.ends)
        quantiles = self.quantiles[rows, None]
        points = codec.at(means + scales * logit(low + (high - low) * quantiles)).reshape(len(rows), -1)
        n_each = quantiles.shape[-1]
        log_weights = np.c_[logits[:, :n_exact], logits[:, n_exact:].repeat(n_each, axis=1) - np.log(n_each)]
        points = points if codec.period else codec.rounded(points)
        return Candidates(np.c_[spikes, points], log_softmax(log_weights, axis=1), False)

    def log_probability(self, t: int, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Of (rows, candidates) values of variable t."""
        outputs, layout, codec = self._outputs(t, rows), self.network.layout(t), self.schema.variables[t].codec
        cells = [to_device(codec.encode(column), outputs.device)[:, None] for column in points.T]
        return -torch.cat([layout.surprise(outputs, cell) for cell in cells]).T.cpu().numpy().astype(float)

    def _through(self, rule: Rule, c: int, rows: np.ndarray, cells: dict[int, np.ndarray]) -> Candidates:
        if isinstance(rule, Lookup):
            return Candidates(rule.decided(cells), np.zeros((len(rows), 1)), True)
        column = self.schema.columns[c]
        assert isinstance(column, Numbers)
        if isinstance(rule, Curve):
            decided = rule.decided(cells)
            miss = (rule.miss * rule.unit(decided) - column.grain / 2).clip(min=0)  # rounding adds the rest
            scale = miss / logit(0.95)
            points = column.to_grain(decided + scale * logit(self.quantiles[rows].clip(1e-4, 1 - 1e-4)))
            return Candidates(points, np.zeros_like(points), False)
        assert isinstance(rule, Equation)
        remainders = self.of_variable(self.schema.index["remainder", rule.target], rows, isinstance(rule, Formula))
        points = column.to_grain(rule.solve(c, cells, remainders.points))
        log_weights = remainders.log_weights
        if c != rule.target:
            log_weights = log_weights - OUT_OF_RANGE * ~column.in_range(points)
            if isinstance(rule, Formula):
                log_weights += self.log_probability(self.schema.index["cell", c], rows, points)
        unsolved = np.isnan(points)
        points = np.where(unsolved, column.low, points)
        return Candidates(points, np.where(unsolved, -1e30, log_weights), remainders.discrete)

    def of_column(self, c: int, values: np.ndarray, calendar: np.ndarray) -> Iterator[tuple[np.ndarray, Candidates]]:
        """For groups of the rows in turn, their numbers and their candidates.

        `calendar` is each row's time into the column's period, where the column is a date that has one.
        """
        column, rules = self.schema.columns[c], self.schema.rules_with[c]
        remaining = np.ones(len(values), bool)
        for rule in *sorted(rules, key=_n_outcomes), None:
            rows = np.flatnonzero(remaining & solves(rule, c, values) if rule else remaining)
            if not len(rows):
                continue
            remaining[rows] = False
            cells = {member: values[rows, member, None] for other in rules for member in other.members}
            if rule:
                candidates = self._through(rule, c, rows, cells)
            else:
                candidates = self.of_variable(self.schema.index["cell", c], rows)
                if isinstance(column, Numbers) and column.period:
                    free = candidates.points[:, len(column.values) :]
                    free[:] = on_calendar(column, free, calendar[rows, None])
                points = mended(self.schema, c, values[rows], candidates.points)
                candidates.log_weights -= MENDED * (points != candidates.points)
                candidates.points = points
            for other in rules:
                candidates.log_weights -= BREAKS_A_RULE * other.broken(cells | {c: candidates.points})
            yield rows, candidates


def _n_outcomes(rule: Rule) -> float:
    """The surest rule is tried first."""
    return len(rule.amounts) if isinstance(rule, Formula) else 0 if isinstance(rule, Lookup) else np.inf


def solves(rule: Rule, c: int, values: np.ndarray) -> np.ndarray:
    """In which rows the rule's other cells give column c, up to a remainder."""
    if isinstance(rule, Equation):
        return np.isfinite(rule.solve(c, values.T, np.zeros(len(values))))
    assert isinstance(rule, Lookup | Curve)
    return np.isfinite(rule.decided(values.T)) if c == rule.target else np.zeros(len(values), bool)


def on_calendar(column: Numbers, dates: np.ndarray, calendar: np.ndarray) -> np.ndarray:
    """The nearest dates within the column's range that are `calendar` seconds into their period."""
    first = np.ceil((column.low - calendar) / column.period)
    last = np.floor((column.high - calendar) / column.period)
    return column.to_grain(np.round((dates - calendar) / column.period).clip(first, last) * column.period + calendar)


def time_into_period(schema: Schema, c: int, states: ByColumn, n_rows: int) -> np.ndarray:
    """In seconds, from the weekday and the time of day. `states[t]` has variable t in each row."""
    seconds = [states[t] * (DAY if schema.variables[t].role == "weekday" else 1) for t in schema.calendar(c)]
    return sum(seconds, np.zeros(n_rows))
