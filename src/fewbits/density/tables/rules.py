"""Rules that nearly all of a table's rows keep.

Columns are named by their numbers. A rule reads `cells[c]`, an array of column c's values, and those broadcast: so one
call can try many candidates for one cell of each row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations_with_replacement
from typing import ClassVar

import numpy as np

from fewbits.density.tables.data.calendar import part_of
from fewbits.density.tables.data.categories import Categories
from fewbits.density.tables.data.frames import Column

ByColumn = Mapping[int, np.ndarray] | np.ndarray
LISTED_AMOUNTS = 6
REACH = 1.1  # of a curve, in half-ranges from the middle of each source


@dataclass
class Rule:
    kind: ClassVar[str]
    target: int
    sources: list[int]
    holds: float = field(default=1.0, kw_only=True)  # in this share of the rows that it was learned from
    n_rows: int = field(default=0, kw_only=True)

    @property
    def members(self) -> list[int]:
        return [*self.sources, self.target]

    @property
    def rarity(self) -> float:
        """−log of the chance that a row breaks it."""
        return float(-np.log(((1 - self.holds) * self.n_rows + 1) / (self.n_rows + 2)))

    def surprise(self, cells: ByColumn) -> np.ndarray:
        """In nats, and 0 where it is kept."""
        return self.rarity * self.broken(cells)

    def broken(self, cells: ByColumn) -> np.ndarray:
        """False where a cell that it needs is missing."""
        raise NotImplementedError

    def describe(self, columns: Sequence[Column]) -> str:
        raise NotImplementedError


@dataclass
class Equation(Rule):
    """The target is a function of the sources plus a remainder, which the network learns in its place."""

    def remainder(self, cells: ByColumn) -> np.ndarray:
        raise NotImplementedError

    def solve(self, column: int, cells: ByColumn, remainder: np.ndarray) -> np.ndarray:
        """The value of one member, from the others."""
        raise NotImplementedError


@dataclass
class Formula(Equation):
    """target = Σ sign · source + the product of the sources whose sign is 0 + one of a few amounts.

    A sign may also be a unit, such as the 60 that turns hours into minutes.
    """

    kind: ClassVar = "formula"
    signs: list[int]
    decimals: int
    amounts: list[float] = field(default_factory=list)

    @property
    def factors(self) -> list[int]:
        return [c for c, sign in zip(self.sources, self.signs) if not sign]

    def _sum(self, cells: ByColumn, without: int | None = None) -> np.ndarray:
        terms = [sign * cells[c] for c, sign in zip(self.sources, self.signs) if sign and c != without]
        if self.factors and without not in self.factors:
            terms.append(cells[self.factors[0]] * cells[self.factors[1]])
        return sum(terms, np.zeros(()))

    def remainder(self, cells: ByColumn) -> np.ndarray:
        # The nudge sends every half-cent of a product the same way, whatever a float makes of it.
        nudge = 1e-3 * 10.0**-self.decimals
        return np.round(cells[self.target] - self._sum(cells) - nudge, self.decimals) + 0.0

    def solve(self, column: int, cells: ByColumn, remainder: np.ndarray) -> np.ndarray:
        if column == self.target:
            return np.round(self._sum(cells) + remainder + 1e-3 * 10.0**-self.decimals, self.decimals)
        term = cells[self.target] - remainder - self._sum(cells, without=column)
        if column not in self.factors:
            return term / self.signs[self.sources.index(column)]
        other = cells[sum(self.factors) - column]
        return term / np.where(other == 0, np.nan, other)

    def broken(self, cells: ByColumn) -> np.ndarray:
        remainder = self.remainder(cells)
        tolerance = (1.5 if self.factors else 0.5) * 10.0**-self.decimals  # a product may be rounded either way
        near = [np.abs(remainder - amount) < tolerance for amount in self.amounts]
        return np.isfinite(remainder) & ~np.any(near, axis=0)

    def expression(self, columns: Sequence[Column]) -> str:
        terms = [" × ".join(str(columns[c].name) for c in self.factors)] if self.factors else []
        terms += [f"{sign} × {columns[c].name}" for c, sign in zip(self.sources, self.signs) if sign > 1]
        terms += [str(columns[c].name) for c, sign in zip(self.sources, self.signs) if sign == 1]
        subtracted = [f" − {columns[c].name}" for c, sign in zip(self.sources, self.signs) if sign < 0]
        return (" + ".join(terms) + "".join(subtracted)).strip()

    def describe(self, columns: Sequence[Column]) -> str:
        text = f"{columns[self.target].name} = {self.expression(columns)}"
        amounts = [f"{amount:.{self.decimals}f}" for amount in self.amounts[:LISTED_AMOUNTS]]
        if len(self.amounts) > 1:
            n_more = len(self.amounts) - len(amounts)
            return f"{text} + one of {', '.join(amounts)}" + (f" and {n_more} more" if n_more else "")
        return f"{text} + {amounts[0]}" if self.amounts[0] else text


@dataclass
class Order(Equation):
    """One date follows another. The remainder is the duration, or the target itself where that means "no end"."""

    kind: ClassVar = "order"
    open_ends: list[float]
    grain: float  # of the target: a day's date does not come before a time on that day

    def _start(self, cells: ByColumn) -> np.ndarray:
        return np.floor(cells[self.sources[0]] / self.grain + 1e-6) * self.grain

    def remainder(self, cells: ByColumn) -> np.ndarray:
        end = cells[self.target]
        return np.where(np.isin(end, self.open_ends), end + 0 * self._start(cells), end - self._start(cells))

    def solve(self, column: int, cells: ByColumn, remainder: np.ndarray) -> np.ndarray:
        is_open = np.isin(remainder, self.open_ends)
        if column == self.target:
            return np.where(is_open, remainder, self._start(cells) + remainder)
        end = cells[self.target]
        return np.where(is_open | np.isin(end, self.open_ends), np.nan, end - remainder)

    def broken(self, cells: ByColumn) -> np.ndarray:
        return (cells[self.target] < self._start(cells)) & ~np.isin(cells[self.target], self.open_ends)

    def describe(self, columns: Sequence[Column]) -> str:
        return f"{columns[self.target].name} follows {columns[self.sources[0]].name}"


@dataclass
class Lookup(Rule):
    """A category or two decide the target. `table` has its value for each of their `keys`, or None where it varies."""

    kind: ClassVar = "lookup"
    table: list[float | None]
    sizes: list[int]  # how many categories each source has

    def keys(self, cells: ByColumn) -> np.ndarray:
        """A number for each combination of the sources, and −1 where one is rare or missing."""
        keys = np.zeros(())
        for c, size in zip(self.sources, self.sizes):
            keys = keys * size + np.where(cells[c] < size, cells[c], np.nan)
        return np.nan_to_num(keys, nan=-1).astype(int)

    def decided(self, cells: ByColumn) -> np.ndarray:
        return np.array([*self.table, None], float)[self.keys(cells)]

    def broken(self, cells: ByColumn) -> np.ndarray:
        decided = self.decided(cells)
        return np.abs(cells[self.target] - decided) > 1e-12 * np.abs(decided)

    def describe(self, columns: Sequence[Column]) -> str:
        sources = " and ".join(str(columns[c].name) for c in self.sources)
        return f"{sources} {'decides' if len(self.sources) == 1 else 'decide'} {columns[self.target].name}"


@dataclass
class DatePart(Lookup):
    """A part of a date is the key, as the weekday is to its name. With an empty `table`, the target is the part."""

    kind: ClassVar = "calendar"
    part: str  # see `calendar.PARTS`
    zone: str = ""

    def keys(self, cells: ByColumn) -> np.ndarray:
        return np.nan_to_num(part_of(cells[self.sources[0]], self.part, self.zone), nan=-1).astype(int)

    def decided(self, cells: ByColumn) -> np.ndarray:
        return super().decided(cells) if self.table else part_of(cells[self.sources[0]], self.part, self.zone)

    def expression(self, columns: Sequence[Column]) -> str:
        is_fixed = self.zone.startswith("Etc/GMT")  # and then its sign is the reverse of the usual one
        clock = f"UTC{-int(self.zone.removeprefix('Etc/GMT')):+}" if is_fixed else self.zone
        return f"the {self.part} of {columns[self.sources[0]].name}" + (f" in {clock}" if clock else "")

    def describe(self, columns: Sequence[Column]) -> str:
        target, part = columns[self.target].name, self.expression(columns)
        return f"{part} decides {target}" if self.table else f"{target} is {part}"


def positive_log(values: np.ndarray) -> np.ndarray:
    return np.log(np.where(values > 0, values, np.nan))


def monomials(inputs: np.ndarray, degree: int) -> np.ndarray:
    """From (inputs, ...) to (..., terms): every product of up to `degree` inputs."""
    terms: dict[tuple[int, ...], np.ndarray] = {(): np.ones(inputs.shape[1:])}
    for n_factors in range(1, degree + 1):
        for factors in combinations_with_replacement(range(len(inputs)), n_factors):
            terms[factors] = terms[factors[:-1]] * inputs[factors[-1]]
    return np.stack(list(terms.values()), axis=-1)


@dataclass
class Curve(Rule):
    """The target is within `tolerance` of a polynomial of the sources; or so are their logarithms.

    It says nothing of a row with a source well beyond its `ends`, where a polynomial cannot be trusted.
    """

    kind: ClassVar = "curve"
    logarithmic: bool
    ends: list[list[float]]  # of each source, on that scale
    grain: float  # of the target, whose rounding is no miss
    degree: int = 0
    coefficients: list[float] = field(default_factory=list)
    miss: float = 0.0  # the most that nine rows in ten miss by
    tolerance: float = 0.0

    def scaled(self, cells: ByColumn) -> np.ndarray:
        """(sources, ...), each from −1 to 1."""
        scaled = []
        for c, (low, high) in zip(self.sources, self.ends):
            source = positive_log(cells[c]) if self.logarithmic else cells[c]
            position = (2 * source - low - high) / (high - low)
            scaled.append(np.where(np.abs(position) <= REACH, position, np.nan))
        return np.array(np.broadcast_arrays(*scaled))

    def decided(self, cells: ByColumn) -> np.ndarray:
        polynomial = monomials(self.scaled(cells), self.degree) @ np.array(self.coefficients)
        return np.exp(polynomial.clip(max=700)) if self.logarithmic else polynomial

    def unit(self, decided: np.ndarray) -> np.ndarray:
        """Of a miss, in the target's own units."""
        return decided if self.logarithmic else np.ones_like(decided)

    def residual(self, cells: ByColumn) -> np.ndarray:
        """Beyond ±1 it breaks the rule."""
        decided = self.decided(cells)
        return (cells[self.target] - decided) / (self.tolerance * self.unit(decided) + self.grain)

    def broken(self, cells: ByColumn) -> np.ndarray:
        return np.abs(self.residual(cells)) > 1

    def surprise(self, cells: ByColumn) -> np.ndarray:
        """A miss that is twice as large is taken to be half as common."""
        size = np.nan_to_num(np.abs(self.residual(cells)))
        return (self.rarity + np.log(size.clip(min=1))) * (size > 1)

    def expression(self, columns: Sequence[Column]) -> str:
        *others, last = (str(columns[c].name) for c in self.sources)
        return f"{', '.join(others)} and {last}" if others else last

    def describe(self, columns: Sequence[Column]) -> str:
        slack = f"{100 * self.tolerance:.2g} %" if self.logarithmic else f"{self.tolerance:.2g}"
        within = f", to within {slack}" if self.logarithmic or self.tolerance > self.grain else ""
        return f"{columns[self.target].name} is a function of {self.expression(columns)}{within}"


RULES = {rule.kind: rule for rule in (Formula, Order, Lookup, DatePart, Curve)}


def n_choices(column: Column) -> int:
    return len(column.values) + 1 if isinstance(column, Categories) else max(2, len(column.values))
