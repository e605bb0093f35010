"""A column's values as floats, with NaN for a hole, and as the network takes them.

The network takes three numbers for a cell. Its *unit* is one of the column's exact values, or one past them for any
other. A number also has a *place* on a scale where the column is roughly normal. The last is the log of the cell's
*share* of a step on that scale; or for a category, its share of all those too rare to have a unit.
"""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fewbits.density.tables.spelling import TRUTHS, UNITS, Cells, Spelling
from fewbits.density.values import MISSING

MOST_CATEGORIES, MOST_SPIKES = 1000, 128
FEW_VALUES, LEAST_SPIKE = 24, 8
BENDING_GAIN = 0.6  # nats; short of that, a straight scale keeps straight relations between columns
DAY = 86400


def _key(text: str) -> str:
    """One letter's case may be a code."""
    text = unicodedata.normalize("NFKC", text)
    return text.casefold() if len(text) > 1 else text


@dataclass
class Categories:
    name: Any
    kind: str
    dtype: str
    values: list
    texts: list[str]
    n_rare: int

    @classmethod
    def of(cls, cells: Cells, kind: str) -> "Categories":
        """A value that only one or two rows have could be personal, so it is neither stored nor drawn."""
        keys = cells.texts.map(_key).to_numpy(object)
        table = pd.DataFrame({"key": keys, "count": cells.counts}).sort_values("count", ascending=False, kind="stable")
        totals = table.groupby("key")["count"].sum().sort_values(ascending=False, kind="stable")
        common = totals[totals >= min(totals.max(), 3 if totals.sum() >= 200 else 2)][:MOST_CATEGORIES]
        chosen = table.drop_duplicates("key").reset_index().set_index("key")["index"][common.index].to_numpy()
        texts = cells.texts[chosen].tolist()
        values = [v if isinstance(v, int | float) else text for v, text in zip(cells.values[chosen].tolist(), texts)]
        return cls(cells.column.name, kind, str(cells.column.dtype), values, texts, len(totals) - len(common))

    def read(self, cells: Cells, spelling: Spelling) -> np.ndarray:
        known: dict[Any, int] = {}
        for unit, text in reversed(list(enumerate(self.texts))):
            known |= {("loose", self._loose(text)): unit, _key(text): unit}
        found = [
            known[key] if (key := _key(text)) in known else known.get(("loose", self._loose(text)), len(self.texts))
            for text in cells.texts.tolist()
        ]
        return cells.by_row(np.array(found, float))

    def _loose(self, text: str) -> Any:
        """What a spreadsheet, or a hurried typist, leaves of a value."""
        text = " ".join(_key(text).casefold().rstrip(".").split())
        if re.fullmatch(r"\d+([.,]0+)?", text):
            text = re.split("[.,]", text)[0].lstrip("0") or "0"
        return TRUTHS.get(text, text) if self.kind == "boolean" else text

    def encode(self, values: np.ndarray) -> np.ndarray:
        share = np.where(values == len(self.values), -np.log1p(self.n_rare), 0)
        return np.array([np.nan_to_num(values, nan=MISSING), np.zeros(len(values)), share], np.float32)

    def typed(self, values: np.ndarray) -> pd.Series:
        return pd.Series(self.values).take(values.astype(int)).reset_index(drop=True)

    def spelled(self, values: np.ndarray, decimal: str = ".") -> list[str]:
        return [self.texts[unit] for unit in values.astype(int).tolist()]


def _spikes(found: np.ndarray, counts: np.ndarray, step: float) -> np.ndarray:
    """The values that are far commoner than their neighbours, or all common ones if there are few."""
    running = np.r_[0, counts.cumsum()]
    near = running[found.searchsorted(found + 2.5 * step)] - running[found.searchsorted(found - 2.5 * step)] - counts
    wanted = (counts >= LEAST_SPIKE) & ((len(found) <= FEW_VALUES) | (counts > near / 2 + 3 * np.sqrt(near / 4 + 1)))
    return np.sort(found[wanted][np.argsort(-counts[wanted], kind="stable")[:MOST_SPIKES]])


