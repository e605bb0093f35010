"""All of a table's rules. A column is the target of one at most, and no column depends on itself."""

from collections.abc import Sequence

import numpy as np

from fewbits.density.tables.data.frames import Column
from fewbits.density.tables.data.scales import NEARLY_ALL
from fewbits.density.tables.discovery.base import can_join
from fewbits.density.tables.discovery.curves import find_curves
from fewbits.density.tables.discovery.dates import find_date_parts, find_orders
from fewbits.density.tables.discovery.formulas import find_formulas
from fewbits.density.tables.discovery.lookups import find_lookups
from fewbits.density.tables.rules import Rule

CHECKED_ROWS = 20_000


def find_rules(columns: Sequence[Column], values: np.ndarray, people: np.ndarray) -> list[Rule]:
    """`values` is (rows, columns), and `people` is from `identifiers.people_of`."""
    chosen = np.random.default_rng(0).permutation(len(values))[:CHECKED_ROWS]
    table, people = np.ascontiguousarray(values[chosen].T), people[:, chosen]
    with np.errstate(over="ignore", invalid="ignore"):
        formulas = find_formulas(columns, table, people)
    lookups = list(find_lookups(columns, table, people))
    lookups.sort(key=lambda rule: rule.n_rows < NEARLY_ALL * np.isfinite(table[rule.members]).all(axis=0).sum())
    lookups.sort(key=lambda rule: len(rule.sources))
    rules: dict[int, Rule] = {}
    for rule in (*find_date_parts(columns, table, people), *formulas, *find_orders(columns, table), *lookups):
        if can_join(rule, list(rules.values())):
            rules[rule.target] = rule
    rules |= {curve.target: curve for curve in find_curves(columns, table, list(rules.values()))}
    return [rules[target] for target in sorted(rules)]
