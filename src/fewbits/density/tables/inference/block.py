"""What a fitted network says of a block of rows: their probability, their missing cells, and each cell's surprise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.inference.conditionals import (
    Candidates,
    Conditionals,
    on_calendar,
    solves,
    time_into_period,
)
from fewbits.density.tables.inference.mending import mended
from fewbits.density.tables.network import TableNetwork
from fewbits.density.tables.rules import Order
from fewbits.density.tables.schema import Schema
from fewbits.training.devices import to_device


@dataclass
class Sampler:
    generator: np.random.Generator
    temperature: float = 1.0
    looks_ahead: bool = True  # at the known cells to the right of the one being sampled


class Block:
    """`values` is (rows, columns) and `states` is (rows, variables), both with NaN for what is missing."""

    def __init__(self, schema: Schema, network: TableNetwork, values: np.ndarray) -> None:
        self.schema, self.network, self.values = schema, network, values.copy()
        self.states = schema.expand(values)
        encoded = [variable.codec.encode(states) for variable, states in zip(schema.variables, self.states.T)]
        self.cells = to_device(np.stack(encoded, axis=1), network.bias.device)

    def _input_of(self, t: int, rows: np.ndarray | None = None) -> Tensor:
        """What variable t adds to the first layer, in these rows or in all."""
        cells = self.cells[:, t, None]
        seen = cells[0] >= 0 if rows is None else to_device(rows[None], cells.device)
        return self.network.pre_activation(cells, seen, t)

    def _input_of_all(self) -> Tensor:
        return self.network.pre_activation(self.cells, self.cells[0] >= 0)

    def _no_input(self) -> Tensor:
        return self.cells.new_zeros(len(self.values), len(self.network.read))

    def _surprise(self, t: int, hidden: Tensor) -> np.ndarray:
        outputs = self.network.outputs(hidden, t)
        return self.network.layout(t).surprise(outputs, self.cells[:, t, None])[0].cpu().numpy()

    def chain_surprise(self) -> np.ndarray:
        """Like `values`: −log p of each cell given those before it."""
        surprise, pre_activation = np.zeros_like(self.values), self._no_input()
        counted = self.schema.counted(self.states)
        for t, variable in enumerate(self.schema.variables):
            if variable.role == "pattern":
                continue
            if counted[:, t].any():
                surprise[:, variable.column] += self._surprise(t, self.network.hidden(pre_activation)) * counted[:, t]
            pre_activation += self._input_of(t)
        return np.where(np.isnan(self.values), np.nan, surprise)

    def _hidden_without(self, c: int, everything: Tensor) -> Tensor:
        """Given every other cell, but for those that a rule makes from this one, which would give it away."""
        withheld = set(self.schema.made_from(c))
        for rule in self.schema.rules_with[c]:
            withheld.add(self.schema.index["cell", rule.target])
        for t in sorted(withheld):
            everything = everything - self._input_of(t)
        return self.network.hidden(everything)

    def leave_one_out_surprise(self) -> np.ndarray:
        """Like `states`: −log p of each variable given the row's other columns; NaN where it is not `counted`."""
        surprise, everything = np.full_like(self.states, np.nan), self._input_of_all()
        counted = self.schema.counted(self.states)
        for c in self.schema.order:
            hidden = self._hidden_without(c, everything)
            for t in self.schema.made_from(c):
                if self.schema.variables[t].column == c and counted[:, t].any():
                    surprise[:, t] = self._surprise(t, hidden)
        return np.where(counted, surprise, np.nan)

    def usual_surprise(self) -> np.ndarray:
        """What `leave_one_out_surprise` is measured against.

        An equation's target only counts in rows that lack a source, so here it is given nothing.
        """
        surprise, hidden = self.leave_one_out_surprise(), self.network.hidden(self._no_input())
        for c in filter(self.schema.equation_for, self.schema.order):
            t = self.schema.index["cell", c]
            surprise[:, t] = np.where(np.isnan(self.values[:, c]), np.nan, self._surprise(t, hidden))
        return surprise

    def expected(self, c: int) -> np.ndarray:
        """Column c's likeliest category or median number, given each row's other cells."""
        hidden = self._hidden_without(c, self._input_of_all())
        values = self.values.copy()
        for rule in self.schema.rules_with[c]:
            if c != rule.target and not isinstance(rule, Order):  # a rule that holds would only echo the cell
                values[~rule.broken(self.values.T), rule.target] = np.nan
        expected = np.empty(len(values))
        for rows, candidates in self._candidates(c, hidden, values):
            expected[rows] = candidates.median()
        return expected

    def repair(self, c: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows with the expected value in column c; and by how many nats that is likelier, rules aside."""
        conditionals = Conditionals(self.schema, self.network, self._hidden_without(c, self._input_of_all()))
        repaired = self.values.copy()
        repaired[:, c] = self.expected(c)
        points = np.c_[repaired[:, c], self.values[:, c]]
        log_probabilities = conditionals.log_probability(self.schema.index["cell", c], np.arange(len(points)), points)
        return repaired, log_probabilities @ [1, -1]

    def _likeliest_calendar(self, c: int, conditionals: Conditionals) -> np.ndarray:
        """Each row's time into the period of column c, which is 0 unless it is a date that has one."""
        rows = np.arange(len(conditionals.hidden))
        states = {t: conditionals.of_variable(t, rows).median() for t in self.schema.calendar(c)}
        return time_into_period(self.schema, c, states, len(rows))

    def _candidates(self, c: int, hidden: Tensor, values: np.ndarray) -> list[tuple[np.ndarray, Candidates]]:
        conditionals = Conditionals(self.schema, self.network, hidden)
        return list(conditionals.of_column(c, values, self._likeliest_calendar(c, conditionals)))

    def candidates(self, c: int) -> list[tuple[np.ndarray, Candidates]]:
        """For column c, which must be missing, given the known cells."""
        return self._candidates(c, self.network.hidden(self._input_of_all()), self.values)

    def fill_with_best(self, columns: Sequence[int] | None = None) -> np.ndarray:
        """Each missing cell's likeliest category or mean number, given the known cells and within the rules."""
        hidden = self.network.hidden(self._input_of_all())
        for c in columns or self.schema.order:
            gaps = np.flatnonzero(np.isnan(self.values[:, c]))
            if not len(gaps):
                continue
            conditionals = Conditionals(self.schema, self.network, hidden[torch.from_numpy(gaps)])
            calendar = self._likeliest_calendar(c, conditionals)
            for rows, candidates in conditionals.of_column(c, self.values[gaps], calendar):
                self.values[gaps[rows], c] = self._best(c, candidates, gaps[rows], calendar[rows])
        return self.values

    def _best(self, c: int, candidates: Candidates, rows: np.ndarray, calendar: np.ndarray) -> np.ndarray:
        column = self.schema.columns[c]
        if candidates.discrete or not isinstance(column, Numbers):
            return candidates.mode()
        mean = candidates.mean(column.codes_apart)
        if self._is_solved(c)[rows].any():  # a date beyond the training range still has its usual duration
            return column.to_grain(mean)
        rounded = on_calendar(column, mean, calendar) if column.period else column.rounded(mean)
        best = np.where(np.isin(mean, column.codes_apart), mean, rounded)
        return mended(self.schema, c, self.values[rows], best[:, None])[:, 0]

    def _is_solved(self, c: int) -> np.ndarray:
        solved = np.zeros(len(self.values), bool)
        for rule in self.schema.rules_with[c]:
            solved |= solves(rule, c, self.values)
        return solved

    def _set(self, t: int, states: np.ndarray) -> None:
        self.states[:, t] = states
        self.cells[:, t] = to_device(self.schema.variables[t].codec.encode(states), self.cells.device)

    def sample_patterns(self, sampler: Sampler) -> np.ndarray:
        """Which cells of each row are to be missing. The network then sees the pattern."""
        assert self.schema.missing
        conditionals = Conditionals(self.schema, self.network, self.network.hidden(self._input_of_all()))
        units = conditionals.of_variable(0, np.arange(len(self.values))).sample(sampler.generator, sampler.temperature)
        self._set(0, units)
        return self.schema.missing.sample(units.astype(int), sampler.generator) & np.isnan(self.values)

    def fill_with_samples(self, sampler: Sampler, unseen: np.ndarray | None = None) -> np.ndarray:
        """One variable at a time. The network is not shown the `unseen` cells, just as if they were missing."""
        schema = self.schema
        hidden_states = np.zeros_like(self.states, bool)
        if unseen is not None:
            for c in np.flatnonzero(unseen.any(axis=0)).tolist():
                hidden_states[:, schema.made_from(c)] |= unseen[:, c, None]
        shown = np.isfinite(self.states) & sampler.looks_ahead
        pre_activation = self._input_of_all() if sampler.looks_ahead else self._no_input()

        def show(t: int) -> None:
            new = np.isfinite(self.states[:, t]) & ~shown[:, t] & ~hidden_states[:, t]
            if new.any():
                pre_activation.add_(self._input_of(t, new))
                shown[:, t] |= new

        def conditionals(rows: np.ndarray) -> Conditionals:
            inputs = pre_activation if len(rows) == len(self.values) else pre_activation[torch.from_numpy(rows)]
            quantiles = expit(sampler.generator.logistic(size=(len(rows), 1)) * sampler.temperature)
            return Conditionals(schema, self.network, self.network.hidden(inputs), quantiles)

        for c in schema.order:
            gaps = np.flatnonzero(np.isnan(self.values[:, c]))
            free = gaps[~self._is_solved(c)[gaps]]
            for t in schema.calendar(c) if len(free) else ():
                candidates = conditionals(free).of_variable(t, np.arange(len(free)))
                self.states[free, t] = candidates.sample(sampler.generator, sampler.temperature)
                self._set(t, self.states[:, t])
                show(t)
            if len(gaps):
                calendar = time_into_period(schema, c, self.states.T, len(self.states))[gaps]
                for rows, candidates in conditionals(gaps).of_column(c, self.values[gaps], calendar):
                    self.values[gaps[rows], c] = candidates.sample(sampler.generator, sampler.temperature)
            for t in schema.made_from(c):
                if len(gaps):
                    self._set(t, schema.derive(t, self.values))
                if sampler.looks_ahead or schema.variables[t].column == c:
                    show(t)
        return self.values
