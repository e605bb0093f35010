"""The page about any dictionary: its atoms, learning curve and usage, beside PCA."""

import math
from typing import Any

import numpy as np

from fewbits.dictionary.base import Dictionary
from fewbits.dictionary.metrics import measure, pca_coder
from fewbits.io.rows import Rows, sample_rows
from fewbits.reports.page import ACCENT, GREY, history_plot, plot, render
from fewbits.reports.sheets import curves, item_shape, signed_sheet

SAMPLE_VALUES = 2**22
SHOWN = 256


def _plane(sample: np.ndarray, vectors: np.ndarray, as_points: bool) -> Any:
    def draw(axes: Any) -> None:
        axes.scatter(*sample[:: max(1, len(sample) // 1000)].T, s=4, color=GREY, linewidths=0)
        if as_points:
            axes.scatter(*vectors.T, color=ACCENT)
        else:
            for vector in vectors * np.linalg.norm(sample, axis=1).max():
                axes.plot(*np.outer(vector, [-1, 1]), color=ACCENT, linewidth=1)
        axes.set_aspect("equal", "datalim")

    return plot(draw, "column 0", "column 1")


def _picture(vectors: np.ndarray, sample: np.ndarray, shape: tuple[int, ...] | None, as_points: bool = False) -> Any:
    if sample.shape[1] == 2:
        return _plane(sample, vectors, as_points)
    return signed_sheet(vectors.reshape(-1, *shape), centred=not as_points) if shape else curves(vectors[:64])


def dictionary_page(model: Dictionary, X: Any) -> str:
    rows: Rows = model._rows(X)
    sample = sample_rows(rows, max(SAMPLE_VALUES // rows.shape[1], 2048), np.random.default_rng(0))
    figures = measure(model.reconstruct, sample)
    uses = np.bincount(model.reconstruct(sample)[0].indices, minlength=len(model.components_))
    order = np.argsort(-uses, kind="stable")
    n_components = min(max(1, math.ceil(figures["l0"] - 0.5)), *sample.shape)
    pca, directions = pca_coder(sample, n_components, kept=SHOWN)
    shape = item_shape(model.trained_on_.get("shape"), rows.shape[1])
    curve = "squared_error" if model.history_ and "squared_error" in model.history_[0] else "fvu"

    def usage(axes: Any) -> None:
        axes.stairs(100 * uses[order] / len(sample), color=ACCENT, fill=True)

    return render(
        "dictionary.html",
        name=type(model).__name__,
        n_atoms=len(uses),
        dim=rows.shape[1],
        n_rows=len(rows),
        n_measured=len(sample),
        figures=figures,
        pca=measure(pca, sample),
        n_components=n_components,
        atoms=_picture(model.components_[order[:SHOWN]], sample, shape, hasattr(model, "predict")),
        directions=_picture(directions, sample, shape),
        history=model.history_ and history_plot(model.history_, curve, "iteration", curve.replace("_", " ")),
        usage=plot(usage, "atoms, most used first", "% of rows"),
    )
