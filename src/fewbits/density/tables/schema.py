"""From a table's columns to the variables that the network learns.

Every column is a variable. So are the remainder of each equation, the weekday and the time of day of a date that
follows no other, and the pattern of a row's missing cells. The variables are in the order in which rows are scored and
sampled: the pattern first, and a column after its rule's sources and after the variables that it is made from.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal, Self

import numpy as np

from fewbits.density.tables.data.categories import Categories
from fewbits.density.tables.data.frames import Column
from fewbits.density.tables.data.kinds import CATEGORIES
from fewbits.density.tables.data.numbers import DAY, WEEK, Numbers
from fewbits.density.tables.data.scales import FEW_VALUES, is_multiple
from fewbits.density.tables.data.survey import Survey
from fewbits.density.tables.discovery.search import find_rules
from fewbits.density.tables.rules import RULES, Equation, Formula, Rule
from fewbits.io.outputs import Json

MAX_PATTERNS = 32
MIN_CALENDAR_ROWS = 100
Role = Literal["pattern", "weekday", "time", "remainder", "cell"]


@dataclass
class Variable:
    role: Role
    column: int  # −1 for the pattern
    codec: Column


@dataclass
class MissingCells:
    """The common sets of missing columns. In the other rows, each cell is missing by itself, at its column's rate."""

    patterns: list[list[int]]
    rates: list[float]

    @classmethod
    def fit(cls, missing: np.ndarray) -> Self:
        packed = np.packbits(missing, axis=1)
        rows = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel()
        _, firsts, codes, counts = np.unique(rows, return_index=True, return_inverse=True, return_counts=True)
        common = np.argsort(-counts, kind="stable")[:MAX_PATTERNS]
        common = common[counts[common] >= max(3, 0.0005 * len(missing))]
        others = missing[~np.isin(codes, common)]
        rates = others.sum(axis=0) / max(1, len(others))
        return cls([np.flatnonzero(missing[row]).tolist() for row in firsts[common]], rates.tolist())

    def _masks(self) -> np.ndarray:
        masks = np.zeros((len(self.patterns) + 1, len(self.rates)), bool)
        for mask, pattern in zip(masks, self.patterns):
            mask[pattern] = True
        return masks

    def pattern_of(self, missing: np.ndarray) -> np.ndarray:
        units = np.full(len(missing), len(self.patterns), float)
        for unit, mask in enumerate(self._masks()[:-1]):
            units[np.all(missing == mask, axis=1)] = unit
        return units

    def sample(self, units: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        missing = self._masks()[units]
        others = units == len(self.patterns)
        missing[others] = generator.random((others.sum(), len(self.rates))) < self.rates
        return missing


def codec_from(facts: Json) -> Column:
    return Categories(**facts) if facts["kind"] in CATEGORIES else Numbers(**facts)


class Schema:
    def __init__(
        self,
        columns: Sequence[Column],
        rules: Sequence[Rule] = (),
        derived: Sequence[Variable] = (),
        missing: MissingCells | None = None,
    ) -> None:
        self.columns, self.rules, self.derived, self.missing = list(columns), list(rules), list(derived), missing
        self.rule_for = {rule.target: rule for rule in rules}
        self.rules_with: list[list[Rule]] = [[] for _ in columns]
        for rule in rules:
            for c in rule.members:
                self.rules_with[c].append(rule)

        self.order: list[int] = []
        waiting: list[int] = []
        for c in range(len(columns)):
            waiting.append(c)
            while ready := [w for w in waiting if all(s <= c and s not in waiting for s in self._sources(w))]:
                self.order.append(ready[0])
                waiting.remove(ready[0])

        self.variables = []
        if missing:
            self.variables.append(Variable("pattern", -1, Categories.numbered("missing", len(missing.patterns) + 1)))
        for c in self.order:
            self.variables += [variable for variable in derived if variable.column == c]
            self.variables.append(Variable("cell", c, columns[c]))
        self.index = {(variable.role, variable.column): t for t, variable in enumerate(self.variables)}

    def _sources(self, c: int) -> list[int]:
        return self.rule_for[c].sources if c in self.rule_for else []

    @classmethod
    def of_survey(cls, survey: Survey, rows: np.ndarray) -> tuple[Self, np.ndarray]:
        """Fitted on these rows alone; and the values of all the rows."""
        columns, all_values = survey.fit_columns(rows)
        values, people = without_wild(columns, all_values[rows]), survey.people[:, rows]
        rules = find_rules(columns, values, people)
        derived = []
        for rule in rules:
            if isinstance(rule, Equation):
                derived.append(Variable("remainder", rule.target, _remainder_codec(rule, columns, values, people)))
        for c, column in enumerate(columns):
            if isinstance(column, Numbers) and column.kind == "date" and all(rule.target != c for rule in rules):
                columns[c], calendar = _with_calendar(c, column, values[:, c], people)
                derived += calendar
        missing = np.isnan(all_values[rows])
        return cls(columns, rules, derived, MissingCells.fit(missing) if missing.any() else None), all_values

    def stored(self) -> Json:
        """All but the columns."""
        return {
            "rules": [{"kind": rule.kind, **asdict(rule)} for rule in self.rules],
            "derived": [asdict(variable) for variable in self.derived],
            "missing": self.missing and asdict(self.missing),
        }

    @classmethod
    def restore(cls, columns: Sequence[Column], stored: Json) -> Self:
        rules = [RULES[facts["kind"]](**{k: v for k, v in facts.items() if k != "kind"}) for facts in stored["rules"]]
        if any(not 0 <= c < len(columns) for rule in rules for c in rule.members):
            raise ValueError("a rule names a column that is not there")
        derived = [Variable(facts["role"], facts["column"], codec_from(facts["codec"])) for facts in stored["derived"]]
        return cls(columns, rules, derived, stored["missing"] and MissingCells(**stored["missing"]))

    def equation_for(self, c: int) -> Equation | None:
        rule = self.rule_for.get(c)
        return rule if isinstance(rule, Equation) else None

    def calendar(self, c: int) -> list[int]:
        """The variables for the weekday and the time of day of column c, if it has them."""
        return [self.index[key] for key in (("weekday", c), ("time", c)) if key in self.index]

    def made_from(self, c: int) -> list[int]:
        """The variables that depend on column c."""
        remainders = [self.index["remainder", rule.target] for rule in self.rules_with[c] if isinstance(rule, Equation)]
        return [self.index["cell", c], *self.calendar(c), *remainders]

    def derive(self, t: int, values: np.ndarray) -> np.ndarray:
        """Variable t in each row. The pattern is left unknown: it must not decide what a missing cell would hold."""
        variable = self.variables[t]
        cells = values[:, variable.column]
        match variable.role:
            case "cell":
                return cells
            case "weekday":
                return cells // DAY % 7
            case "time":
                return cells % DAY
            case "remainder" if equation := self.equation_for(variable.column):
                return equation.remainder(values.T)
        return np.full(len(values), np.nan)

    def expand(self, values: np.ndarray) -> np.ndarray:
        """(rows, columns) to (rows, variables)."""
        return np.stack([self.derive(t, values) for t in range(len(self.variables))], axis=1)

    def counted(self, states: np.ndarray) -> np.ndarray:
        """Which of the (rows, variables) have a surprise of their own. A cell whose remainder is known has none."""
        counted = np.isfinite(states)
        for c in filter(self.equation_for, self.rule_for):
            counted[:, self.index["cell", c]] &= np.isnan(states[:, self.index["remainder", c]])
        return counted

    def describe(self) -> list[tuple[str, str, str, float]]:
        """Each rule's kind, column, words, and the share of rows in which it holds; steps such as 0.50 too."""
        described = [
            (rule.kind, str(self.columns[rule.target].name), rule.describe(self.columns), rule.holds)
            for rule in self.rules
        ]
        for column in self.columns:
            if isinstance(column, Numbers) and column.multiple:
                step = column.spelled(np.array([column.multiple]))[0]
                described.append(
                    ("step", str(column.name), f"{column.name} goes in steps of {step}", 1 - column.off_step)
                )
        return described


def without_wild(columns: Sequence[Column], values: np.ndarray) -> np.ndarray:
    """The values, with NaN for numbers far outside their column's range."""
    wild = [
        column.is_wild(cells) if isinstance(column, Numbers) else np.zeros(len(cells), bool)
        for column, cells in zip(columns, values.T)
    ]
    return np.where(np.stack(wild, axis=1), np.nan, values)


def _remainder_codec(rule: Equation, columns: Sequence[Column], values: np.ndarray, people: np.ndarray) -> Numbers:
    target = columns[rule.target]
    assert isinstance(target, Numbers)
    remainder = np.where(rule.broken(values.T), np.nan, rule.remainder(values.T))
    codec = Numbers(f"remainder of {target.name}", "integer")  # so that each value has an interval of one grain
    if isinstance(rule, Formula):
        fitted = codec.fitted(remainder, people, 10.0**-rule.decimals)
        amounts = sorted(rule.amounts)
        return replace(fitted, values=amounts, multiple=0.0, step=fitted.grain, low=amounts[0], high=amounts[-1])
    is_open = np.isin(remainder, target.codes_apart)
    fitted = codec.fitted(np.where(is_open, np.nan, remainder), people, target.grain)
    return replace(fitted, values=sorted({*fitted.values, *target.codes_apart}))


def _with_calendar(c: int, column: Numbers, dates: np.ndarray, people: np.ndarray) -> tuple[Numbers, list[Variable]]:
    """Given its weekday and time of day, a date is one of a row of instants a week apart. So its bin is a week long."""
    ordinary = dates[column.in_range(dates) & ~np.isin(dates, column.values)]
    span = column.high - column.low
    n_dates = np.sum(np.isfinite(dates) & ~np.isin(dates, column.codes_apart))
    calendar = []
    if len(ordinary) >= max(MIN_CALENDAR_ROWS, n_dates / 2) and len(np.unique(ordinary)) > FEW_VALUES:
        if span >= 3 * WEEK:
            calendar.append(Variable("weekday", c, Categories.numbered(f"weekday of {column.name}", 7)))
        if span >= 3 * DAY and not np.all(is_multiple(ordinary, DAY)) and column.grain < DAY:
            codec = Numbers(f"time of {column.name}", "integer").fitted(dates % DAY, people, column.grain)
            calendar.append(Variable("time", c, codec))
    if not calendar:
        return column, []
    return replace(column, period=WEEK if calendar[0].role == "weekday" else DAY), calendar
