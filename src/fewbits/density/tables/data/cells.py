"""A column's cells as people write them: missing values, numbers and dates."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from pandas.tseries.api import guess_datetime_format

from fewbits.io.tabular.cells import MISSING, NUMBERS, is_missing_number, is_number, plain_numbers, to_numbers
from fewbits.io.tabular.names import name_key
from fewbits.runtime.errors import InputError

TRUTHS = dict.fromkeys(("true", "yes", "t", "y", "1"), True) | dict.fromkeys(("false", "no", "f", "n", "0"), False)
COMPACT_DATE = "%Y%m%d"
NAMED_AS_PLACE = re.compile(r"region|country|continent|market|territory", re.IGNORECASE)
ADVICE = "Correct it, or name it in --missing. `fewbits audit` lists all such cells"
Name = str | int
Marker = str | float
EPOCH, SECOND = pd.Timestamp(0, unit="s", tz="UTC"), pd.Timedelta(1, "s")


def _is_marked(values: pd.Series, missing: Sequence[Marker]) -> np.ndarray:
    """Whether each value is one of the user's markers, as text or as a number: −200 is also "-200,0"."""

    def as_numbers(texts: pd.Series) -> np.ndarray:
        numbers = pd.to_numeric(texts.str.replace(",", ".").str.replace("−", "-"), errors="coerce")
        return numbers.to_numpy(float, na_value=np.nan)

    texts = values.astype(object).astype("string").str.strip()
    markers = pd.Series([str(marker).strip() for marker in missing], dtype="string")
    return texts.isin(markers).to_numpy(bool) | np.isin(as_numbers(texts), as_numbers(markers))


