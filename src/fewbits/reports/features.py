"""The feature browser: index.html lists every feature, and loads their pages, labels and search index on demand."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fewbits.io.outputs import Json, write_text
from fewbits.reports.catalogue import FEATURES_PER_FILE, page_file, search_entry, title_tokens
from fewbits.reports.labels import script
from fewbits.reports.page import ACCENT, history_plot, plot, render

if TYPE_CHECKING:
    from matplotlib.axes import Axes

STRONGEST = 16
BYTES_PER_FEATURE = 14_000


def write_report(
    folder: Path,
    settings: Json,
    metrics: Json,
    history: list[dict[str, float]],
    features: Iterator[tuple[int, Json]],
    *,
    place: str,
    dictionary: str,
    run_name: str,
) -> None:
    """`place` is the site in words, `dictionary` names the weights, and a run of a sweep has a `run_name`."""
    index, entries = [], {}
    for path, pages in groupby(features, lambda pair: page_file(folder, pair[0])):
        group = dict(pages)
        for feature, page in group.items():
            index.append((feature, page["count"], page["peak"], title_tokens(page), page["explained"]))
            entries[feature] = search_entry(page)
        write_text(path, script("loaded", group))
    write_text(folder / "search.js", script("searchable", entries))
    rates = np.array([count for _, count, *_ in index if count]) / settings["tokens"]

    def draw_rates(axes: "Axes") -> None:
        axes.hist(rates, np.geomspace(1 / settings["tokens"], 1, 48).tolist(), color=ACCENT, rwidth=0.85)
        axes.set_xscale("log")

    data = {"features": index, "tokens": settings["tokens"], "dictionary": dictionary}
    html = render(
        "features.html",
        settings=settings,
        name=Path(settings["model"]).name or "the model",
        place=place,
        run_name=run_name,
        metrics=metrics,
        never=len(index) - len(rates),
        curve=history and "fvu" in history[0] and history_plot(history, "fvu", "epoch", "variance unexplained"),
        rates=plot(draw_rates, "share of tokens on which a feature fires", "features"),
        data=data | {"perFile": FEATURES_PER_FILE, "strongest": STRONGEST},
    )
    write_text(folder / "index.html", html)


def run_summary(settings: Json, metrics: Json, place: str, report: Path) -> str:
    """For a notebook. The report itself is many files, which a cell cannot hold."""
    return render("run_summary.html", settings=settings, metrics=metrics, place=place, report=report)
