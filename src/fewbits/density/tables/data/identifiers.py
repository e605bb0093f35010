"""Columns whose values each stand for one person or account, and how many people stand behind a value.

Such a column may repeat and may have any name, so it is known by its values and by the columns that it decides. A
patient decides a date of birth, where a product decides a price and a zone a borough. In doubt it is taken for people.
"""

import re
from collections.abc import Sequence

import numpy as np

from fewbits.density.tables.data.cells import Cells
from fewbits.density.tables.data.names import EVERYDAY_WORDS, share_of_names
from fewbits.density.tables.data.things import are_listed_things

MIN_PEOPLE = 3  # a value that fewer share could be personal
FEW_PEOPLE = 5  # with fewer, hardly any value would be shared by enough of them
SOME_VALUES, MANY_VALUES = 10, 30
FEW_ROWS_EACH = 20
MIN_REPEATS = 20  # rows that repeat a key, to show that it decides another column
SOME_NAMES, LIKELY_NAMES, SURELY_NAMES = 0.3, 0.5, 0.8  # see `share_of_names`

NAMED_AS_PERSON = re.compile(
    r"\b(patient|customer|client|employee|member|user|person|student|pupil|subject|participant|respondent|owner|holder"
    r"|buyer|driver|doctor|physician|nurse|author|guest|tenant|donor|passenger|applicant|account|login|manager|teacher"
    r"|salesperson)s?( name)?$"
)
_PRODUCT_CODE = r"sku|ean|upc|gtin|isbn|asin|barcode|stock ?code"
_CLEAR_THING = (
    r"borough|neighbou?rhood|city|town|village|state|province|country|county|continent|nationality|citizenship|language"
    r"|airport|brand|make|manufacturer|colou?r|material|ingredient|flavou?r|species|breed|genre|industry|currency"
    r"|occupation|profession|job( title| role)?|diagnos[ie]s|disease|icd ?(9|10|11)?|procedure|drug|medication"
    r"|stadt|bundesland|land|beruf|marke|diagnose|ville|pays|marque|ciudad|país|marca|città|cidade"
)
_THING = (
    rf"{_CLEAR_THING}|zone|region|district|station|location|origin|destination|store|branch|department|team|product"
    r"|item|article|part|model|category|type|grade|zip|zipcode|postcode|(zip|post|postal) code"
)
_QUALIFIER = r"s?( name| ?\d| of \w+)?$"
NAMED_AS_THING_CODE = re.compile(rf"\b({_PRODUCT_CODE}|({_PRODUCT_CODE}|{_THING}) ?(code|id|key|no|number))$")
NAMED_AS_THING = re.compile(rf"\b({_THING}){_QUALIFIER}|{NAMED_AS_THING_CODE.pattern}")
NAMED_CLEARLY_AS_THING = re.compile(rf"\b({_CLEAR_THING})({_QUALIFIER}| ?code$)")  # a team or a model may be a person
NAMED_AS_PRODUCT_FACT = re.compile(r"\b(price|msrp|unit cost|(product|item)( name| description)?)$")
NAMED_AS_BIRTH = re.compile(r"birth|\b(born|dob)\b")
NAMED_AS_TRAIT = re.compile(rf"{NAMED_AS_BIRTH.pattern}|\b(age|blood (type|group)|ethnicity)$")
NAMED_AS_PRIVATE_FACT = re.compile(
    r"\b(diagnos|disease|condition|illness|allerg|medication|treatment|salary|wage|income|religio|marital|sex|gender)"
)
NAMED_AS_SEX = re.compile(r"\b(sex|gender)$")

TIME_OR_BAND = r"\d\d?:\d\d.*|(19|20)\d\d[-/ ]?([QW]\d\d?|[-/]\d\d)|\w{2,9}[-/ ](19|20)\d\d|\d{1,3} ?[-–] ?\d{1,3}"
PRODUCT_CODE = r"(?i)(sku|prod|item)[-_ ]?\d.*"
PROPER_NOUN = r"[A-ZÀ-Þ][A-Za-zÀ-ÿ'’-]{3,}"
SEVERAL_WORDS = r"[^\s\d]+( [^\s\d]+){1,2}"


