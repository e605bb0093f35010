"""The feature browser: index.html lists every feature, and loads a feature's page from features/ on demand.

Those files are scripts that wrap JSON, because a page opened from disk may load scripts but may not fetch.
"""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from fewbits.io.outputs import write_text
from fewbits.reports.page import ACCENT, history_plot, plot, render
from fewbits.runtime.errors import InputError, first_line

STRONGEST = 16
FEATURES_PER_FILE = 64
BYTES_PER_FEATURE = 10_000
_OPENING, _CLOSING = "loaded(", ");\n"


def _file(folder: Path, number: int) -> Path:
    return folder / "features" / f"{number}.js"


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text("utf-8").removeprefix(_OPENING).removesuffix(_CLOSING)))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({first_line(error)}).") from error


def read_feature(folder: Path, feature: int) -> dict[str, Any]:
    path = _file(folder, feature // FEATURES_PER_FILE)
    if not path.exists() or (found := _read(path).get(str(feature))) is None:
        raise InputError(f"feature {feature} has no page in {path.parent}. Repeat the run with it among --pages.")
    return found


def read_summaries(folder: Path) -> dict[str, list[str]]:
    """The main tokens of each feature that fires."""
    groups = map(_read, sorted((folder / "features").glob("*.js")))
    return {number: page["tokens"][:4] for group in groups for number, page in group.items() if page["count"]}


def write_report(
    folder: Path,
    settings: dict[str, Any],
    metrics: dict[str, Any],
    history: list[dict[str, float]],
    features: Iterator[tuple[int, dict[str, Any]]],
) -> None:
    index = []
    for number, own in groupby(features, lambda pair: pair[0] // FEATURES_PER_FILE):
        group = dict(own)
        index += [(feature, page["count"], page["peak"], page["tokens"]) for feature, page in group.items()]
        write_text(_file(folder, number), _OPENING + json.dumps(group, separators=(",", ":")) + _CLOSING)
    rates = np.array([fired for _, fired, _, _ in index if fired]) / settings["tokens"]

    def draw_rates(axes: Any) -> None:
        axes.hist(rates, np.geomspace(1 / settings["tokens"], 1, 48), color=ACCENT, rwidth=0.85)
        axes.set_xscale("log")

    page = render(
        "features.html",
        settings=settings,
        name=Path(settings["model"]).name or "the model",
        metrics=metrics,
        never=len(index) - len(rates),
        curve=history and "fvu" in history[0] and history_plot(history, "fvu", "epoch", "variance unexplained"),
        rates=plot(draw_rates, "share of tokens on which a feature fires", "features"),
        data={"features": index, "tokens": settings["tokens"], "perFile": FEATURES_PER_FILE, "strongest": STRONGEST},
    )
    write_text(folder / "index.html", page)
