"""What kind of thing a column holds."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from fewbits.density.tables.data.cells import TRUTHS, Cells, Spelling
from fewbits.density.tables.data.contacts import NAMED_AS_PERSONAL, are_contact_details
from fewbits.density.tables.data.identifiers import (
    MANY_VALUES,
    NAMED_AS_THING,
    NAMED_AS_THING_CODE,
    NAMED_CLEARLY_AS_THING,
    numbers_stand_for_people,
    words_stand_for_people,
)
from fewbits.density.tables.data.things import are_listed_things

CATEGORIES = "category", "boolean"
NUMBERS = "integer", "real", "date"
LEFT_OUT = "identifier", "text", "ignored"
KINDS = *CATEGORIES, *NUMBERS, *LEFT_OUT
MOSTLY = 0.9  # the other cells are then mistakes to report, not a sign of another kind
NEIGHBOURS = 32  # on each side, among which a column's dependents are sought
NAMED_AS_KEY = re.compile(
    r"^index$|\b(id|uuid|guid|key|name|token|unnamed: \d+|(account|card|serial|order) (no|number))$"
)
NAMED_AS_CODE = re.compile(r"\b(zip|zipcode|postcode|code)$")
NAMED_AS_TEXT = re.compile(r"\b(notes?|comments?|remarks?|description|message|text|review|feedback)$")


def _of_whole_numbers(name: str, numbers: np.ndarray, counts: np.ndarray) -> str:
    n_distinct = len(numbers)
    low, high = np.abs([numbers.min(), numbers.max()])
    unique = n_distinct >= max(10, 0.95 * counts.sum())
    many = n_distinct > MANY_VALUES
    if NAMED_AS_THING_CODE.search(name) and not unique:
        return "category"
    if (NAMED_AS_KEY.search(name) and (unique or many)) or (NAMED_AS_PERSONAL.search(name) and low > 999):
        return "identifier"
    consecutive = np.ptp(numbers) < 1.2 * n_distinct
    of_one_length = low >= 1e7 and int(np.log10(low)) == int(np.log10(high))
    mostly_round = np.mean(numbers % 100 == 0) >= 0.5
    if (unique and consecutive and many) or (of_one_length and not mostly_round and n_distinct > 10):
        return "identifier"
    return "category" if NAMED_AS_KEY.search(name) or NAMED_AS_CODE.search(name) else "integer"


def _of_words(name: str, cells: Cells) -> str:
    texts, counts = cells.texts, cells.counts
    if are_contact_details(cells):
        return "identifier"
    if NAMED_CLEARLY_AS_THING.search(name) and counts[counts > 1].sum() > counts.sum() / 3:
        return "category"
    many = len(texts) > MANY_VALUES
    n_words = float(texts.str.count(r"\s+").mean()) + 1
    mostly_new = len(texts) > max(5, 0.5 * counts.sum()) or counts.max() == 1
    if NAMED_AS_TEXT.search(name) and (n_words >= 3 or many):
        return "text"
    if mostly_new or (n_words >= 4 and (many or np.mean(counts == 1) > 0.5)):
        return "text" if n_words >= 4 else "identifier"
    is_key = many and NAMED_AS_KEY.search(name) and not NAMED_AS_THING.search(name)
    is_personal = NAMED_AS_PERSONAL.search(name) and len(texts) > 5 and not are_listed_things(texts)
    return "identifier" if is_key or is_personal else "category"


def _holds_numbers(cells: Cells, spelling: Spelling) -> bool:
    if cells.texts.str.fullmatch(r"0\d+|\+\d[\d ]{7,}").any():
        return False
    numeric = cells.maybe_numeric
    share = cells.share(numeric)
    # "1, 2, 3+" are categories. Only an audit, which reports them, takes stray words for slips among so few numbers.
    only_strays = not spelling.strict and cells.counts[~numeric & ~cells.blank].max(initial=0) < 3
    return share == 1 or (share >= MOSTLY and (numeric.sum() > 10 or only_strays))


def kind_of(cells: Cells, spelling: Spelling) -> str:
    """As far as the column alone shows."""
    name = cells.label
    if not name or not len(cells.values) or cells.is_binary or cells.blank.all():
        return "ignored"
    if cells.is_date or cells.are_compact_dates:
        return "date"
    if len(cells.values) <= 6 and set(cells.texts.str.lower()) <= TRUTHS.keys():
        return "boolean"
    if not cells.is_number and not _holds_numbers(cells, spelling):
        is_date = any(cells.share(np.isfinite(cells.seconds(form))) >= MOSTLY for form in cells.date_formats())
        return "date" if is_date else _of_words(name, cells)
    if cells.column.dtype == "category":
        return "category"
    numbers = spelling.lenient().numbers(cells)
    known = np.isfinite(numbers)
    if not known.any() or np.any(numbers[known] % 1 != 0):
        return "real"
    is_float = cells.values.dtype.kind == "f" or (not cells.is_number and cells.texts.str.contains(r"\d[eE]").any())
    if is_float and np.abs(numbers[known]).max() > 2**63:
        return "real"
    return _of_whole_numbers(name, numbers[known], cells.counts[known])


def kinds_of(table: Sequence[Cells], spelling: Spelling, given: Mapping[int, str]) -> list[str]:
    """Each column's kind, unless it is `given` by its position."""
    kinds = [
        given[c] if c in given and not cells.blank.all() else kind_of(cells, spelling) for c, cells in enumerate(table)
    ]
    dates = [cells for cells, kind in zip(table, kinds) if kind == "date"]

    def near(c: int) -> Sequence[Cells]:
        return table[max(0, c - NEIGHBOURS) : c + NEIGHBOURS]

    for c, cells in enumerate(table):
        if c not in given and kinds[c] == "category" and words_stand_for_people(cells, near(c), dates):
            kinds[c] = "identifier"
    has_key = any(kind == "identifier" and np.mean(cells.counts > 1) > 0.3 for cells, kind in zip(table, kinds))
    for c, cells in enumerate(table):
        is_open = c not in given and kinds[c] == "integer"
        if is_open and numbers_stand_for_people(cells, spelling.lenient().numbers(cells), near(c), has_key):
            kinds[c], has_key = "identifier", True
    return kinds
