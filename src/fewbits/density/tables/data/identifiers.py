"""Columns whose values each stand for one person or account, and how many people stand behind a value.

Such a column may repeat and may have any name, so it is known by its values: they look like names or serial numbers;
or there are many, each in a few rows; or each goes with one date, as a person does with a date of birth.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fewbits.density.tables.data.cells import Cells

MIN_PEOPLE = 3  # a value that fewer share could be personal
FEW_PEOPLE = 5  # with fewer, hardly any value would be shared by enough of them
MANY_VALUES = 30
FEW_ROWS_EACH = 20
NAMED_AS_PERSON = re.compile(
    r"\b(patient|customer|client|employee|member|user|person|student|pupil|subject|participant|respondent|owner|holder"
    r"|buyer|driver|doctor|physician|nurse|author|guest|tenant|donor|passenger|applicant|account|login)s?( name)?$"
)
NAMED_AS_THING = re.compile(
    r"\b(zone|city|town|state|country|county|region|district|station|airport|product|item|brand|model|species|category"
    r"|type|occupation|language|zip|zipcode|postcode|(zip|post|postal) code)s?( name)?$"
)
TIME_OR_BAND = r"\d\d?:\d\d.*|(19|20)\d\d[-/ ]?([QW]\d\d?|[-/]\d\d)|\w{2,9}[-/ ](19|20)\d\d|\d{1,3} ?[-–] ?\d{1,3}"
NAME_FORMS = (
    r"(?i:dr|mr|mrs|ms|miss|mx|prof|sir|rev|herr|frau|mme|sra?)\.? \S.*",  # a title
    r"([A-ZÀ-Þ]\.[ -]?){1,3}[A-ZÀ-Þ].+|[A-ZÀ-Þ]\S+,? ([A-ZÀ-Þ]\. ?){1,3}",  # initials
    r"[王李张張刘劉陈陳杨楊黄黃赵趙吴吳周徐孙孫马馬朱胡郭何林高罗羅郑鄭梁谢謝宋唐许許韩韓冯馮邓鄧曹彭曾肖田董潘袁蔡].{1,2}",
    r"(佐藤|鈴木|高橋|田中|伊藤|渡辺|山本|中村|小林|加藤|吉田|山田).{0,4}|[김이박최정강조윤장임한오서신권]..",
)
GIVEN_NAMES = frozenset(
    """aaron adam ahmed aisha alan alex ali alice amanda amir amy ana andrea andrew angela ann anna anne anthony ben
    barbara betty bob brian carlos carol catherine chen chloe chris christopher claire clara dan daniel dave david
    deborah diego donald donna edward elena elizabeth ella emily emma eric eva eve fatima frank gary george grace hana
    hannah hans harry helen henry hiroshi hugo ian ibrahim isabel ivan jack jacob james jan jane jason jean jennifer
    jessica jim joe john jorge jose joseph joshua juan julia julie karen karl kate kenneth kevin kim kimberly laura lena
    leo liam linda lisa lucas lucy luis margaret maria marie mark marta martin mary matthew mei melissa mia michael
    michelle mike mohammed muhammad nancy nicole nina noah olga oliver olivia omar oscar patricia patrick paul pedro
    peter pierre priya rachel rahul raj rebecca richard robert rosa ruth ryan sam samuel sandra sara sarah scott sofia
    sophie stephen steven susan thomas tim tom wei william yuki yusuf zoe""".split()  # noqa: SIM905
)


def _look_like_names(texts: pd.Series) -> bool:
    words = texts[:500].str.casefold().str.findall(r"[^\W\d_]+")
    has_given_name = np.mean([not GIVEN_NAMES.isdisjoint(name) for name in words])
    has_form = np.mean([any(re.fullmatch(form, text) for form in NAME_FORMS) for text in texts[:500]])
    if has_form > 0.5 or (len(texts) >= MIN_PEOPLE and has_given_name >= 0.3):
        return True
    two_words = np.mean([2 <= len(name) <= 3 for name in words])
    return len(texts) > MANY_VALUES and bool(two_words >= 0.9)


def _look_like_serial_numbers(texts: pd.Series) -> bool:
    return len(texts) > MANY_VALUES and texts[:500].str.contains(r"\d").mean() >= 0.9


def _are_thinly_spread(counts: np.ndarray) -> bool:
    """Places and products have a few values that take most rows. People have a few rows each."""
    n_rows = float(counts.sum())
    effective_values = n_rows * (n_rows - 1) / max(1.0, np.sum(counts * (counts - 1.0)))
    return len(counts) > MANY_VALUES and n_rows <= FEW_ROWS_EACH * len(counts) and effective_values > len(counts) / 2


def _decided_values(key: Cells, other: Cells) -> np.ndarray | None:
    """The other column's code for each value of the key, if rows that share a key nearly always agree on it."""
    known = (key.codes >= 0) & (other.codes >= 0)
    keys, others = key.codes[known], other.codes[known]
    table = np.full(len(key.values), -1)
    table[keys] = others
    n_repeats = len(keys) - np.sum(table >= 0)
    if n_repeats < 20:
        return None
    n_by_chance = n_repeats * (1 - np.sum((other.counts / other.counts.sum()) ** 2))
    return table if np.sum(table[keys] != others) < 0.1 * n_by_chance else None


def _has_a_date_each(key: Cells, dates: Sequence[Cells]) -> bool:
    tables = (_decided_values(key, date) for date in dates)
    return any(table is not None and len(np.unique(table)) > 0.7 * len(table) for table in tables)


def words_stand_for_people(name: str, cells: Cells, dates: Sequence[Cells]) -> bool:
    n_values = len(cells.values)
    if NAMED_AS_PERSON.search(name):  # a few plain words, such as new and returning, are kinds of people
        are_plain_words = cells.texts[:10].str.fullmatch("[a-z -]+").all()
        if n_values > 10 or (n_values >= MIN_PEOPLE and not are_plain_words):
            return True
    if n_values >= FEW_PEOPLE and _has_a_date_each(cells, dates):
        return True
    if NAMED_AS_THING.search(name):
        return False
    if cells.texts[:500].str.fullmatch(TIME_OR_BAND).all():
        return False
    return _look_like_names(cells.texts) or _look_like_serial_numbers(cells.texts) or _are_thinly_spread(cells.counts)


def numbers_stand_for_people(
    name: str, cells: Cells, numbers: np.ndarray, others: Sequence[Cells], has_key: bool
) -> bool:
    """Whole numbers that decide another column with no regard to their size are labels, not amounts.

    Unless they are consecutive, they could as well be salaries. So they are taken for those if the table `has_key`.
    """
    if len(numbers) <= MANY_VALUES or NAMED_AS_THING.search(name):
        return False
    if NAMED_AS_PERSON.search(name) and not name.endswith("s"):  # "passengers" is a count
        return True
    are_years = np.nanmin(numbers) >= 1800 and np.nanmax(numbers) <= 2100
    of_one_length = np.nanmin(numbers) >= 10**4 and len(set(np.log10(numbers[numbers > 0]).astype(int))) == 1
    consecutive = np.nanmax(numbers) - np.nanmin(numbers) < 1.5 * len(numbers)
    if are_years or not (consecutive or (of_one_length and not has_key and np.mean(numbers % 10 == 0) < 0.5)):
        return False
    for other in others:
        if other is not cells and (table := _decided_values(cells, other)) is not None:
            ranks = other.values.rank().to_numpy() if other.is_number else other.texts.rank().to_numpy()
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