class Cells:
    """A column's distinct values. `codes` gives each row's, or −1 where it is missing.

    With `keeps_na` None, NA is kept if the other values are codes too, as beside EU and APAC.
    """

    def __init__(self, column: pd.Series, missing: Sequence[Marker] = (), keeps_na: bool | None = None) -> None:
        self.column = column
        self.name: Name = column.name if type(column.name) is int else str(column.name).strip()
        try:
            codes, distinct = pd.factorize(column)
        except (TypeError, NotImplementedError):  # lists and the like
            codes, distinct = pd.factorize(column.map(str, na_action="ignore"))
        self.values = pd.Series(np.asarray(distinct) if distinct.dtype == "category" else distinct)
        inferred = infer_dtype(self.values)
        self.is_number = inferred in ("integer", "floating", "mixed-integer-float", "decimal")
        self.is_date = inferred in ("datetime", "datetime64", "date")
        self.is_binary = inferred == "bytes"
        if self.is_binary or inferred.startswith("mixed"):
            self.values = self.values.map(lambda value: repr(value) if isinstance(value, bytes) else value)

        self.keeps_na = False
        if self.is_number:
            present = ~np.isnan(self.values.to_numpy(float))
        else:
            present = ~self.texts.isin(MISSING).to_numpy()
            self.keeps_na = self._are_codes(self.texts[present]) if keeps_na is None else keeps_na
            present |= self.keeps_na & (self.texts == "NA").to_numpy(bool)
        if missing:
            present &= ~_is_marked(self.values, missing)
        self.codes = np.r_[np.where(present, present.cumsum() - 1, -1), -1][codes]
        if not present.all():
            self.values = self.values[present].reset_index(drop=True)
            self.__dict__.pop("texts", None)
        self.counts = np.bincount(self.codes[self.codes >= 0], minlength=len(self.values))

    def _are_codes(self, texts: pd.Series) -> bool:
        if not len(texts) or set(texts[:7].str.lower()) <= TRUTHS.keys():
            return False
        pattern = r"[^\W\d].*" if NAMED_AS_PLACE.search(str(self.name)) else "[A-Z]{2,5}"
        return bool(texts[:1000].str.fullmatch(pattern).mean() > 0.7)

    @cached_property
    def label(self) -> str:
        """The column's name in lower-case words: PULocationID is "pu location id"."""
        return name_key(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", str(self.column.name)))

    @cached_property
    def texts(self) -> pd.Series:
        texts = self.values.astype(object).astype("string") if self.values.dtype != "string" else self.values
        texts = texts.astype("string").str.strip().str.strip('"').str.replace(r"^'([-=+@])", r"\1", regex=True)
        return texts.str.removesuffix(".0") if self.is_number else texts

    @cached_property
    def blank(self) -> np.ndarray:
        """Which values mean "missing" among numbers."""
        if self.is_number:
            return np.zeros(len(self.values), bool)
        return is_missing_number(self.texts)

    @cached_property
    def numeric(self) -> dict[str, np.ndarray]:
        """Which values are numbers, under each decimal mark."""
        return {mark: is_number(self.texts, mark) for mark in NUMBERS}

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
            raise InputError(f"{place}, column {self.name!r}: {self.texts[value][:40]!r} {reason}.")

    def marks(self) -> set[str]:
        """The decimal marks that some number here can only be read with."""
        if self.is_number or self.is_date:
            return set()
        point, comma = self.numeric["."], self.numeric[","]
        return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}

    @cached_property
    def are_compact_dates(self) -> bool:
        """Such as 20230207."""
        if not any(re.fullmatch(r"(19|20)\d{6}(\.0)?", str(value).strip()) for value in self.values[:20].tolist()):
            return False
        plausible = self.texts.str.fullmatch(r"(19|20|99)\d{6}").to_numpy(bool)
        return self.share(plausible & np.isfinite(self.seconds(COMPACT_DATE))) >= 0.95

    def date_formats(self) -> list[str]:
        """Those that the first values could have."""
        # pandas guesses a 12-hour clock only from a morning hour.
        examples = self.texts[~self.blank][:3].str.replace(r"\d+(:[\d:]+ ?)[AaPp][Mm]$", r"11\1AM", regex=True)
        with warnings.catch_warnings(action="ignore"):
            forms = dict.fromkeys(form for text in examples for form in _date_formats_of(text))
        complete = [form for form in forms if form == "ISO8601" or ("%d" in form and "%y" in form.lower())]
        return [COMPACT_DATE] if self.are_compact_dates else complete

    def seconds(self, form: str | None) -> np.ndarray:
        """Since 1970, in UTC where a value names its zone."""
        source = self.values.astype(object) if self.is_date else self.texts
        dates = pd.to_datetime(source, format=form, errors="coerce", utc=True)
        return ((dates.dt.as_unit("us") - EPOCH) / SECOND).to_numpy(float, na_value=np.nan)

    def time_zone(self) -> tuple[str, float]:
        """The commonest zone among the dates, as it is written and in seconds ahead of UTC."""
        zones = self.texts[:1000].str.extract(r":\d\d(?:\.\d+)? ?(Z|[-+]\d\d:?\d\d)$")[0].dropna()
        if zones.empty:
            return "", 0.0
        zone = str(zones.mode()[0])
        return zone, pd.Timestamp(f"2000-01-01T00:00{zone}").utcoffset().total_seconds()


def _date_formats_of(text: str) -> list[str]:
    if re.match(r"\d{4}-\d\d-\d\d", text):
        return [guess_datetime_format(text) or "", "ISO8601"]
    if len(text) >= 40 or len(re.findall(r"\d+|[A-Za-z]{3,}", text)) < 3:
        return []
    if text[:4].isdecimal():
        return [guess_datetime_format(text) or ""]
    with_century = re.sub(r"^(\w+[-/. ]\w+[-/. ])(\d\d)\b", r"\g<1>20\2", text)
    forms = [guess_datetime_format(with_century, day_first) or "" for day_first in (False, True)]
    return forms if with_century == text else [form.replace("%Y", "%y") for form in forms]


