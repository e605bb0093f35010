"""A column of categories. A cell's value is its category's number, or one past the last for any rare or unseen one."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from fewbits.density.tables.data.cells import TRUTHS, Cells, Name, Spelling
from fewbits.density.tables.data.identifiers import MIN_PEOPLE, count_people
from fewbits.density.values import MISSING

MAX_CATEGORIES = 1000
TYPO_RATIO = 10  # a misspelling is at least this much rarer than the right spelling
LONGEST_TYPO = 60


def _key(text: str) -> str:
    """One letter's case may be a code."""
    text = unicodedata.normalize("NFKC", text)
    return text.casefold() if len(text) > 1 else text


def _deletions(text: str) -> Iterator[tuple[str, ...]]:
    """Two texts share one of these if a letter was added, dropped, changed or moved.

    Numbers and short words must agree, since "zone 12" and "type B" are no slips for "zone 13" and "type A".
    """
    text = text.casefold()
    if 3 <= len(text) <= LONGEST_TYPO and not text.isdecimal():
        marks = re.findall(r"\b\w{1,2}\b|\d+\b", text)
        yield text, *marks
        yield "in one word", re.sub(r"(?<=[^\W\d])[-_ ](?=[^\W\d])", "", text)
        if len(text) == 3:  # so short a word is near too many others, unless its letters are only out of order
            yield "", *sorted(text)
        else:
            yield from ((text[:i] + text[i + 1 :], *marks) for i in range(len(text)))


def nearest_spellings(texts: list[str], known: list[str]) -> np.ndarray:
    """For each text, the first of `known` that is one slip of the keyboard away, or −1."""
    index = {variant: unit for unit, text in reversed(list(enumerate(known))) for variant in _deletions(text)}
    return np.array([min((index[v] for v in _deletions(text) if v in index), default=-1) for text in texts], int)


@dataclass
class Categories:
    name: Name
    kind: str
    dtype: str = "string"
    values: list[str | float] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    n_rare: int = 0
    keeps_na: bool = False  # NA is a code like the others, and not a missing value

    @classmethod
    def numbered(cls, name: str, n: int) -> Self:
        return cls(name, "category", values=list(range(n)), texts=[str(unit) for unit in range(n)])

    @classmethod
    def fit(cls, cells: Cells, kind: str, rows: np.ndarray, people: np.ndarray) -> Self:
        """From these rows. What only one or two people have could be personal, so it is neither stored nor sampled."""
        key_of_value, keys = pd.factorize(cells.texts.map(_key))
        codes = np.r_[key_of_value, -1][cells.codes[rows]]
        counts = np.bincount(codes[codes >= 0], minlength=len(keys))
        n_people = count_people(codes, len(keys), people[:, rows])
        needed = MIN_PEOPLE if counts.sum() >= 200 or len(people) else 2
        common = np.argsort(-counts, kind="stable")
        common = common[n_people[common] >= needed][:MAX_CATEGORIES]

        texts = keys[common].tolist()
        nearest = nearest_spellings(texts, texts)
        seldom = counts[common] <= max(10, 0.002 * counts.sum())
        misspelt = (nearest >= 0) & seldom & (counts[common[nearest]] >= TYPO_RATIO * counts[common])
        common = common[~misspelt]

        by_count = np.argsort(-cells.counts, kind="stable")
        usual_spelling = by_count[np.unique(key_of_value[by_count], return_index=True)[1]][common]
        texts = cells.texts[usual_spelling].tolist()
        originals = cells.values[usual_spelling].tolist()
        values = [value if isinstance(value, int | float) else text for value, text in zip(originals, texts)]
        n_rare = int(np.sum(counts > 0)) - len(common)
        return cls(cells.name, kind, str(cells.column.dtype), values, texts, n_rare, cells.keeps_na)

    def _units(self, cells: Cells) -> np.ndarray:
        exact = {_key(text): unit for unit, text in reversed(list(enumerate(self.texts)))}
        loose = {self._loose(text): unit for unit, text in reversed(list(enumerate(self.texts)))}
        units = [
            exact[key] if (key := _key(text)) in exact else loose.get(self._loose(text), len(self.texts))
            for text in cells.texts.tolist()
        ]
        return np.array(units, float)

    def _loose(self, text: str) -> str | bool:
        """What a spreadsheet, or a hurried typist, leaves of a value."""
        text = " ".join(_key(text).casefold().rstrip(".").split())
        if re.fullmatch(r"\d+([.,]0+)?", text):
            text = re.split("[.,]", text)[0].lstrip("0") or "0"
        return TRUTHS.get(text, text) if self.kind == "boolean" else text

    def read(self, cells: Cells, spelling: Spelling) -> np.ndarray:
        return cells.by_row(self._units(cells))

    def intended(self, cells: Cells) -> np.ndarray:
        """For each row, the category that its cell is a misspelling of, or NaN."""
        unknown = self._units(cells) == len(self.texts)
        units = np.full(len(unknown), -1)
        if unknown.any():
            units[unknown] = nearest_spellings(cells.texts[unknown].tolist(), self.texts)
        return cells.by_row(np.where(units >= 0, units, np.nan))

    def encode(self, values: np.ndarray) -> np.ndarray:
        """See `network`. The rare categories share one unit equally."""
        log_share = np.where(values == len(self.values), -np.log1p(self.n_rare), 0)
        return np.array([np.nan_to_num(values, nan=MISSING), np.zeros(len(values)), log_share], np.float32)

    def typed(self, values: np.ndarray) -> pd.Series:
        return pd.Series(self.values).reindex(np.nan_to_num(values, nan=-1).astype(int)).reset_index(drop=True)

    def spelled(self, values: np.ndarray, decimal: str | None = None) -> list[str]:
        texts = [*self.texts, ""]
        return [texts[unit] for unit in np.nan_to_num(values, nan=-1).astype(int).tolist()]
