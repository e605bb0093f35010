"""Which columns a search for rules looks at, and which rules can stand together."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from fewbits.density.tables.data.frames import Column
from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.rules import Rule

MIN_ROWS, SCREENED_ROWS = 20, 2000
MAX_TARGETS = 256  # of each kind of rule
PAIRED, NEARBY = 16, 64  # the columns nearest to a target: among which a formula starts, and which any rule may use


def nearest_columns(target: int, among: Sequence[int], n: int) -> list[int]:
    return sorted(sorted((c for c in among if c != target), key=lambda c: abs(c - target))[:n])


def amount_columns(columns: Sequence[Column]) -> dict[int, Numbers]:
    return {
        c: column
        for c, column in enumerate(columns)
        if isinstance(column, Numbers) and column.kind != "date" and not column.origin and column.low < column.high
    }


def can_join(new: Rule, rules: Sequence[Rule]) -> bool:
    if any(rule.target == new.target for rule in rules):
        return False
    try:
        TopologicalSorter({rule.target: rule.sources for rule in (*rules, new)}).prepare()
    except CycleError:
        return False
    return True
