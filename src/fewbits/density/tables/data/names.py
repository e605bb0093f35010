"""Whether texts are people's names: by their form, or by Faker's lists of names in many languages."""

import re
import unicodedata
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

import numpy as np
import pandas as pd

FORMS = (
    r"(?i:dr|mr|mrs|ms|miss|mx|prof|sir|rev|herr|frau|mme|sra?)\.? \S.*",  # a title
    r"([A-ZÀ-Þ]\.[ -]?){1,3}[A-ZÀ-Þ].+|[A-ZÀ-Þ]\S+,? ([A-ZÀ-Þ]\. ?){1,3}",  # initials
    r"[王李張张刘劉陈陳杨楊黄黃赵趙吴吳周徐孙孫马馬朱胡郭何林高罗羅郑鄭梁谢謝宋唐许許韩韓冯馮邓鄧曹彭曾肖田董潘袁蔡].{1,2}",
    r"(佐藤|鈴木|高橋|田中|伊藤|渡辺|山本|中村|小林|加藤|吉田|山田).{0,4}|[김이박최정강조윤장임한오서신권]..",
)
PARTICLES = frozenset("al bin da das de del della den der di do dos du el la le mac mc te ten ter van von zu".split())  # noqa: SIM905
STROKED = str.maketrans("łøđı", "lodi")  # letters that Unicode does not take apart
LONGEST_NAME = 40
CODE = r"[A-Z]{1,3}|[a-z]{1,2}"
# In a table these are far more often a category than a name.
EVERYDAY_WORDS = frozenset(
    """black white brown green gray grey red blue orange silver gold golden pink rose north south east west
    spring summer autumn fall winter january february march april may june july august september october november
    december monday tuesday wednesday thursday friday saturday sunday sun day night low high small large long short
    little young old new good fair best poor male female man child cash card check sales english french german
    wood glass stone brick steel cotton snow rain storm urban rural""".split()  # noqa: SIM905
)


def faker_lists(topic: str, pattern: str) -> set[str]:
    """The texts, in every language, of Faker's lists on a topic whose names match the pattern."""
    package = import_module(f"faker.providers.{topic}")  # with its lists, it takes half a second
    texts: set[str] = set()
    for locale in iter_modules(package.__path__):
        provider = import_module(f"{package.__name__}.{locale.name}").Provider
        for attribute, values in vars(provider).items():
            if re.search(pattern, attribute) and isinstance(values, tuple | list | dict):
                texts.update(value.casefold() for value in values if isinstance(value, str))
    return texts


@cache
def _listed() -> frozenset[str]:
    countries = import_module("faker.providers.date_time").Provider.countries
    places = {place.casefold() for country in countries for place in (country.name, country.capital)}
    return frozenset(faker_lists("person", "(first|last).*names") - places - EVERYDAY_WORDS)


def _plain(text: str) -> str:
    """As in a login: no accents, spaces or other marks."""
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKD", text.translate(STROKED))))


@cache
def _plainly_listed() -> frozenset[str]:
    return frozenset(map(_plain, _listed()))


def _is_surname(word: str) -> bool:
    """Perhaps after particles, or the second of two names."""
    listed = _plainly_listed()
    if len(word) > 2 and word in listed:
        return True
    starts = (i for i in range(2, len(word) - 2) if word[:i] in PARTICLES or (i > 3 and word[:i] in listed))
    return any(len(word) - i > 3 and _is_surname(word[i:]) for i in starts)


def _likeness_run_together(word: str) -> float:
    """Such as andreaanderson, jandevries or aanderson. Short names turn up inside too many ordinary words.

    If only one end is a listed name it counts by half, as it would with a space.
    """
    word, listed = _plain(word) if word.replace("'", "").isalpha() else "", _plainly_listed()
    if not 6 < len(word) <= LONGEST_NAME:
        return 0.0
    if word in listed or word[1:] in listed:
        return 1.0
    halves = [(word[:i], word[i:]) for i in range(3, len(word) - 3)] if len(word) > 7 else []
    if any(first in listed and _is_surname(last) for first, last in halves):
        return 1.0
    return 0.5 * any(
        (len(first) > 3 and first in listed) or (len(last) > 4 and last in listed) for first, last in halves
    )


def _words(text: str) -> list[str]:
    """AndreaAnderson92 is andrea and anderson; McDonald is one word. Initials are dropped."""
    if text.casefold() in _listed():
        return [text.casefold()]
    text = re.sub(r"(?<=\w[a-zß-ÿ])(?<!Mc)(?<!Mac)(?=[A-ZÀ-Þ])|(?<=\b[A-ZÀ-Þ])(?=[A-ZÀ-Þ][a-zß-ÿ]{2})", " ", text)
    text = re.sub(r"(?<=[^\W\d]{4})\d{1,4}$", "", text)
    return [word for word in re.split(r"[\s,._-]+", text.casefold()) if len(word) > 1]


def _likeness(text: str, min_words: int) -> float:
    if any(re.fullmatch(form, text) for form in FORMS):
        return 1.0
    words = _words(text)
    if re.fullmatch(CODE, text) or not words:
        return 0.0
    if len(words) == 1 and words[0] not in _listed():
        return _likeness_run_together(words[0])
    return sum(word in _listed() for word in words) / max(len(words), min_words)


def share_of_names(texts: pd.Series, min_words: int = 1) -> float:
    """From 0 to 1. A text with no telling form counts by the share of its words that are listed.

    With `min_words` 2, only a full name counts in full.
    """
    return float(np.mean([_likeness(text, min_words) for text in texts[:500]]))
