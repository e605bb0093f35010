"""How people write holes, numbers and dates."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from pandas.tseries.api import guess_datetime_format

from fewbits.runtime.errors import InputError

HOLES = ["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "NaT"]
NO_NUMBER = ["none", "na", "n/a", "nan", "null", "-", "--", "–", "—", "."]  # among words these may be words
UNITS, GAPS = "$€£¥₹%", " \u00a0\u202f'’"
TRUTHS = dict.fromkeys(("true", "yes", "t", "y", "1"), True) | dict.fromkeys(("false", "no", "f", "n", "0"), False)
EPOCH, SECOND = pd.Timestamp(0, unit="s", tz="UTC"), pd.Timedelta(1, "s")


def _number(point: str, comma: str) -> str:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{comma}{GAPS}][0-9]{{3}})+)"
    digits = rf"(?:{whole}(?:[{point}][0-9]*)?|[{point}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    return rf"[-+−]?(?:[{UNITS}] ?-?)?{digits}(?:[ {GAPS}]?[{UNITS}])?"


NUMBERS = {".": _number(".", ","), ",": _number(",", ".")}


def inert(text: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    is_formula = isinstance(text, str) and text.lstrip()[:1] in tuple("=+-@")
    return f"'{text}" if is_formula and not any(re.fullmatch(own, text) for own in NUMBERS.values()) else text


def name_key(name: Any) -> str:
    return re.sub(r"[\s_-]+", " ", str(name).strip(" '\"\ufeff")).casefold()


class Cells:
    """A column's distinct values. `codes` gives each row's, or −1 for a hole."""

    def __init__(self, column: pd.Series) -> None:
        self.column = column
        try:
            codes, found = pd.factorize(column)
        except (TypeError, NotImplementedError):  # lists and the like
            codes, found = pd.factorize(column.map(str, na_action="ignore"))
        self.values = pd.Series(np.asarray(found) if found.dtype == "category" else found)
        held = infer_dtype(self.values)
        self.is_number = held in ("integer", "floating", "mixed-integer-float", "decimal")
        self.is_date = held in ("datetime", "datetime64", "date")
        real = ~np.isnan(self.values.to_numpy(float)) if self.is_number else ~self.texts.isin(HOLES).to_numpy()
        self.codes = np.r_[np.where(real, real.cumsum() - 1, -1), -1][codes]
        self.values = self.values[real].reset_index(drop=True)
        if not self.is_number:  # for numbers it is made only when asked for
            self.texts = self.texts[real].reset_index(drop=True)
        self.counts = np.bincount(self.codes[self.codes >= 0], minlength=len(self.values))

    @cached_property
    def texts(self) -> pd.Series:
        texts = self.values.astype(object).astype("string") if self.values.dtype != "string" else self.values
        texts = texts.astype("string").str.strip().str.strip('"').str.replace(r"^'([-=+@])", r"\1", regex=True)
        return texts.str.removesuffix(".0") if self.is_number else texts

    @cached_property
    def blank(self) -> np.ndarray:
        return self.texts.str.lower().isin(NO_NUMBER).to_numpy(bool)

    @cached_property
    def numeric(self) -> dict[str, np.ndarray]:
        """Which values are numbers, under each decimal mark."""
        return {mark: self.texts.str.fullmatch(pattern).to_numpy(bool) for mark, pattern in NUMBERS.items()}

    @property
    def maybe_numeric(self) -> np.ndarray:
        return self.numeric["."] | self.numeric[","]

    def share(self, chosen: np.ndarray) -> float:
        """Of the rows that hold something."""
        return float(self.counts[chosen & ~self.blank].sum() / max(1, self.counts[~self.blank].sum()))

    def by_row(self, per_value: np.ndarray) -> np.ndarray:
        return np.r_[per_value, np.nan][self.codes]

    def refuse(self, faulty: np.ndarray, reason: str) -> None:
        if faulty.any():
            index, value = self.column.index, int(faulty.argmax())
            place = f"{index.name or 'row'} {index[int(np.argmax(self.codes == value))]}"
            raise InputError(f"{place}, column {self.column.name!r}: {self.texts[value][:40]!r} {reason}.")

    def marks(self) -> set[str]:
        """The decimal marks that some number here can only be read with."""
        if self.is_number or self.is_date:
            return set()
        point, comma = self.numeric.values()
        return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}

    def date_formats(self) -> list[str]:
        """Those that the first values could have."""
        found: dict[Any, None] = {}
        with warnings.catch_warnings(action="ignore"):
            # pandas guesses a 12-hour clock only from a morning hour.
            for text in self.texts[~self.blank][:3].str.replace(r"\d+(:[\d:]+ ?)[AaPp][Mm]$", r"11\1AM", regex=True):
                if re.match(r"\d{4}-\d\d-\d\d", text):
                    found |= dict.fromkeys((guess_datetime_format(text), "ISO8601"))
                elif len(text) < 40 and len(re.findall(r"\d+|[A-Za-z]{3,}", text)) >= 3:
                    long = (
                        re.sub(r"^(\w+[-/. ]\w+[-/. ])(\d\d)\b", r"\g<1>20\2", text)
                        if not text[:4].isdecimal()
                        else text
                    )
                    for day_first in (False,) if text[:4].isdecimal() else (False, True):
                        form = guess_datetime_format(long, day_first) or ""
                        found[form.replace("%Y", "%y") if long != text else form] = None
        return [form for form in found if form and (form == "ISO8601" or ("%d" in form and "%y" in form.lower()))]

    def seconds(self, form: str | None) -> np.ndarray:
        source = self.values.astype(object) if self.is_date else self.texts
        dates = pd.to_datetime(source, format=form, errors="coerce", utc=True)
        return ((dates.dt.as_unit("us") - EPOCH) / SECOND).to_numpy(float, na_value=np.nan)


@dataclass
class Spelling:
    """What one table's cells leave open. `decimal` is None while nothing shows which mark it is."""

    decimal: str | None = None
    day_first: bool | None = None

    @property
    def mark(self) -> str:
        """The decimal mark to write."""
        return self.decimal or "."

    def learn(self, columns: Iterable[Cells]) -> None:
        if self.decimal is None and len(marks := set().union(*(cells.marks() for cells in columns))) == 1:
            self.decimal = marks.pop()

    def numbers(self, cells: Cells) -> np.ndarray:
        if cells.is_number:
            narrow = getattr(cells.values.dtype, "itemsize", 8) < 8  # float32's 0.1 is to be 0.1
            found = (cells.values.astype("string") if narrow else cells.values).astype(float).to_numpy()
        else:
            point, comma = cells.numeric.values()
            own = max(NUMBERS, key=lambda mark: cells.share(cells.numeric[mark])) if cells.marks() else None
            if not (mark := own or self.decimal):
                unclear = point & comma & cells.texts.str.contains(",", regex=False).to_numpy(bool)
                cells.refuse(unclear, "has a comma for decimals or for thousands. Give --decimal , or --decimal .")
            valid = cells.numeric[mark := mark or "."]
            advice = "Correct it, or fit with another kind for this column in --kinds"
            cells.refuse(~valid & ~cells.blank, f"is not a number like the others. {advice}")
            plain = cells.texts.where(valid).str.replace(f"[{UNITS}{GAPS}+{'.,'.replace(mark, '')}]", "", regex=True)
            found = (
                plain.str.replace(mark, ".").str.replace("−", "-").astype("Float64").to_numpy(float, na_value=np.nan)
            )
        cells.refuse(np.abs(found) > 1e150, "is too large a number. Correct it, or empty the cell")
        return found

    def dates(self, cells: Cells, usual: str | None = None) -> tuple[np.ndarray, str | None]:
        """Seconds since 1970, and the format. `usual` settles a doubt."""
        if cells.is_date or not len(cells.values):
            return cells.seconds(None), usual
        readings = {form: cells.seconds(form) for form in cells.date_formats() or ["ISO8601"]}
        best = max(readings, key=lambda form: np.isfinite(readings[form]).sum())
        cells.refuse(np.isnan(readings[best]) & ~cells.blank, "is not a date like the others. Correct it")
        whole = [form for form, own in readings.items() if np.isfinite(own[~cells.blank]).all()]
        if self.day_first is not None:
            best = next((form for form in whole if form.startswith("%d") == self.day_first), best)
        elif usual in whole:
            best = str(usual)
        elif dotted := [form for form in whole if form.startswith("%d.")]:  # nobody puts the month first with dots
            best = dotted[0]
        else:
            for form in whole:
                differs = np.abs(readings[form] - readings[best]) > 0
                cells.refuse(differs, "could have the day or the month first. Give --day-first or --no-day-first")
        return readings[best], best
