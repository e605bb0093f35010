"""Finding the rules of dates.

1. Orders: give each date the nearest other date that it nearly always follows.
2. Parts: find the columns that repeat or name one, on the clock on which most rows agree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fewbits.density.tables.data.calendar import CYCLES, PARTS, ZONES, part_of
from fewbits.density.tables.data.frames import Column
from fewbits.density.tables.data.numbers import DAY, Numbers
from fewbits.density.tables.data.scales import NEARLY_ALL
from fewbits.density.tables.discovery.base import MAX_TARGETS, MIN_ROWS, NEARBY, SCREENED_ROWS, nearest_columns
from fewbits.density.tables.discovery.lookups import filled_lookup
from fewbits.density.tables.rules import DatePart, Order

MAX_DATES = 16  # whose parts are sought


def _dates(columns: Sequence[Column]) -> dict[int, Numbers]:
    return {c: column for c, column in enumerate(columns) if isinstance(column, Numbers) and column.kind == "date"}


def find_orders(columns: Sequence[Column], table: np.ndarray) -> Iterator[Order]:
    dates = _dates(columns)
    for target, end in reversed(list(dates.items())[:MAX_TARGETS]):
        candidates = []
        for source in nearest_columns(target, list(dates), NEARBY):
            order = Order(target, [source], end.codes_apart, end.grain)
            known = np.isfinite(table[source] + table[target])
            ordinary = known & dates[source].in_range(table[source]) & ~np.isin(table[target], end.codes_apart)
            overlap = dates[source].high > end.low  # else the two ranges keep the order by themselves
            if ordinary.sum() < MIN_ROWS:
                continue
            durations = order.remainder(table)[ordinary]
            if np.mean(durations >= 0) >= NEARLY_ALL and (overlap or durations.std() < end.deviation / 2):
                holds = 1 - float(order.broken(table).sum() / known.sum())
                candidates.append((np.median(durations), replace(order, holds=holds, n_rows=int(known.sum()))))
        if candidates:
            yield min(candidates, key=lambda entry: entry[0])[1]


def _repeated_parts(source: int, zone: str, targets: Sequence[int], table: np.ndarray) -> Iterator[DatePart]:
    """For the targets that hold a part of the date as it is."""
    cells = table[targets]
    known = np.isfinite(cells + table[source])
    for part in PARTS:
        parts = part_of(table[source], part, zone)
        n_rows, n_broken = known.sum(axis=1), np.sum(known & (cells != parts), axis=1)
        for i in np.flatnonzero((n_rows >= MIN_ROWS) & (n_broken <= (1 - NEARLY_ALL) * n_rows)).tolist():
            n_unusual = n_rows[i] - np.unique(parts[known[i]], return_counts=True)[1].max()
            if n_unusual >= max(10, 5 * n_broken[i]):
                holds = 1 - float(n_broken[i] / n_rows[i])
                yield DatePart(targets[i], [source], [], [], part, zone, holds=holds, n_rows=int(n_rows[i]))


def find_date_parts(columns: Sequence[Column], table: np.ndarray, people: np.ndarray) -> list[DatePart]:
    """Those that most rows keep come first."""
    dates = _dates(columns)
    labels = [c for c, column in enumerate(columns) if column.kind not in ("date", "real")]
    screened = table[:, :SCREENED_ROWS]

    def named_parts(source: int, zone: str) -> Iterator[DatePart]:
        for target in nearest_columns(source, labels, NEARBY):
            for part, size in CYCLES.items():
                if filled := filled_lookup(
                    DatePart(target, [source], [], [size], part, zone), columns[target], table, people
                ):
                    yield filled

    def n_agreeing(source: int, zone: str, named: Sequence[DatePart]) -> int:
        """The cells that are as the date says, on this clock."""
        repeated = _repeated_parts(source, zone, nearest_columns(source, labels, NEARBY), screened)
        counts: dict[int, int] = {}
        for rule in (*repeated, *(replace(rule, zone=zone) for rule in named)):
            count = int(np.sum(rule.decided(screened) == screened[rule.target]))
            counts[rule.target] = max(count, counts.get(rule.target, 0))
        return sum(counts.values())

    rules: list[DatePart] = []
    for source, date in list(dates.items())[:MAX_DATES]:
        zones = ["", *ZONES] if date.grain < DAY and not date.utc_offset else [""]
        named = list(named_parts(source, ""))
        zone = zones[np.argmax([n_agreeing(source, zone, named) for zone in zones])]
        rules += _repeated_parts(source, zone, nearest_columns(source, labels, NEARBY), table)
        rules += named_parts(source, zone) if zone else named
    return sorted(rules, key=lambda rule: -rule.holds * rule.n_rows)
