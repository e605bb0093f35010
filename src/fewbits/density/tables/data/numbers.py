"""A column of numbers or dates. A date's value is in seconds since 1970, on the column's own clock."""

import re
from dataclasses import dataclass, field, replace
from datetime import timedelta, timezone
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from fewbits.density.tables.data import scales
from fewbits.density.tables.data.cells import COMPACT_DATE, Cells, Name, Spelling
from fewbits.density.tables.data.identifiers import MIN_PEOPLE, count_people
from fewbits.density.values import MISSING
from fewbits.io.tabular.cells import UNITS

DAY = 86400
WEEK = 7 * DAY
TIME_GRAINS = DAY, 3600, 1800, 900, 300, 60, 1, 1e-3
ONLY_SPIKES = 0.995  # of the rows
LARGEST_EXACT = 2**53  # a float holds every whole number up to this


@dataclass
class Numbers:
    name: Name
    kind: str
    dtype: str = "float64"

    # The spelling, which `spelled_like` finds.
    form: str = "{}"  # such as "$ {}", or a date's format
    decimal: str | None = None
    zone: str = ""  # as it is written, such as "+05:30"
    utc_offset: float = 0.0
    origin: int = 0  # is taken from whole numbers that are too large for a float
    large_integers: list[int] = field(default_factory=list)  # the exact spikes, where no one origin serves them all

    # The distribution, which `fitted` finds.
    values: list[float] = field(default_factory=list)  # the spikes; some may be codes outside low to high
    only_spikes: bool = False  # the column has hardly any other values, like a list of fees
    grain: float = 1.0  # the precision
    multiple: float = 0.0  # a coarser step that nearly all rows keep, or 0
    off_step: float = 0.0  # the share of rows that do not
    step: float = 1.0  # a value's probability is that of an interval this long
    period: float = 0.0  # or this long, for a date whose weekday or time of day is modelled apart
    low: float = 0.0
    high: float = 0.0
    deviation: float = 1.0
    warp: list[float] = field(default_factory=list)  # see `scales.fit_warp`

    @classmethod
    def spelled_like(cls, cells: Cells, kind: str, spelling: Spelling) -> Self:
        column = cls(cells.name, kind, str(cells.column.dtype))
        if kind == "date":
            zone, utc_offset = cells.time_zone()
            return replace(column, form=spelling.date_format(cells) or "ISO8601", zone=zone, utc_offset=utc_offset)
        if not cells.is_number:
            example = cells.texts[cells.maybe_numeric.argmax()]
            before = re.search(f"^-?([{UNITS}] ?)", example)
            after = re.search(f"(\\s?[{UNITS}])$", example)
            column.form = f"{before[1] if before else ''}{{}}{after[1] if after else ''}"
            column.decimal = spelling.decimal_of(cells)
        if kind == "integer" and np.nanmax(np.abs(spelling.numbers(cells)), initial=0) >= LARGEST_EXACT:
            integers = spelling.integers(cells, column.decimal)
            known = [number for number in integers if number is not None]
            if max(known) - min(known) < LARGEST_EXACT / 16:
                column.origin = min(known) // 10**6 * 10**6
            else:
                common = cells.counts >= scales.MIN_SPIKE_ROWS
                column.large_integers = [n for n, is_common in zip(integers, common) if n and is_common]
        return column

    def fitted(self, values: np.ndarray, people: np.ndarray, grain: float | None = None) -> Self:
        """With the distribution of these values, less the wild ones. `people` is from `identifiers.people_of`."""
        known = np.isfinite(values)
        distinct, codes, counts = np.unique(values[known], return_inverse=True, return_counts=True)
        n_people = count_people(codes, len(distinct), people[:, known])
        personal = n_people < MIN_PEOPLE
        wild = scales.find_wild(distinct, counts)
        codes_apart = distinct[wild & ~personal & (counts >= scales.MIN_SPIKE_ROWS)]
        distinct, counts, personal = distinct[~wild], counts[~wild], personal[~wild]

        grain = grain or scales.find_grain(distinct, counts, self._grains())
        multiple = 0.0 if self.kind == "date" or self.origin else scales.find_multiple(distinct, counts, grain)
        step = multiple or grain
        if self.kind == "real" and len(distinct) > 1:
            step = max(step, float(np.median(np.diff(distinct))))
        is_spike = scales.find_spikes(distinct, np.where(personal, 1, counts), step)
        spikes = np.sort(np.r_[distinct[is_spike], codes_apart])
        n_off_step = counts[~scales.is_multiple(distinct, multiple)].sum() if multiple else 0

        low, high = distinct[0], distinct[-1]
        if len(people) and len(distinct) > 3:  # the least and the greatest value would be someone's own
            low = np.ceil(distinct[:2].mean() / grain) * grain if personal[0] else low
            high = np.floor(distinct[-2:].mean() / grain) * grain if personal[-1] else high
        capped = is_spike & (len(distinct) > scales.FEW_VALUES)
        smooth_part = distinct.clip(low, high).repeat(np.where(capped, scales.MIN_SPIKE_ROWS, counts))
        return replace(
            self,
            form=self._date_form(grain) if self.form == "ISO8601" else self.form,
            large_integers=[number for number in self.large_integers if float(number) in spikes],
            values=spikes.tolist(),
            only_spikes=bool(counts[is_spike].sum() >= ONLY_SPIKES * counts.sum()),
            grain=grain,
            multiple=multiple,
            off_step=float((n_off_step + 1) / (counts.sum() + 2)) if multiple else 0.0,
            step=step,
            low=float(low),
            high=float(high),
            deviation=max(float(np.cov(distinct, fweights=counts, ddof=0)) ** 0.5, step / 2),
            warp=scales.fit_warp(smooth_part, step),
        )

    def _grains(self) -> list[float]:
        if self.kind == "date":
            return list(TIME_GRAINS)
        return [1.0] if self.kind == "integer" else (10.0 ** -np.arange(300)).tolist()

    def _date_form(self, grain: float) -> str:
        if self.zone:
            return "%Y-%m-%d %H:%M:%S%z"
        return "%Y-%m-%d" if grain == DAY else "%Y-%m-%d %H:%M:%S"

    def read(self, cells: Cells, spelling: Spelling) -> np.ndarray:
        if self.kind == "date":
            is_absolute = bool(self.utc_offset and cells.time_zone()[0])
            return cells.by_row(spelling.dates(cells, self.form) + self.utc_offset * is_absolute)
        if self.origin:
            integers = spelling.integers(cells, self.decimal)
            return cells.by_row(np.array([np.nan if n is None else n - self.origin for n in integers], float))
        return cells.by_row(spelling.numbers(cells, self.decimal))

    @property
    def codes_apart(self) -> list[float]:
        """Spikes far from all the other values, such as 9999-12-31 for "no end"."""
        return [value for value in self.values if not self.low <= value <= self.high]

    def in_range(self, values: np.ndarray) -> np.ndarray:
        slack = self.grain / 2
        return ((values >= self.low - slack) & (values <= self.high + slack)) | np.isin(values, self.codes_apart)

    def could_hold(self, values: np.ndarray) -> np.ndarray:
        return np.isin(values, self.values) if self.only_spikes else self.in_range(values)

    def is_wild(self, values: np.ndarray) -> np.ndarray:
        """Beyond the range by more than the range's own length."""
        reach = self.high - self.low + self.step
        return ((values < self.low - reach) | (values > self.high + reach)) & ~np.isin(values, self.codes_apart)

    def position(self, values: np.ndarray) -> np.ndarray:
        """On the scale where the column is roughly a standard normal."""
        centre, width, mean, spread = self.warp
        return (np.arcsinh((values - centre) / width) - mean) / spread

    def at(self, positions: np.ndarray) -> np.ndarray:
        centre, width, mean, spread = self.warp
        return np.sinh(positions.clip(*self.ends) * spread + mean) * width + centre

    @cached_property
    def ends(self) -> np.ndarray:
        half_bin = (self.period or self.step) / 2
        return self.position(np.array([self.low - half_bin, self.high + half_bin]))

    @property
    def decimals(self) -> int:
        return max(0, round(-np.log10(self.grain)))

    def to_grain(self, values: np.ndarray) -> np.ndarray:
        rounded = np.round(values, self.decimals) if self.grain < 1 else np.round(values / self.grain) * self.grain
        return rounded + 0.0  # not −0

    def rounded(self, values: np.ndarray) -> np.ndarray:
        """To the nearest value that the column could hold."""
        if not self.multiple:
            return self.to_grain(values).clip(self.low, self.high)
        first = np.ceil(self.low / self.multiple - 1e-9)
        last = np.floor(self.high / self.multiple + 1e-9)
        return self.to_grain(np.round(values / self.multiple).clip(first, last) * self.multiple)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """See `network`."""
        missing = np.isnan(values)
        values = np.where(missing, self.low, values)
        spikes = np.array([*self.values, np.inf])
        slack = 1e-6 * self.step + 4e-15 * np.abs(values)  # a spreadsheet keeps 15 digits
        units = spikes.searchsorted(values - slack)
        units[spikes[units] > values + slack] = len(self.values)

        length = self.period or self.step
        lower, upper = self.position(values - length / 2), self.position(values + length / 2)
        centre, width, _, spread = self.warp
        by_slope = np.log(length / spread) - np.log(np.hypot(values - centre, width))
        log_width = np.where(by_slope < -8, by_slope, np.log((upper - lower).clip(min=1e-300)))
        if self.multiple:  # the values between two steps share a small part of the interval
            between = self.off_step * self.grain / (self.multiple - self.grain)
            log_width += np.log(np.where(scales.is_multiple(values, self.multiple), 1 - self.off_step, between))
        return np.array([np.where(missing, MISSING, units), (lower + upper) / 2, log_width], np.float32)

    def _integers(self, values: np.ndarray) -> list[int | None]:
        exact = {float(number): number for number in self.large_integers}
        return [None if np.isnan(value) else exact.get(value, round(value) + self.origin) for value in values.tolist()]

    def _clock_times(self, values: np.ndarray) -> pd.Series:
        return pd.Series(np.round(values * 1e3).astype("datetime64[ms]").astype("datetime64[us]"))

    def typed(self, values: np.ndarray) -> pd.Series:
        if self.kind == "date":
            times = self._clock_times(values)
            if self.form == COMPACT_DATE and re.match("u?int|float|double", self.dtype.lower()):
                return pd.to_numeric(times.dt.strftime(COMPACT_DATE))
            return times.dt.tz_localize(timezone(timedelta(seconds=self.utc_offset))) if self.zone else times
        if self.origin or self.large_integers:
            return pd.Series(self._integers(values), dtype=object).convert_dtypes()
        is_whole = self.kind == "integer" and np.all(np.abs(values) < 2**63)
        return pd.Series(values.astype(np.int64) if is_whole else values)

    def spelled(self, values: np.ndarray, decimal: str | None = None) -> list[str]:
        if self.kind == "date":
            form = self.form.replace("%z", self.zone or "+0000")
            return self._clock_times(values).dt.tz_localize("UTC").dt.strftime(form).fillna("").tolist()
        if self.origin or self.large_integers:
            digits = ["" if number is None else str(number) for number in self._integers(values)]
        else:
            style = f".{self.decimals}f" if self.decimals < 12 else ""
            digits = [format(value, style) if value == value else "" for value in values.tolist()]
        mark = decimal or self.decimal or "."
        return [text and self.form.replace("{}", text.replace(".", mark)) for text in digits]
