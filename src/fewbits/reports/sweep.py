"""The page that compares the runs of a sweep."""

from itertools import groupby
from pathlib import Path
from typing import Any

from fewbits.reports.page import plot, render


def sweep_page(settings: dict[str, Any], table: list[dict], details: list[dict], split: float, same: float) -> str:
    def curves(measure: str) -> Any:
        def line(row: dict) -> tuple:
            return row["kind"], row["n_components"]

        def draw(axes: Any) -> None:
            for (kind, size), rows in groupby(sorted(table, key=lambda row: (line(row), row["l0"])), line):
                axes.plot(
                    *zip(*((row["l0"], row[measure]) for row in rows)), marker="o", ms=4, label=f"{kind}, {size:,}"
                )
            axes.set_xlim(0, 1.15 * max(1, *(row["l0"] for row in table)))
            axes.legend(frameon=False, fontsize=8)

        return draw

    return render(
        "sweep.html",
        name=Path(settings["model"]).name or "the model",
        settings=settings,
        table=table,
        details=details,
        split=split,
        same=same,
        error=plot(curves("fvu_without_outliers"), "features active on a token", "variance unexplained"),
        loss=plot(curves("loss_recovered"), "features active on a token", "loss recovered"),
    )
