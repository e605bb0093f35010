"""The page that compares the runs of a sweep."""

from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from fewbits.io.outputs import Json
from fewbits.reports.page import plot, render

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def sweep_page(model: str, table: list[Json], details: list[Json], replaced: Json, split: float, same: float) -> str:
    """`replaced` has the figures with every MLP replaced at once, if there are any."""
    by_layer = len({row["layer"] for row in table}) > 1
    by_site = len({row["site"] for row in table}) > 1
    across, across_label = ("layer", "layer") if by_layer else ("l0", "features active on a token")

    def series(row: Json) -> str:
        name = f"{row['kind']}, {row['n_components']:,}"
        name += f", k = {row['k']}" if by_layer else ""
        return f"{row['site']}: {name}" if by_site else name

    def draw(measure: str, axes: "Axes") -> None:
        for name, group in groupby(sorted(table, key=lambda row: (series(row), row[across])), series):
            rows = list(group)
            axes.plot([row[across] for row in rows], [row[measure] for row in rows], marker="o", ms=4, label=name)
        if by_layer:
            axes.locator_params("x", integer=True)
        else:
            axes.set_xlim(0, 1.15 * max(1, *(row["l0"] for row in table)))
        axes.legend(frameon=False, fontsize=8)

    return render(
        "sweep.html",
        name=Path(model).name or "the model",
        table=table,
        details=details,
        replaced=replaced,
        split=split,
        same=same,
        error=plot(partial(draw, "fvu_without_outliers"), across_label, "variance unexplained"),
        loss=plot(partial(draw, "loss_recovered"), across_label, "loss recovered"),
    )


def sweep_summary(table: list[Json], report: Path) -> str:
    """For a notebook."""
    return render("sweep_summary.html", table=table, report=report)
