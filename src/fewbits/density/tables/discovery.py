"""Finding the rules in a table's values.

1. Formulas: for each column of numbers, grow the sum of others that leaves the narrowest remainder. Keep it if that
   remainder is one of a few amounts.
2. Orders: give each date the nearest other date that it nearly always follows.
3. Lookups: give each column the coarsest category that decides it, or else one that does in most rows. Give a
   number a pair of categories, if no one alone will do.
4. Parts of dates: find the columns that repeat or name one, on the clock on which most rows agree.
5. Curves, for relations between numbers that no formula has: see `curves`.

A column is the target of one rule at most, and no column depends on itself.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import combinations

import numpy as np
from scipy.stats import entropy

from fewbits.density.tables.curves import curves_for
from fewbits.density.tables.data.calendar import CYCLES, PARTS, ZONES, part_of
from fewbits.density.tables.data.categories import Categories
from fewbits.density.tables.data.frames import Column
from fewbits.density.tables.data.identifiers import MIN_PEOPLE, count_people
from fewbits.density.tables.data.numbers import DAY, Numbers
from fewbits.density.tables.data.scales import NEARLY_ALL
from fewbits.density.tables.rules import Curve, DatePart, Formula, Lookup, Order, Rule

MIN_ROWS = 20
SEARCHED_ROWS, CHECKED_ROWS = 400, 20_000
MAX_TARGETS = 256  # of each kind of rule
MAX_CURVED, MAX_DATES = 64, 16  # targets of curves, and dates whose parts are sought
PAIRED, NEARBY = 16, 64  # the columns nearest to a target: among which a formula starts, and which any rule may use
MIN_DECIDED = 0.8  # of the rows, by a lookup
MAX_TERMS, MAX_AMOUNTS = 16, 16
UNITS = np.array([7, 10, 12, 24, 60, 100, 1000, 3600])  # days in a week, and so on
MAX_COMBINATIONS, SCREENED_ROWS = 4096, 2000  # of a pair of categories
Terms = dict[int, int]  # a source and its sign, as in `Formula`


def _nearest(target: int, among: Sequence[int], n: int) -> list[int]:
    return sorted(sorted((c for c in among if c != target), key=lambda c: abs(c - target))[:n])


def _spreads(remainders: np.ndarray) -> np.ndarray:
    """Each row's mean distance from its median, with the outermost 2 % left out, since some rows are wrong."""
    ordered = np.sort(remainders, axis=1)  # NaN goes last
    n_known = np.isfinite(ordered).sum(axis=1, keepdims=True)
    distances = np.sort(np.abs(ordered - np.take_along_axis(ordered, np.maximum(n_known - 1, 0) // 2, 1)), axis=1)
    n_kept = (0.98 * n_known).astype(int)
    totals = np.where(np.arange(ordered.shape[1]) < n_kept, distances, 0).sum(axis=1)
    return np.where(n_known[:, 0] >= MIN_ROWS, totals / np.maximum(n_kept[:, 0], 1), np.inf)


def _grown(terms: Terms, remainder: np.ndarray, table: np.ndarray, others: Sequence[int]) -> Iterator[Terms]:
    """The terms, and then one more at a time for as long as each narrows the remainder."""
    spread = _spreads(remainder[None])[0]
    yield terms
    while len(terms) < MAX_TERMS and (unused := [c for c in others if c not in terms]):
        trials = np.r_[remainder - table[unused], remainder + table[unused]]
        spreads = _spreads(trials)
        best = int(spreads.argmin())
        if not spreads[best] < 0.98 * spread:
            return
        is_subtracted, position = divmod(best, len(unused))
        terms = terms | {unused[position]: -1 if is_subtracted else 1}
        remainder, spread = trials[best], spreads[best]
        yield terms


def _proposals(target: int, table: np.ndarray, amounts: Sequence[int]) -> Iterator[Terms]:
    """From nothing, from the best multiple, and from the best pairs: a difference is often far from each term alone."""
    others, nearest = _nearest(target, amounts, NEARBY), _nearest(target, amounts, PAIRED)
    yield from _grown({}, table[target], table, others)
    if not nearest:
        return
    remainders = np.concatenate(table[target] - table[nearest, None] * UNITS[:, None])
    best = int(_spreads(remainders).argmin())
    position, unit = divmod(best, len(UNITS))
    yield from _grown({nearest[position]: int(UNITS[unit])}, remainders[best], table, others)
    pairs = list(combinations(nearest, 2))
    if not pairs:
        return
    first, second = table[np.array(pairs).T]
    for signs, terms in ((1, -1), first - second), ((-1, 1), second - first), ((0, 0), first * second):
        remainders = table[target] - terms
        best = int(_spreads(remainders).argmin())
        yield from _grown(dict(zip(pairs[best], signs)), remainders[best], table, others)


def _entropy(values: np.ndarray) -> float:
    return float(entropy(np.unique(values, return_counts=True)[1]))


def _checked(formula: Formula, table: np.ndarray, people: np.ndarray) -> tuple[float, Formula] | None:
    """The formula with its amounts, and the entropy of its remainder; or None if it does not hold."""
    remainder = formula.remainder(table)
    known = np.isfinite(remainder)
    n_rows = int(known.sum())
    distinct, codes, counts = np.unique(remainder[known], return_inverse=True, return_counts=True)
    common = np.argsort(-counts, kind="stable")[:MAX_AMOUNTS]
    common = common[counts[common] >= max(3 if n_rows < 500 else 5, 0.001 * n_rows)]
    if n_rows < MIN_ROWS or counts[common].sum() < NEARLY_ALL * n_rows:
        return None
    common = common[count_people(codes, len(distinct), people[:, known])[common] >= MIN_PEOPLE]
    if not len(common):
        return None
    if counts[common[0]] >= NEARLY_ALL * n_rows:  # beside one exact amount, a few repeats are repeated mistakes
        common = common[counts[common] >= 0.02 * n_rows]
    # Small counts always leave few remainders, so a formula must also explain most of its target.
    uncertainty, before = float(entropy(counts)), _entropy(table[formula.target, known])
    is_exact = len(common) == 1 and before > 1 and uncertainty < 0.2 * before
    if not is_exact and (uncertainty > 0.5 * before or before - uncertainty < 2):
        return None
    formula = replace(formula, amounts=distinct[common].tolist(), n_rows=n_rows)
    broken = formula.broken(table)
    # A term that is nearly always zero spoils few rows, so it must be borne out where it is not.
    terms = [table[c] for c in formula.sources if c not in formula.factors]
    terms += [table[formula.factors].prod(axis=0)] if formula.factors else []
    if any(np.sum(broken & (term != 0)) >= np.sum(known & (term != 0)) / 2 for term in terms):
        return None
    return uncertainty, replace(formula, holds=1 - float(broken.sum()) / n_rows)


def _decimals(columns: Sequence[Numbers], target: Numbers, has_product: bool) -> int:
    """Floats keep about twelve digits through a sum."""
    size = max(max(abs(column.low), abs(column.high)) for column in (*columns, target))
    written = target.decimals if has_product else max(column.decimals for column in (*columns, target))
    return min(written, max(0, 11 - int(np.log10(size + 1e-300))))


def _amounts(columns: Sequence[Column]) -> dict[int, Numbers]:
    return {
        c: column
        for c, column in enumerate(columns)
        if isinstance(column, Numbers) and column.kind != "date" and not column.origin and column.low < column.high
    }


def _with_rare_terms(formula: Formula, table: np.ndarray, others: Sequence[int]) -> Formula:
    """A fee that is nearly always zero hardly narrows the remainder, but it mends the rows that have one."""
    for c in (c for c in others if c not in formula.members and np.mean(table[c] == 0) >= NEARLY_ALL):
        broken = formula.broken(table)
        for sign in 1, -1:
            longer = replace(formula, sources=[*formula.sources, c], signs=[*formula.signs, sign])
            still_broken = longer.broken(table)
            n_mended = np.sum(broken & ~still_broken & np.isfinite(table[c]))
            if n_mended >= max(2, np.sum(np.abs(table[c]) > 0) / 2):
                formula = replace(longer, holds=1 - float(still_broken.sum()) / formula.n_rows)
                break
    return formula


def _is_too_coarse(formula: Formula, numbers: dict[int, Numbers]) -> bool:
    """A round loan is its balance plus what was repaid, but two sampled amounts would not add up to a round one."""
    target = numbers[formula.target]
    added = [(numbers[c], sign) for c, sign in zip(formula.sources, formula.signs) if sign]
    return any(abs(sign) * (term.multiple or term.grain) < (target.multiple or target.grain) for term, sign in added)


def find_formulas(columns: Sequence[Column], table: np.ndarray, people: np.ndarray) -> list[Formula]:
    """Independent of one another; where one equation has several forms, one with a fine target and few minus signs."""
    numbers = _amounts(columns)
    searched = table[:, np.argsort(np.isnan(table[list(numbers)]).sum(axis=0), kind="stable")[:SEARCHED_ROWS]]
    formulas: list[Formula] = []
    for target in list(numbers)[-MAX_TARGETS:]:
        valid = []
        for terms in {tuple(sorted(terms.items())) for terms in _proposals(target, searched, list(numbers))} - {()}:
            sources, signs = map(list, zip(*terms))
            decimals = _decimals([numbers[c] for c in sources], numbers[target], 0 in signs)
            if checked := _checked(Formula(target, sources, signs, decimals), table, people):
                valid.append((checked[0] + 0.02 * len(terms), terms, checked[1]))
        best = {bool(formula.factors): formula for *_, formula in sorted(valid, key=lambda v: v[:2], reverse=True)}
        others = _nearest(target, list(numbers), NEARBY)
        formulas += [
            _with_rare_terms(formula, table, others) for formula in best.values()
        ]  # with a product and without
    # A product has one form only, so it has the first choice of a target.
    formulas.sort(key=lambda f: (_is_too_coarse(f, numbers), f.signs.count(-1), -f.target))
    formulas.sort(key=lambda f: (len(f.amounts) > 1, not f.factors))

    independent: list[Formula] = []
    for formula in formulas:
        if not _can_join(formula, independent):
            continue
        equations = [_coefficients(other) for other in (*independent, formula)]
        terms_used = list({term for equation in equations for term in equation})
        matrix = [[equation.get(term, 0) for term in terms_used] for equation in equations]
        if np.linalg.matrix_rank(matrix) == len(equations):
            independent.append(formula)
    return independent


def _coefficients(formula: Formula) -> dict[tuple[int, ...], int]:
    """A product counts as a term of its own."""
    coefficients: dict[tuple[int, ...], int] = {(c,): sign for c, sign in zip(formula.sources, formula.signs) if sign}
    return coefficients | {(formula.target,): -1} | ({tuple(formula.factors): 1} if formula.factors else {})


def find_orders(columns: Sequence[Column], table: np.ndarray) -> Iterator[Order]:
    dates = {c: column for c, column in enumerate(columns) if isinstance(column, Numbers) and column.kind == "date"}
    for target, end in reversed(list(dates.items())[:MAX_TARGETS]):
        candidates = []
        for source in _nearest(target, list(dates), NEARBY):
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


def _filled[L: Lookup](lookup: L, column: Column, table: np.ndarray, people: np.ndarray) -> L | None:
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
            if filled := _filled(lookup, columns[target], table, people):
                yield filled

    for target in reversed(range(len(columns))[-MAX_TARGETS:]):
        singles = list(holding(target, combinations(_nearest(target, keys, NEARBY), 1)))
        yield from singles
        # A category that two others decide is filled better by the network, which does not build on guessed keys.
        if not singles and isinstance(columns[target], Numbers):
            yield from holding(target, combinations(_nearest(target, keys, PAIRED), 2))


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
    dates = {c: column for c, column in enumerate(columns) if isinstance(column, Numbers) and column.kind == "date"}
    labels = [c for c, column in enumerate(columns) if column.kind not in ("date", "real")]
    screened = table[:, :SCREENED_ROWS]

    def named_parts(source: int, zone: str) -> Iterator[DatePart]:
        for target in _nearest(source, labels, NEARBY):
            for part, size in CYCLES.items():
                if filled := _filled(
                    DatePart(target, [source], [], [size], part, zone), columns[target], table, people
                ):
                    yield filled

    def n_agreeing(source: int, zone: str, named: Sequence[DatePart]) -> int:
        """The cells that are as the date says, on this clock."""
        repeated = _repeated_parts(source, zone, _nearest(source, labels, NEARBY), screened)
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
        rules += _repeated_parts(source, zone, _nearest(source, labels, NEARBY), table)
        rules += named_parts(source, zone) if zone else named
    return sorted(rules, key=lambda rule: -rule.holds * rule.n_rows)


def find_curves(columns: Sequence[Column], table: np.ndarray, rules: Sequence[Rule]) -> list[Curve]:
    """The tightest form of each relation that the `rules` do not have."""
    numbers = _amounts(columns)
    found: list[tuple[float, Curve]] = []
    for target in [c for c in numbers if all(rule.target != c for rule in rules)][-MAX_CURVED:]:
        nearby = {c: numbers[c] for c in (target, *_nearest(target, list(numbers), PAIRED))}
        found += curves_for(target, nearby, table)
    curves: list[Curve] = []
    for _, curve in sorted(found, key=lambda entry: entry[0]):
        is_new = all(len({*curve.members} & {*rule.members}) < 2 for rule in (*rules, *curves))
        if is_new and _can_join(curve, [*rules, *curves]):
            curves.append(curve)
    return curves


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
        if _can_join(rule, list(rules.values())):
            rules[rule.target] = rule
    rules |= {curve.target: curve for curve in find_curves(columns, table, list(rules.values()))}
    return [rules[target] for target in sorted(rules)]


def _can_join(new: Rule, rules: Sequence[Rule]) -> bool:
    if any(rule.target == new.target for rule in rules):
        return False
    try:
        TopologicalSorter({rule.target: rule.sources for rule in (*rules, new)}).prepare()
    except CycleError:
        return False
    return True
