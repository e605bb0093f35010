"""The feature browser: index.html lists every feature, and loads a feature's page from features/ on demand.

Those files are scripts that wrap JSON, because a page opened from disk may load scripts but may not fetch.
"""

import json
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from fewbits.errors import InputError, first_line
from fewbits.reports.page import ACCENT, history_plot, plot, render
from fewbits.storage import write_text

STRONGEST = 16
FEATURES_PER_FILE = 64
BYTES_PER_FEATURE = 10_000
_OPENING, _CLOSING = "loaded(", ");\n"


def _file(folder: Path, number: int) -> Path:
    return folder / "features" / f"{number}.js"


def read_feature(folder: Path, feature: int) -> dict[str, Any]:
    path = _file(folder, feature // FEATURES_PER_FILE)
    try:
        return json.loads(path.read_text("utf-8").removeprefix(_OPENING).removesuffix(_CLOSING))[str(feature)]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is missing or damaged ({first_line(error)}).") from error


def write_report(
    folder: Path,
    settings: dict[str, Any],
    metrics: dict[str, Any],
    history: list[dict[str, float]],
    features: Iterator[dict[str, Any]],
) -> None:
    index = []
    numbered = enumerate(features)
    for number in count():
        if not (group := dict(islice(numbered, FEATURES_PER_FILE))):
            break
        index += [(feature["count"], feature["peak"], feature["tokens"]) for feature in group.values()]
        write_text(_file(folder, number), _OPENING + json.dumps(group, separators=(",", ":")) + _CLOSING)
    rates = np.array([fired for fired, _, _ in index if fired]) / settings["tokens"]

    def draw_rates(axes: Any) -> None:
        axes.hist(rates, np.geomspace(1 / settings["tokens"], 1, 48), color=ACCENT, rwidth=0.85)
        axes.set_xscale("log")

    page = render(
        "features.html",
        settings=settings,
        name=Path(settings["model"]).name or "the model",
        metrics=metrics,
        never=len(index) - len(rates),
        curve=history_plot(history, "fvu", "epoch", "variance unexplained"),
        rates=plot(draw_rates, "share of tokens on which a feature fires", "features"),
        data={"features": index, "tokens": settings["tokens"], "perFile": FEATURES_PER_FILE, "strongest": STRONGEST},
    )
    write_text(folder / "index.html", page)
