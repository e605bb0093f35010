"""What kind of thing a column holds."""

import re

import numpy as np

from fewbits.density.tables.columns import Categories, Column, Numbers
from fewbits.density.tables.spelling import TRUTHS, Cells, Spelling, name_key

CATEGORIES, NUMBERS, LEFT_OUT = ("category", "boolean"), ("integer", "real", "date"), ("identifier", "text", "ignored")
KINDS = *CATEGORIES, *NUMBERS, *LEFT_OUT
MOSTLY = 0.9  # the other cells are then mistakes to report, not a sign of another kind
MANY_VALUES = 30
_PERSONAL = r"e ?mail|(tele)?phone|mobile|ssn|iban|passport|password|address|(first|last|full|user|sur) ?name"
PERSONAL = re.compile(rf"\b({_PERSONAL})( (no|number))?$")
NAMED_AS_KEY = re.compile(
    r"\b(id|uuid|guid|key|name|token|index|unnamed: \d+|(account|card|serial|order) (no|number))$"
)
NAMED_AS_CODE = re.compile(r"\b(zip|zipcode|postcode|code)$")
NAMED_AS_TEXT = re.compile(r"\b(notes?|comments?|remarks?|description|message|text|review|feedback)$")


def _words(name: object) -> str:
    return name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)))


def _of_whole_numbers(name: str, numbers: np.ndarray, counts: np.ndarray) -> str:
    distinct, (low, high) = len(numbers), np.abs([numbers.min(), numbers.max()])
    unique = distinct >= max(10, 0.95 * counts.sum())
    if (NAMED_AS_KEY.search(name) and (unique or distinct > MANY_VALUES)) or (PERSONAL.search(name) and low > 999):
        return "identifier"
    numbered, of_one_length = np.ptp(numbers) < 1.2 * distinct, low >= 1e7 and int(np.log10(low)) == int(np.log10(high))
    if (unique and numbered and distinct > MANY_VALUES) or (
        of_one_length and np.mean(numbers % 100 == 0) < 0.5 < distinct / 20
    ):
        return "identifier"
    return "category" if NAMED_AS_KEY.search(name) or NAMED_AS_CODE.search(name) else "integer"


def _of_words(name: str, cells: Cells) -> str:
    texts, counts = cells.texts, cells.counts
    if texts.str.contains(r"\S@\S+\.\w|^https?://|[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-|[0-9][-0-9 ]{8}[0-9]").mean() > 0.3:
        return "identifier"
    many, words = len(texts) > MANY_VALUES, float(texts.str.count(r"\s+").mean()) + 1
    mostly_new = len(texts) > max(5, 0.5 * counts.sum()) or counts.max() == 1
    if NAMED_AS_TEXT.search(name) and (words >= 3 or many):
        return "text"
    if mostly_new or (words >= 4 and (many or np.mean(counts == 1) > 0.5)):
        return "text" if words >= 4 else "identifier"
    return (
        "identifier"
        if (PERSONAL.search(name) and len(texts) > 5) or (NAMED_AS_KEY.search(name) and many)
        else "category"
    )


def kind_of(cells: Cells, spelling: Spelling) -> str:
    name = _words(cells.column.name)
    if not name or not len(cells.values) or (not cells.is_number and cells.blank.all()):
        return "ignored"
    if cells.is_date:
        return "date"
    if len(cells.values) <= 6 and set(cells.texts.str.lower()) <= TRUTHS.keys():
        return "boolean"
    if not cells.is_number:
        numeric = cells.maybe_numeric
        share, padded = cells.share(numeric), cells.texts.str.fullmatch(r"0\d+|\+\d[\d ]{7,}").any()
        if padded or not (share == 1 or (share >= MOSTLY and numeric.sum() > 10)):
            is_date = any(cells.share(np.isfinite(cells.seconds(form))) >= MOSTLY for form in cells.date_formats())
            return "date" if is_date else _of_words(name, cells)
    if cells.column.dtype == "category":
        return "category"
    known = np.isfinite(numbers := spelling.numbers(cells))
    is_float = cells.values.dtype.kind == "f" or (not cells.is_number and cells.texts.str.contains("[eE]").any())
    if np.all(numbers[known] % 1 == 0) and not (is_float and np.abs(numbers[known]).max() > 2**63):
        return _of_whole_numbers(name, numbers[known], cells.counts[known])
    return "real"


def column_of(cells: Cells, kind: str, spelling: Spelling) -> Column:
    return Categories.of(cells, kind) if kind in CATEGORIES else Numbers.of(cells, kind, spelling)
