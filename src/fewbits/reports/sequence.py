"""The page about a model of sequences: its most surprising passages and items, samples, and the learning curve."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fewbits.density.calibration import smallest_p_value
from fewbits.reports.density import learning_plot
from fewbits.reports.page import render

if TYPE_CHECKING:
    from fewbits.density.sequences.base import SequenceDensity

PASSAGE, CONTEXT, SHOWN = 60, 30, 8  # a passage's length, what is shown on each side, and how many
SHOWN_ITEMS, ITEM_LENGTH, SHOWN_LENGTH = 12, 200, 2400
TOP_NATS = 8  # the end of the scale


@dataclass
class Excerpt:
    item: int
    start: int
    line: int | None
    nats: float  # the mean
    before: str
    shaded: list[tuple[str, float]]
    after: str


def _spelled(item: str | np.ndarray) -> list[str]:
    return list(item) if isinstance(item, str) else [f"{value} " for value in item.tolist()]


def _excerpt(number: int, item: str | np.ndarray, surprise: np.ndarray, start: int, length: int) -> Excerpt:
    stop, opening = start + length, max(0, start - CONTEXT)
    return Excerpt(
        item=number,
        start=start,
        line=item.count("\n", 0, start) + 1 if isinstance(item, str) else None,
        nats=surprise[start:stop].sum() / max(1, len(surprise[start:stop])),
        before="…" * (opening > 0) + "".join(_spelled(item[opening:start])),
        shaded=list(zip(_spelled(item[start:stop]), surprise[start:stop].tolist())),
        after="".join(_spelled(item[stop : stop + CONTEXT])) + "…" * (stop + CONTEXT < len(item)),
    )


def top_passages(surprises: list[np.ndarray], length: int, count: int) -> list[tuple[int, int]]:
    """The item and start of the stretches with the most surprise, none of which overlap. A short item is one."""
    sums = []
    for surprise in surprises:
        running = np.r_[0, surprise.cumsum()]
        sums.append(running[length:] - running[:-length] if len(surprise) >= length else running[-1:])
    peaks = np.array([window_sums.max() for window_sums in sums])
    passages: list[tuple[int, int]] = []
    while len(passages) < count and peaks.max() > 0:
        number = int(peaks.argmax())
        start = int(sums[number].argmax())
        passages.append((number, start))
        sums[number][max(0, start - length + 1) : start + length] = 0
        peaks[number] = sums[number].max()
    return passages


def sequence_page(model: "SequenceDensity", X: Iterable) -> str:
    items, _ = model.check_items(X)
    surprises = list(model.surprise(items))
    lengths = np.array(list(map(len, items)))
    totals = np.array([surprise.sum() for surprise in surprises])
    nats = totals.sum() / max(1, lengths.sum())
    means = totals / np.maximum(1, lengths + model.ends_)
    worst = np.argsort(-means, kind="stable")[:SHOWN_ITEMS].tolist()
    shown_length = ITEM_LENGTH if len(items) > 1 else SHOWN_LENGTH
    passages = top_passages(surprises, PASSAGE, SHOWN) if lengths.max() > ITEM_LENGTH else []
    samples = model.sample(6 if model.items_ else 1, 0, length=min(400, model.length_))
    return render(
        "sequence.html",
        name=type(model).__name__,
        n_parameters=model.n_parameters_,
        fitted_on=model.trained_on_.get("file"),
        n_items=len(items),
        length=int(lengths.sum()),
        unit="character" if model.vocabulary_ else "value",
        nats=nats,
        bits=nats / np.log(2),
        top_nats=TOP_NATS,
        smallest_p_value=smallest_p_value(len(model.calibration_), two_sided=model.calibration_.ndim == 2),
        passages=[_excerpt(n, items[n], surprises[n], start, PASSAGE) for n, start in passages],
        items=[
            (_excerpt(n, items[n], surprises[n], 0, shown_length), p_value, means[n], lengths[n])
            for n, p_value in zip(worst, model.p_values([items[n] for n in worst]))
        ],
        samples=["".join(_spelled(sample)) for sample in samples],
        learning=learning_plot(model.history_, "nats a token"),
    )
