"""The page about any dictionary: the rows that it describes worst, and its atoms, learning and usage, beside PCA."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from fewbits.dictionary.alternating import AlternatingDictionary
from fewbits.dictionary.base import Dictionary
from fewbits.dictionary.kmeans import KMeans
from fewbits.dictionary.metrics import measure, pca_coder
from fewbits.io.rows import Rows, block_rows, sample_rows
from fewbits.reports.page import ACCENT, GREY, history_plot, plot, render
from fewbits.reports.sheets import item_shape, line_sheet, sheet, signed_sheet
from fewbits.runtime.threads import blocks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SAMPLE_VALUES = 2**22
SHOWN_PICTURES, SHOWN_LINES, SHOWN_ROWS = 256, 64, 4
Shape = tuple[int, ...] | None


@dataclass
class WorstRow:
    number: int
    times_mean: float  # its squared error, over the mean one
    pictures: list[Markup]


def _plane(sample: np.ndarray, vectors: np.ndarray, as_points: bool) -> Markup:
    def draw(axes: "Axes") -> None:
        points = sample[:: max(1, len(sample) // 1000)]
        axes.scatter(points[:, 0], points[:, 1], s=4, color=GREY, linewidths=0)
        if as_points:
            axes.scatter(vectors[:, 0], vectors[:, 1], color=ACCENT)
        else:
            for vector in vectors * np.linalg.norm(sample, axis=1).max():
                axes.plot(*np.outer(vector, [-1, 1]), color=ACCENT, linewidth=1)
        axes.set_aspect("equal", "datalim")

    return plot(draw, "column 0", "column 1")


def _picture(vectors: np.ndarray, sample: np.ndarray, shape: Shape, as_points: bool = False) -> Markup:
    if sample.shape[1] == 2:
        return _plane(sample, vectors, as_points)
    return signed_sheet(vectors.reshape(-1, *shape), centred=not as_points) if shape else line_sheet(vectors)


def _beside(row: np.ndarray, rebuilt: np.ndarray, shape: Shape) -> list[Markup]:
    if shape:
        pair = np.array([row, rebuilt], float)
        shades = ((pair - pair.min()) / (np.ptp(pair) or 1)).reshape(2, 1, *shape)
        return [sheet(shades[0], "the row", 1), sheet(shades[1], "the row, rebuilt", 1)]

    def draw(axes: "Axes") -> None:
        marker = "." if len(row) <= 32 else ""
        axes.plot(row, color=GREY, marker=marker)
        axes.plot(rebuilt, color=ACCENT, marker=marker)
        axes.locator_params("x", integer=True)

    return [plot(draw, "column", "", height=2.4)]


def _worst_rows(model: Dictionary, rows: Rows, shape: Shape) -> list[WorstRow]:
    errors = np.empty(len(rows))
    for block in blocks(len(rows), block_rows(rows)):
        errors[block] = np.square(model.reconstruct(rows[block])[1] - rows[block], dtype=float).sum(axis=1)
    worst = []
    for number in np.argsort(-errors, kind="stable")[:SHOWN_ROWS].tolist():
        row = rows[number : number + 1]
        pictures = _beside(row[0], model.reconstruct(row)[1][0], shape)
        worst.append(WorstRow(number, errors[number] / (errors.mean() or 1), pictures))
    return worst


def _stopped_at_limit(model: Dictionary) -> bool:
    if not isinstance(model, AlternatingDictionary) or not model.history_ or "n_iter_" not in vars(model):
        return False
    objectives = [entry["objective"] for entry in model.history_[-2:]]
    has_settled = len(objectives) == 2 and abs(objectives[0] - objectives[1]) <= model.tol * objectives[1]
    return model.n_iter_ >= model._iterations(model.trained_on_["rows"]) and not has_settled


def dictionary_page(model: Dictionary, X: ArrayLike) -> str:
    rows = model._rows(X)
    sample = sample_rows(rows, max(SAMPLE_VALUES // rows.shape[1], 2048), np.random.default_rng(0))
    figures = measure(model.reconstruct, sample)
    uses = np.bincount(model.reconstruct(sample)[0].indices, minlength=len(model.components_))
    by_use = np.argsort(-uses, kind="stable")
    shape = item_shape(model.trained_on_.get("shape"), rows.shape[1])
    n_shown = min(len(uses), SHOWN_PICTURES if shape or rows.shape[1] == 2 else SHOWN_LINES)
    n_components = min(max(1, math.ceil(figures["l0"] - 0.5)), *sample.shape)
    pca, directions = pca_coder(sample, n_components, kept=n_shown)
    error = "squared_error" if model.history_ and "squared_error" in model.history_[0] else "fvu"
    error_label = "squared error" if error == "squared_error" else "variance unexplained"

    def usage(axes: "Axes") -> None:
        axes.stairs(100 * uses[by_use] / len(sample), color=ACCENT, fill=True)

    return render(
        "dictionary.html",
        name=type(model).__name__,
        fitted_on=model.trained_on_.get("file"),
        n_atoms=len(uses),
        n_shown=n_shown,
        dim=rows.shape[1],
        n_rows=len(rows),
        n_measured=len(sample),
        figures=figures,
        pca=measure(pca, sample),
        n_components=n_components,
        stopped_after=len(model.history_) if _stopped_at_limit(model) else None,
        is_picture=shape is not None,
        worst_rows=_worst_rows(model, rows, shape),
        atoms=_picture(model.components_[by_use[:n_shown]], sample, shape, isinstance(model, KMeans)),
        directions=_picture(directions[:n_shown], sample, shape),
        history=model.history_ and history_plot(model.history_, error, "iteration", error_label),
        usage=plot(usage, "atoms, most used first", "% of rows"),
    )
