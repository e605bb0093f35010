"""The page about a model of arrays: its most unusual items, samples beside the data, and the learning curve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from fewbits.density.arrays import ArrayDensity
from fewbits.density.calibration import LEVEL, smallest_p_value
from fewbits.density.conditional import ClassConditional
from fewbits.reports.page import ACCENT, GREY, plot, render
from fewbits.reports.sheets import item_shape, sheet
from fewbits.runtime.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SHEET_ITEMS, COMPARED = 64, 1000
SHOWN_UNLIKELY, SHOWN_TOO_LIKELY, SHOWN_VALUES, LISTED = 12, 4, 3, 300
MAP_COLOURS = np.array([(0, 0, 4), (81, 18, 124), (183, 55, 121), (252, 137, 97), (252, 253, 191)])  # of "magma"
CHANNELS = "red", "green", "blue"


@dataclass
class Value:
    place: str
    value: int
    nats: float


@dataclass
class Item:
    number: int
    nats: float
    p_value: float
    worst: list[Value]
    picture: Markup | None = None
    map: Markup | None = None


@dataclass
class Tail:
    """The items at one end of the scores. `count` of them are flagged, and `numbers` lists the first of those."""

    shown: list[Item]
    count: int
    numbers: list[int]


def learning_plot(history: Sequence[Mapping[str, float]], unit: str) -> Markup:
    x_label = next(name for name in ("epoch", "smoothing", "model") if name in history[0])

    def draw(axes: "Axes") -> None:
        style = "o" if x_label == "model" else ".-" if len(history) < 40 else "-"
        if x_label == "smoothing":
            x = np.array([entry["smoothing"] for entry in history])
            axes.set_xscale("log")
        else:
            x = np.arange(1, len(history) + 1)
            axes.locator_params("x", integer=True, min_n_ticks=1)
        for name, label, colour in ("loss", "training", GREY), ("valid_loss", "validation", ACCENT):
            if name in history[0]:
                axes.plot(x, [entry[name] for entry in history], style, color=colour, label=label, ms=4)
        axes.legend(frameon=False)

    return plot(draw, x_label, unit)


def _histogram(data: np.ndarray, samples: np.ndarray, noun: str) -> Markup:
    def draw(axes: "Axes") -> None:
        bins = np.histogram_bin_edges(np.r_[data, samples], 50).tolist()
        axes.hist(data, bins, density=True, color=GREY, alpha=0.5, label="data")
        axes.hist(samples, bins, density=True, color=ACCENT, histtype="step", label="samples")
        axes.legend(frameon=False)

    return plot(draw, f"nats for one {noun}", "density")


def _heat_map(nats: np.ndarray, top: float) -> np.ndarray:
    """Colours from 0 to 1. The square root keeps small surprises visible."""
    places = np.sqrt(nats.clip(0, top) / top)
    stops = np.linspace(0, 1, len(MAP_COLOURS))
    return np.stack([np.interp(places, stops, channel) for channel in MAP_COLOURS.T], axis=-1) / 255


class _Page:
    def __init__(self, model: ArrayDensity, X: ArrayLike) -> None:
        self.model = model
        self.rows, _ = model.check_items(X)
        self.scores = model.log_probability(self.rows)
        self.p_values = model.p_values_of(self.scores)
        self.shape = item_shape(model.shape_, self.rows.shape[1], guess=False)
        self.names = model.column_names()
        self.brightest = np.maximum(1, model.n_values_ - 1)
        self.by_surprise = np.argsort(self.scores, kind="stable")
        worst = model.value_surprises(self.rows[self.by_surprise[:SHOWN_UNLIKELY]])
        self.map_top = max(1.0, float(np.quantile(self._by_pixel(worst), 0.999)))

    def _by_pixel(self, surprises: np.ndarray) -> np.ndarray:
        return surprises.reshape(len(surprises), *self.shape[:2], -1).sum(axis=3) if self.shape else surprises

    def _place(self, column: int) -> str:
        if not self.shape:
            return str(self.names[column]) if self.names else f"column {column}"
        y, x, *channel = np.unravel_index(column, self.shape)
        return f"row {y}, column {x}" + (f", {CHANNELS[channel[0]]}" if self.shape[2:] == (3,) else "")

    def _item(self, number: int) -> Item:
        row = self.rows[number]
        surprises = self.model.value_surprises(row[None])
        columns = np.argsort(-surprises[0], kind="stable")[:SHOWN_VALUES]
        worst = [Value(self._place(column), int(row[column]), surprises[0, column]) for column in columns]
        item = Item(number, -self.scores[number], self.p_values[number], worst)
        if self.shape:
            item.picture = self.sheet(row[None], f"image {number}")
            item.map = sheet(_heat_map(self._by_pixel(surprises), self.map_top), f"the surprise of image {number}")
        return item

    def tails(self) -> tuple[Tail, Tail]:
        """The unlikely items, and those that are flagged for being too likely."""
        flagged = self.by_surprise[self.p_values[self.by_surprise] <= LEVEL]
        is_likely = self.scores[flagged] > np.median(self.model.calibration_ if len(flagged) else 0)
        unlikely = flagged[~is_likely].tolist()
        too_likely = sorted(flagged[is_likely].tolist(), key=lambda number: -self.scores[number])
        worst = self.by_surprise[:SHOWN_UNLIKELY].tolist()
        return (
            Tail(list(map(self._item, worst)), len(unlikely), unlikely[:LISTED]),
            Tail(list(map(self._item, too_likely[:SHOWN_TOO_LIKELY])), len(too_likely), too_likely[:LISTED]),
        )

    def sheet(self, rows: np.ndarray, label: str) -> Markup:
        shades = rows[:SHEET_ITEMS] / self.brightest
        if self.shape:
            return sheet(shades.reshape(-1, *self.shape), label, columns=1 if len(rows) == 1 else None)
        line_height = max(1, rows.shape[1] // (2 * SHEET_ITEMS))
        cell_width = max(1, 2 * SHEET_ITEMS // rows.shape[1])
        return sheet(shades[None].repeat(line_height, axis=1).repeat(cell_width, axis=2), label, columns=1)


def density_page(model: ArrayDensity, X: ArrayLike, names: Sequence[str] = ()) -> str:
    page = _Page(model, X)
    n_rows, width = page.rows.shape
    if len(names) not in (0, n_rows):
        raise InputError(f"names has {len(names):,} entries, but there are {n_rows:,} items.")
    n_samples = int(np.clip(model.walk_block_rows(), SHEET_ITEMS, COMPARED))
    samples = model.sample(n_samples, 0).reshape(n_samples, -1)
    unlikely, too_likely = page.tails()
    noun = "image" if model.is_of_images else "row"
    return render(
        "density.html",
        name=type(model).__name__,
        n_parameters=model.n_parameters_,
        n_classes=model.n_classes if isinstance(model, ClassConditional) else 0,
        fitted_on=model.trained_on_.get("file"),
        noun=noun,
        names=list(names),
        n_rows=n_rows,
        width=width,
        nats=-page.scores.mean(),
        bits=-page.scores.mean() / np.log(2),
        blind_bits=np.log2(model.n_values_).mean(),
        smallest_p_value=smallest_p_value(len(model.calibration_), model.is_of_images),
        is_picture=page.shape is not None,
        unlikely=unlikely,
        too_likely=too_likely,
        map_top=page.map_top,
        colours=[f"rgb({red} {green} {blue})" for red, green, blue in MAP_COLOURS],
        data=page.sheet(page.rows[np.random.default_rng(0).permutation(n_rows)[:SHEET_ITEMS]], "data"),
        samples=page.sheet(samples, "samples"),
        learning=learning_plot(model.history_, f"nats for one {noun}"),
        histogram=_histogram(-page.scores, -model.log_probability(samples), noun),
    )
