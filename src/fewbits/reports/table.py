"""The page about a TableModel: drawn columns and pairs beside real ones, their closeness, and the oddest rows."""

from itertools import combinations, pairwise
from typing import Any

import numpy as np
from scipy.stats.contingency import association, crosstab

from fewbits.density.tables.columns import Column, Numbers
from fewbits.density.tables.kinds import LEFT_OUT
from fewbits.density.tables.model import TableModel
from fewbits.reports.density import learning_plot
from fewbits.reports.page import ACCENT, GREY, plot, render

COMPARED, ODDEST, BINS, MOST_PAIRED = 20_000, 12, 8, 24


def _binned(column: Column, real: np.ndarray, drawn: np.ndarray) -> tuple[list[str], list[np.ndarray]]:
    """The names of a few bins, and the bin of each real and drawn value; −1 for a hole."""
    if isinstance(column, Numbers):
        known = np.r_[real[np.isfinite(real)], drawn]
        distinct, counts = np.unique(known, return_counts=True)
        spikes = np.flatnonzero(counts > len(known) / 5)  # each gets a bin of its own
        starts = np.unique(distinct.take([*np.arange(BINS) * len(distinct) // BINS, *spikes, *spikes + 1], mode="clip"))
        lasts = [known[(known >= low) & (known < high)].max() for low, high in pairwise([*starts, np.inf])]
        names = [
            a if a == b else f"{a} to {b}" for a, b in zip(column.spelled(starts), column.spelled(np.array(lasts)))
        ]
    else:
        starts, names = np.arange(BINS), [*column.texts[: BINS - 1], "others"]
    return names, [np.where(np.isnan(own), -1, starts.searchsorted(own, "right") - 1) for own in (real, drawn)]


def _association(a: np.ndarray, b: np.ndarray) -> float:
    """Cramér's V."""
    known = (a >= 0) & (b >= 0)
    counts = crosstab(a[known], b[known]).count
    return float(association(counts)) if min(counts.shape) > 1 else 0.0


def table_page(model: TableModel, X: Any) -> str:
    sheet = model.sheet(X)
    scores, real = model.explain(sheet, columns=False), np.random.default_rng(0).permutation(sheet.values)[:COMPARED]
    drawn = model.drawn(max(len(real), 2000), 0)
    binned = [_binned(*own) for own in zip(model.modelled, real.T, drawn.T)]
    columns = []
    for column, (names, both) in zip(model.modelled, binned):
        shares = [np.bincount(own[own >= 0], minlength=len(names)) / max(1, int(np.sum(own >= 0))) for own in both]
        columns.append((column, np.mean(both[0] < 0), [bar for bar in zip(names, *shares) if any(bar[1:])]))
    pairs = np.zeros([min(len(binned), MOST_PAIRED)] * 2)
    for i, j in combinations(range(len(pairs)), 2):
        pairs[j, i], pairs[i, j] = map(_association, binned[i][1], binned[j][1])
    oddest = sheet.frame.iloc[np.argsort(scores["p_value"].to_numpy(), kind="stable")[:ODDEST]]
    explained, near = model.explain(model.sheet(oddest, sheet.spelling)), model.closeness_

    def closeness(axes: Any) -> None:
        for name, colour in ("held_out", GREY), ("drawn", ACCENT):
            axes.ecdf(near[name], color=colour, label=name.replace("_", "-"))
        axes.legend(frameon=False)

    return render(
        "table.html",
        name="TableModel",
        n_rows=len(scores),
        nats=-scores["log_probability"].mean(),
        flagged=np.mean(scores["p_value"] <= 0.05),
        left_out={name: kind for name, kind in model.kinds_.items() if kind in LEFT_OUT},
        columns=columns,
        pairs=pairs,
        copies={name: np.mean(own == 0) for name, own in near.items()},
        closer=np.mean(np.sign(near["held_out"] - near["drawn"][:, None]) + 1) / 2,
        closeness=plot(closeness, "distance to the nearest training row", "share of rows within it"),
        learning=learning_plot(model.history_, "nats a row"),
        names=[str(name).strip() for name in oddest.columns],
        oddest=list(zip(oddest.index, explained.itertuples(), oddest.to_numpy(object, na_value="").tolist())),
    )