def _share_matching(cells: Cells, pattern: str) -> float:
    return float(cells.texts[:500].str.fullmatch(pattern).mean())


def _are_evenly_spread(counts: np.ndarray) -> bool:
    """Places and products have a few values that take most rows."""
    n_rows = float(counts.sum())
    effective_values = n_rows * (n_rows - 1) / max(1.0, np.sum(counts * (counts - 1.0)))
    return effective_values > len(counts) / 2


def _decided_values(key: Cells, other: Cells) -> np.ndarray | None:
    """The other column's code for each value of the key, if rows that share a key nearly always agree on it."""
    known = (key.codes >= 0) & (other.codes >= 0)
    keys, others = key.codes[known], other.codes[known]
    table = np.full(len(key.values), -1)
    table[keys] = others
    n_repeats = len(keys) - np.sum(table >= 0)
    if other is key or n_repeats < MIN_REPEATS:
        return None
    n_by_chance = n_repeats * (1 - np.sum((np.bincount(others) / len(others)) ** 2))  # of disagreements
    is_decided = n_by_chance >= MIN_REPEATS / 4 and np.sum(table[keys] != others) < 0.1 * n_by_chance
    return table if is_decided else None


def _are_products(cells: Cells, decided: Sequence[Cells]) -> bool:
    """An account decides a price too, but as one of a few plans."""
    facts = [other for other in decided if NAMED_AS_PRODUCT_FACT.search(other.label)]
    has_own_fact = any(len(other.values) > len(cells.values) / 4 for other in facts)
    return has_own_fact or _share_matching(cells, PRODUCT_CODE) >= 0.9


def _are_unlisted_surnames(cells: Cells, decided: Sequence[Cells], share: float) -> bool:
    """Proper nouns with about as many rows each, that decide something about a person.

    If a fair `share` are listed names, that may be anything but a place or their own code.
    """
    words = set(cells.label.split())
    labels = [other.label for other in decided if words.isdisjoint(other.label.split())]
    decide_a_fact = not all(map(NAMED_AS_THING.search, labels))
    return (
        (any(map(NAMED_AS_PRIVATE_FACT.search, labels)) or (decide_a_fact and share >= SOME_NAMES))
        and _share_matching(cells, PROPER_NOUN) >= 0.8
        and cells.texts.str.casefold().isin(EVERYDAY_WORDS).mean() < 0.3
        and _are_evenly_spread(cells.counts)
    )


def _are_many_people(cells: Cells) -> bool:
    has_few_rows_each = cells.counts.mean() <= FEW_ROWS_EACH and _are_evenly_spread(cells.counts)
    are_serial_numbers = _share_matching(cells, r".*\d.*") >= 0.9
    return has_few_rows_each or are_serial_numbers or _share_matching(cells, SEVERAL_WORDS) >= 0.9


def _look_like_people(cells: Cells, decided: Sequence[Cells], are_products: bool) -> bool:
    n_values, share = len(cells.values), share_of_names(cells.texts)
    if share >= LIKELY_NAMES and share * n_values > 1:
        return True
    if are_products:
        return False
    return _are_unlisted_surnames(cells, decided, share) or (n_values > MANY_VALUES and _are_many_people(cells))


