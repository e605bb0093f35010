"""The page about a TableModel: the oddest rows, the rules, and sampled rows, columns and pairs beside real ones."""

from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import TYPE_CHECKING

import numpy as np
from scipy.stats.contingency import association, crosstab

from fewbits.density.calibration import LEVEL
from fewbits.density.tables.data.frames import Column, Sheet, Table
from fewbits.density.tables.data.kinds import LEFT_OUT
from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.findings import describe_cells
from fewbits.density.tables.inference.ranking import worst_columns
from fewbits.density.tables.model import TableModel, sampler_for
from fewbits.reports.audit import Entry, entries_of, source_of
from fewbits.reports.density import learning_plot
from fewbits.reports.page import ACCENT, GREY, plot, render

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COMPARED_ROWS, MIN_SAMPLED_ROWS, SHOWN_SAMPLES = 20_000, 2000, 6
FIRST_FINDINGS, DESCRIBED_ROWS = 12, 500
BINS, MAX_PAIRED, MAX_COLUMNS = 8, 24, 200


@dataclass
class Comparison:
    """One column's real and sampled cells, in a few bins. A bar is a label and its two shares of all the rows."""

    column: Column
    real_bins: np.ndarray
    sampled_bins: np.ndarray
    bars: list[tuple[str, float, float]]


def _bins_of_numbers(column: Numbers, known: np.ndarray) -> tuple[list[str], np.ndarray]:
    distinct, counts = np.unique(known, return_counts=True)
    if not len(distinct):
        return [], distinct
    spikes = np.flatnonzero(counts > len(known) / 5)  # each gets a bin of its own
    starts = np.unique(distinct.take([*np.arange(BINS) * len(distinct) // BINS, *spikes, *spikes + 1], mode="clip"))
    lasts = np.array([distinct[distinct < end].max() for _, end in pairwise([*starts, np.inf])])
    ranges = zip(column.spelled(starts), column.spelled(lasts))
    return [first if first == last else f"{first} to {last}" for first, last in ranges], starts


def _compare(column: Column, real: np.ndarray, sampled: np.ndarray) -> Comparison:
    if isinstance(column, Numbers):
        both = np.r_[real, sampled]
        labels, starts = _bins_of_numbers(column, both[np.isfinite(both)])
    else:
        labels = [*column.texts[: BINS - 1], "(others)"]
        starts = np.arange(len(labels))
    bins = [np.where(np.isnan(cells), -1, starts.searchsorted(cells, "right") - 1) for cells in (real, sampled)]
    shares = [np.roll(np.bincount(part + 1, minlength=len(labels) + 1), -1) / len(part) for part in bins]
    bars = [bar for bar in zip([*labels, "(missing)"], *shares) if any(bar[1:])]
    return Comparison(column, bins[0], bins[1], bars)


def _cramers_v(first: np.ndarray, second: np.ndarray) -> float:
    known = (first >= 0) & (second >= 0)
    counts = crosstab(first[known], second[known]).count
    return float(association(counts)) if min(counts.shape) > 1 else 0.0


def _pairs(comparisons: list[Comparison]) -> np.ndarray:
    """Real below the diagonal, and sampled above."""
    table = np.zeros((len(comparisons), len(comparisons)))
    for (i, first), (j, second) in combinations(enumerate(comparisons), 2):
        table[j, i] = _cramers_v(first.real_bins, second.real_bins)
        table[i, j] = _cramers_v(first.sampled_bins, second.sampled_bins)
    return table


def _oddest(model: TableModel, sheet: Sheet, scores: np.ndarray, terms: np.ndarray) -> tuple[list[Entry], int]:
    """The flagged rows, or a few more, with repeats folded together; and how many flagged rows are left unlisted."""
    p_values, worst = model.p_values_for(scores), worst_columns(terms)
    n_flagged = int(np.sum(p_values <= LEVEL))
    ranked = np.argsort(-scores, kind="stable")
    rows = ranked[worst[ranked] >= 0][: np.clip(n_flagged, FIRST_FINDINGS, DESCRIBED_ROWS)]
    findings = describe_cells(model.joint, sheet, rows, worst[rows]).assign(p_value=p_values[rows])
    return entries_of(findings, sheet.frame, sheet.positions), max(0, n_flagged - len(rows))


def table_page(model: TableModel, X: Table) -> str:
    sheet = model.sheet(X)
    scores, terms = model.judge(sheet)
    entries, n_unlisted = _oddest(model, sheet, scores, terms)
    real = np.random.default_rng(0).permutation(sheet.values)[:COMPARED_ROWS]
    sampled = model.sampled_values(max(len(real), MIN_SAMPLED_ROWS), sampler_for(0))
    columns = sheet.columns[:MAX_COLUMNS]
    comparisons = [_compare(*cells) for cells in zip(columns, real.T, sampled.T)]
    of_sampled, of_held_out = model.closeness_["drawn"], model.closeness_["held_out"]

    def closeness(axes: "Axes") -> None:
        axes.ecdf(of_held_out, color=GREY, label="real, held out")
        axes.ecdf(of_sampled, color=ACCENT, label="sampled")
        axes.legend(frameon=False)

    return render(
        "table.html",
        name="A model of a table",
        source=source_of(sheet.frame),
        n_rows=len(scores),
        n_columns=len(sheet.columns),
        trained_on=model.trained_on_,
        nats=-model.score(sheet),
        flagged=np.mean(model.p_values_for(scores) <= LEVEL) if len(model.calibration_) else None,
        left_out={name: kind for name, kind in model.kinds_.items() if kind in LEFT_OUT},
        entries=entries,
        n_first=FIRST_FINDINGS,
        n_unlisted=n_unlisted,
        rules=list(model.rules_.itertuples()),
        samples=list(zip(*(column.spelled(cells[:SHOWN_SAMPLES]) for column, cells in zip(columns, sampled.T)))),
        comparisons=comparisons,
        pairs=_pairs(comparisons[:MAX_PAIRED]),
        copies={"sampled": np.mean(of_sampled == 0), "held_out": np.mean(of_held_out == 0)},
        closer=np.mean(np.sign(of_held_out - of_sampled[:, None]) + 1) / 2,
        closeness=plot(closeness, "distance to the nearest training row", "share of rows within it"),
        learning=learning_plot(model.history_, "nats a row"),
    )