def _warp(values: np.ndarray, step: float) -> list[float]:
    """The likeliest (centre, width, mean, spread) under which asinh((x − centre) / width) is normal.

    That runs from a straight line to a logarithm, and holds every number.
    """
    values, spread = np.sort(values)[:: -(-len(values) // 4096)], max(float(values.std()), step)

    def fitted(centre: float, width: float) -> tuple[float, list[float]]:
        warped = np.arcsinh((values - centre) / width)
        deviation = max(float(warped.std()), step / np.hypot(spread, width) / 2)
        cost = np.log(deviation) + np.log(np.hypot(values - centre, width)).mean()
        return cost, [float(centre), float(width), float(warped.mean()), deviation]

    straight = fitted(np.median(values), 10 * spread)
    widths = np.maximum(spread * np.geomspace(0.01, 1, 5), step)
    bent = min(fitted(centre, width) for centre in np.quantile(values, [0, 0.5, 1]) for width in widths)
    return (bent if bent[0] < straight[0] - BENDING_GAIN else straight)[1]


@dataclass
class Numbers:
    """`values` are the spikes, and `form` spells a value. Dates are seconds since 1970."""

    name: Any
    kind: str
    dtype: str
    values: list[float]
    form: str
    grain: float  # what drawn values are rounded to
    step: float  # a value's probability is that of an interval this long
    low: float
    high: float
    deviation: float
    warp: list[float]

    @classmethod
    def of(cls, cells: Cells, kind: str, spelling: Spelling) -> "Numbers":
        if kind == "date":
            each, form = spelling.dates(cells)
            grains: Any = DAY, 3600, 60, 1, 1e-3
        else:
            each, grains = spelling.numbers(cells), [1.0] if kind == "integer" else 10.0 ** -np.arange(300)
        known = np.isfinite(each)
        found, owners = np.unique(each[known], return_inverse=True)
        counts, size = np.bincount(owners, cells.counts[known]), float(np.abs(found).max())
        for grain in grains:  # the coarsest that nearly all values are multiples of
            if np.average(np.abs(found - np.round(found / grain) * grain) <= 4e-16 * size, weights=counts) > 0.95:
                break
        if kind != "date":
            sample = "" if cells.is_number else cells.texts[known.argmax()]
            before, after = (re.search(p, sample) for p in (f"^-?([{UNITS}] ?)", f"(\\s?[{UNITS}])$"))
            form = f"{before[1] if before else ''}{{}}{after[1] if after else ''}"
        elif form in (None, "ISO8601"):
            form = "%Y-%m-%d" if grain == DAY else "%Y-%m-%d %H:%M:%S"
        step = grain if kind != "real" or len(found) < 2 else max(grain, float(np.median(np.diff(found))))
        spikes = _spikes(found, counts, step)
        rest = (
            np.where(np.isin(found, spikes), np.minimum(counts, LEAST_SPIKE), counts)
            if len(found) > FEW_VALUES
            else counts
        )
        warp = _warp(found.repeat(rest.astype(int)), step)
        limits = float(found[0]), float(found[-1]), float(max(np.cov(found, fweights=counts, ddof=0) ** 0.5, step / 2))
        dtype = str(cells.column.dtype)
        return cls(cells.column.name, kind, dtype, spikes.tolist(), str(form), float(grain), float(step), *limits, warp)

    def read(self, cells: Cells, spelling: Spelling) -> np.ndarray:
        return cells.by_row(spelling.dates(cells, self.form)[0] if self.kind == "date" else spelling.numbers(cells))

    def place(self, values: Any) -> np.ndarray:
        centre, width, mean, spread = self.warp
        return (np.arcsinh((values - centre) / width) - mean) / spread

    def at(self, places: np.ndarray) -> np.ndarray:
        centre, width, mean, spread = self.warp
        return np.sinh(places.clip(*self.ends) * spread + mean) * width + centre

    def straightened(self, places: Any) -> Any:
        """A tensor of places, back on a straight scale where the column's standard deviation is 1."""
        _, width, mean, spread = self.warp
        return (places * spread + mean).clamp(-30, 30).sinh() * (width / self.deviation)

    @cached_property
    def ends(self) -> np.ndarray:
        return self.place(np.array([self.low - self.step / 2, self.high + self.step / 2]))

    @property
    def decimals(self) -> int:
        return max(0, round(-np.log10(self.grain)))

    def rounded(self, values: np.ndarray) -> np.ndarray:
        found = np.round(values, self.decimals) if self.grain < 1 else np.round(values / self.grain) * self.grain
        return found.clip(self.low, self.high) + 0.0

    def encode(self, values: np.ndarray) -> np.ndarray:
        holes, spikes = np.isnan(values), np.array([*self.values, np.inf])
        values = np.where(holes, self.low, values)
        slack = 1e-6 * self.step + 4e-15 * np.abs(values)  # a spreadsheet keeps 15 digits
        units = spikes.searchsorted(values - slack)
        units[spikes[units] > values + slack] = len(self.values)
        lower, upper = self.place(values - self.step / 2), self.place(values + self.step / 2)
        log_slope = np.log(self.step / self.warp[3]) - np.log(np.hypot(values - self.warp[0], self.warp[1]))
        share = np.where(log_slope < -8, log_slope, np.log((upper - lower).clip(min=1e-300)))
        return np.array([np.where(holes, MISSING, units), (lower + upper) / 2, share], np.float32)

    def typed(self, values: np.ndarray) -> pd.Series:
        if self.kind == "date":
            return pd.Series(np.round(values * 1e6).astype("datetime64[us]"))
        return pd.Series(
            values.astype(np.int64) if self.kind == "integer" and max(-self.low, self.high) < 2**63 else values
        )

    def spelled(self, values: np.ndarray, decimal: str = ".") -> list[str]:
        if self.kind == "date":
            return self.typed(values).dt.tz_localize("UTC").dt.strftime(self.form).tolist()
        style, form = f".{self.decimals}f" if self.decimals < 12 else "", self.form
        return [form.replace("{}", format(value, style).replace(".", decimal)) for value in values.tolist()]


Column = Categories | Numbers
