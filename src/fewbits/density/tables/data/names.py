"""Whether texts are people's names: by their form, or by Faker's lists of names in many languages."""

import re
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
CODE = r"[A-Z]{1,3}|[a-z]{1,2}"
# In a table these are far more often a category than a name.
EVERYDAY_WORDS = frozenset(
    """black white brown green gray grey red blue orange silver gold golden pink rose north south east west
    spring summer autumn fall winter january february march april may june july august september october november
    december monday tuesday wednesday thursday friday saturday sunday sun day night low high small large long short
    little young old new good fair best poor male female man child cash card check sales english french german
    wood glass stone brick steel cotton snow rain storm""".split()  # noqa: SIM905
)


@cache
def _listed_names() -> frozenset[str]:
    from faker.providers import date_time, person  # with its lists, it takes half a second

    names: set[str] = set()
    for locale in iter_modules(person.__path__):
        provider = import_module(f"{person.__name__}.{locale.name}").Provider
        for attribute, values in vars(provider).items():
            if re.search("(first|last).*names", attribute) and isinstance(values, tuple | list | dict):
                names.update(map(str.casefold, values))
    places = {place.casefold() for country in date_time.Provider.countries for place in (country.name, country.capital)}
    return frozenset(names - places - EVERYDAY_WORDS)


def _likeness(text: str) -> float:
    if any(re.fullmatch(form, text) for form in FORMS):
        return 1.0
    if re.fullmatch(CODE, text):
        return 0.0
    words = re.split(r"[\s,._-]+", text.casefold())
    return sum(word in _listed_names() for word in words) / len(words)


def share_of_names(texts: pd.Series) -> float:
    """From 0 to 1. A text with no telling form counts by the share of its words that are listed."""
    return float(np.mean([_likeness(text) for text in texts[:500]]))
