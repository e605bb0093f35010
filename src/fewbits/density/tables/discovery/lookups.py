"""Finding categories that decide another column.

Give each column the coarsest category that decides it, or else one that does in most rows. Give a number a pair of
categories, if no one alone will do.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from fewbits.density.tables.data.categories import Categories
from fewbits.density.tables.data.frames import Column
from fewbits.density.tables.data.identifiers import MIN_PEOPLE, count_people
from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.data.scales import NEARLY_ALL
from fewbits.density.tables.discovery.base import (
    MAX_TARGETS,
    MIN_ROWS,
    NEARBY,
    PAIRED,
    SCREENED_ROWS,
    nearest_columns,
)
from fewbits.density.tables.rules import Lookup

MIN_DECIDED = 0.8  # of the rows
MAX_COMBINATIONS = 4096  # of a pair of categories


def filled_lookup[L: Lookup](lookup: L, column: Column, table: np.ndarray, people: np.ndarray) -> L | None:
    """The lookup with its table, or None if it does not hold. `column` is its target."""
    target, n_keys, keys = lookup.target, math.prod(lookup.sizes), lookup.keys(table)
    known = (keys >= 0) & np.isfinite(table[target])
    keys = keys[known]
    distinct, codes, counts = np.unique(table[target, known], return_inverse=True, return_counts=True)
    if len(keys) < MIN_ROWS or len(distinct) > 3 * n_keys + 0.02 * len(keys):
        return None
    joint = np.bincount(keys * len(distinct) + codes, minlength=n_keys * len(distinct)).reshape(n_keys, -1)
    sizes, usual = joint.sum(axis=1), joint.argmax(axis=1)
    exceptions = sizes - joint.max(axis=1)
    decided = (sizes >= 2) & (exceptions <= np.minimum(np.maximum(3, 0.02 * sizes), sizes / 4))
    decided &= count_people(codes, len(distinct), people[:, known])[usual] >= MIN_PEOPLE
    n_decided, n_broken = sizes[decided].sum(), exceptions[decided].sum()
    n_unusual = len(keys) - counts.max()  # the rows that a guess with no key would get wrong
    # A common category may leave the target open, as "child" does a passenger's sex. Rare ones could agree by chance.
    is_open = ~decided & (sizes >= MIN_ROWS)
    n_bound = len(keys) - sizes[is_open].sum()
    if n_decided < max(NEARLY_ALL * n_bound, MIN_DECIDED * len(keys)) or n_unusual < 10:
        return None
    if exceptions[~is_open].sum() > 0.04 * n_bound or exceptions.sum() > n_unusual / 5:
        return None
    if isinstance(column, Categories):
        decided &= distinct[usual] < len(column.values)
    entries = [float(value) if is_decided else None for value, is_decided in zip(distinct[usual], decided)]
    if len(set(entries) - {None}) < 2:
        return None
    return replace(lookup, table=entries, holds=1 - float(n_broken / n_decided), n_rows=int(n_decided))


def _is_promising(lookup: Lookup, table: np.ndarray) -> bool:
    """A quick screen, since pairs are many: rows with one key mostly share their target."""
    cells = table[:, :SCREENED_ROWS]
    keys, targets = lookup.keys(cells), cells[lookup.target]
    known = (keys >= 0) & np.isfinite(targets)
    keys, targets = keys[known], targets[known]
    one_of_each = np.empty(math.prod(lookup.sizes))
    one_of_each[keys] = targets
    n_compared = len(keys) - np.count_nonzero(np.bincount(keys))
    return bool(np.sum(one_of_each[keys] != targets) < (1 - MIN_DECIDED) * n_compared)


def find_lookups(columns: Sequence[Column], table: np.ndarray, people: np.ndarray) -> Iterator[Lookup]:
    keys = [c for c, column in enumerate(columns) if isinstance(column, Categories) and len(column.values) > 1]

    def holding(target: int, choices: Iterable[Sequence[int]]) -> Iterator[Lookup]:
        n_distinct = len(np.unique(table[target]))
        empty = [Lookup(target, list(sources), [], [len(columns[c].values) for c in sources]) for sources in choices]
        for lookup in sorted(empty, key=lambda lookup: math.prod(lookup.sizes)):
            n_keys = math.prod(lookup.sizes)
            if n_distinct > 3 * n_keys + 0.02 * table.shape[1]:
                continue
            if len(lookup.sources) > 1 and (n_keys > MAX_COMBINATIONS or not _is_promising(lookup, table)):
                continue
            if filled := filled_lookup(lookup, columns[target], table, people):
                yield filled

    for target in reversed(range(len(columns))[-MAX_TARGETS:]):
        singles = list(holding(target, combinations(nearest_columns(target, keys, NEARBY), 1)))
        yield from singles
        # A category that two others decide is filled better by the network, which does not build on guessed keys.
        if not singles and isinstance(columns[target], Numbers):
            yield from holding(target, combinations(nearest_columns(target, keys, PAIRED), 2))