@dataclass
class Spelling:
    """What one table's cells leave open. `decimal` is None while nothing shows which mark it is.

    Unless it is `strict`, a cell that cannot be read becomes NaN. A doubt about a whole column is always an error.
    """

    decimal: str | None = None
    day_first: bool | None = None
    missing: Sequence[Marker] = ()
    strict: bool = True

    def lenient(self) -> Self:
        return replace(self, strict=False)

    def learn(self, columns: Iterable[Cells]) -> None:
        if self.decimal is None:
            marks = {mark for cells in columns for mark in cells.marks()}
            self.decimal = marks.pop() if len(marks) == 1 else None

    def decimal_of(self, cells: Cells, usual: str | None = None) -> str | None:
        """What the column shows; or else the table; or else `usual`, the mark that the column had in training."""
        if cells.marks():
            return max(NUMBERS, key=lambda mark: cells.share(cells.numeric[mark]))
        return self.decimal or usual

    def _checked_mark(self, cells: Cells, usual: str | None) -> str:
        mark = self.decimal_of(cells, usual)
        if mark is None:
            unclear = cells.numeric["."] & cells.numeric[","] & cells.texts.str.contains(",").to_numpy(bool)
            cells.refuse(unclear, "has a comma for decimals or for thousands. Give --decimal , or --decimal .")
            mark = "."
        if self.strict:
            cells.refuse(~cells.numeric[mark] & ~cells.blank, f"is not a number like the others. {ADVICE}")
        return mark

    def numbers(self, cells: Cells, usual: str | None = None) -> np.ndarray:
        if cells.is_number:
            narrow = getattr(cells.values.dtype, "itemsize", 8) < 8  # float32's 0.1 is to be 0.1
            numbers = (cells.values.astype("string") if narrow else cells.values).astype(float).to_numpy()
        else:
            numbers = to_numbers(cells.texts, self._checked_mark(cells, usual))
        too_large = np.abs(numbers) > 1e150
        if self.strict:
            cells.refuse(too_large, "is too large a number. Correct it, or empty the cell")
        return np.where(too_large, np.nan, numbers)

    def integers(self, cells: Cells, usual: str | None = None) -> list[int | None]:
        """Exactly, however large."""
        readable = np.isfinite(self.numbers(cells, usual))
        values = cells.values if cells.is_number else plain_numbers(cells.texts, self._checked_mark(cells, usual))
        return [int(Decimal(value)) if ok else None for value, ok in zip(values.tolist(), readable)]

    def _read_dates(self, cells: Cells, usual: str | None) -> tuple[np.ndarray, str | None]:
        if cells.is_date or not len(cells.values):
            return cells.seconds(None), usual
        readings = {form: cells.seconds(form) for form in cells.date_formats() or [usual or "ISO8601"]}
        n_read = {form: np.isfinite(seconds).sum() for form, seconds in readings.items()}
        tied = [form for form in readings if n_read[form] == max(n_read.values())]
        best = tied[0]
        if self.strict:
            cells.refuse(np.isnan(readings[best]) & ~cells.blank, f"is not a date like the others. {ADVICE}")
        dotted = [form for form in tied if form.startswith("%d.")]  # nobody puts the month first with dots
        if self.day_first is not None:
            best = next((form for form in tied if form.startswith("%d") == self.day_first), best)
        elif usual in tied:
            best = usual
        elif dotted:
            best = dotted[0]
        else:
            for form in tied:
                differs = np.abs(readings[form] - readings[best]) > 0
                cells.refuse(differs, "could have the day or the month first. Give --day-first or --no-day-first")
        return readings[best], best

    def date_format(self, cells: Cells) -> str | None:
        return self._read_dates(cells, None)[1]

    def dates(self, cells: Cells, usual: str | None = None) -> np.ndarray:
        """Seconds since 1970. The format `usual` settles a doubt."""
        return self._read_dates(cells, usual)[0]