def words_stand_for_people(cells: Cells, others: Sequence[Cells], dates: Sequence[Cells]) -> bool:
    """The strongest evidence comes first."""
    n_values = len(cells.values)
    if NAMED_AS_PERSON.search(cells.label):  # a few plain words, such as new and returning, are kinds of people
        are_plain_words = _share_matching(cells, "[a-z -]+") == 1
        if n_values > SOME_VALUES or (n_values >= MIN_PEOPLE and not are_plain_words):
            return True

    candidates = dict.fromkeys([*others, *dates]) if n_values >= FEW_PEOPLE else {}
    decided = [other for other in candidates if _decided_values(cells, other) is not None]
    facts = [other.label for other in decided if not NAMED_AS_THING.search(other.label)]  # not "country of birth"
    if any(map(NAMED_AS_BIRTH.search, facts)):
        return True
    has_trait = any(map(NAMED_AS_TRAIT.search, facts))
    has_trait |= n_values > SOME_VALUES and any(map(NAMED_AS_SEX.search, facts))
    are_products = _are_products(cells, decided)
    is_clear = bool(NAMED_CLEARLY_AS_THING.search(cells.label))
    has_own_date = any(other in dates and len(other.values) > 0.7 * n_values for other in decided)

    if has_own_date and not are_products and not is_clear:
        are_suspect = True
    elif _share_matching(cells, TIME_OR_BAND) == 1:
        are_suspect = False
    elif NAMED_AS_THING.search(cells.label):  # many towns and brands are called after people
        share = share_of_names(cells.texts, min_words=2 if is_clear and not has_trait else 1)
        are_suspect = n_values >= FEW_PEOPLE and share >= (LIKELY_NAMES if has_trait else SURELY_NAMES)
    else:
        are_suspect = has_trait or _look_like_people(cells, decided, are_products)
    return are_suspect and not are_listed_things(cells.texts)


def numbers_stand_for_people(cells: Cells, numbers: np.ndarray, others: Sequence[Cells], has_key: bool) -> bool:
    """Whole numbers that decide another column with no regard to their size are labels, not amounts.

    Unless they are consecutive, they could as well be salaries. So they are taken for those if the table `has_key`.
    """
    if len(numbers) <= SOME_VALUES or NAMED_AS_THING.search(cells.label):
        return False
    if NAMED_AS_PERSON.search(cells.label) and not cells.label.endswith("s"):  # "passengers" is a count
        return True
    if len(numbers) <= MANY_VALUES:  # so few are as likely a code for something else
        others = [other for other in others if NAMED_AS_TRAIT.search(other.label)]
    low, high = np.nanmin(numbers), np.nanmax(numbers)
    are_years = low >= 1800 and high <= 2100
    are_consecutive = high - low < 1.5 * len(numbers)
    are_of_one_length = low >= 10**4 and int(np.log10(low)) == int(np.log10(high))
    could_be_serial = are_of_one_length and not has_key and np.mean(numbers % 10 == 0) < 0.5
    if are_years or not (are_consecutive or could_be_serial):
        return False
    for other in others:
        if (table := _decided_values(cells, other)) is not None:
            ranks = (other.values if other.is_number else other.texts).rank().to_numpy()
            changes = np.diff(ranks[table[np.argsort(numbers)]])
            if min(np.mean(changes > 0), np.mean(changes < 0)) > 0.15:
                return True
    return False


def people_of(identifiers: Sequence[Cells], n_rows: int) -> np.ndarray:
    """(keys, rows): a number for each person, by each identifier that repeats. An empty cell is a person apart."""
    repeating = [cells for cells in identifiers if FEW_PEOPLE <= len(cells.values) < cells.counts.sum()]
    keys = [np.where(cells.codes >= 0, cells.codes, n_rows + np.arange(n_rows)) for cells in repeating]
    return np.array(keys, np.int64).reshape(len(keys), n_rows)


def count_people(codes: np.ndarray, n_values: int, people: np.ndarray) -> np.ndarray:
    """How many different people have each value. `codes` gives each row's value, or −1."""
    known = codes >= 0
    counts = np.bincount(codes[known], minlength=n_values)
    for person in people:
        pairs = np.unique(person[known] * n_values + codes[known])
        counts = np.minimum(counts, np.bincount(pairs % n_values, minlength=n_values))
    return counts
