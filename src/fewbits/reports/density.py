"""The page about a density model: its learning curve, samples beside the data, and the most surprising items."""

from typing import Any

import numpy as np

from fewbits.density.arrays import ArrayDensity
from fewbits.reports.page import ACCENT, GREY, plot, render
from fewbits.reports.sheets import item_shape, sheet

SHOWN, ODDEST, COMPARED = 64, 12, 1000


def learning_plot(history: list[dict[str, Any]], unit: str) -> Any:
    x_label = next(name for name in ("epoch", "smoothing", "model") if name in history[0])

    def draw(axes: Any) -> None:
        across = [entry["smoothing"] for entry in history] if x_label == "smoothing" else range(1, len(history) + 1)
        style = "o" if x_label == "model" else ".-" if len(history) < 40 else "-"
        for name, label, colour in ("loss", "training", GREY), ("valid_loss", "validation", ACCENT):
            if name in history[0]:
                axes.plot(across, [entry[name] for entry in history], style, color=colour, label=label, ms=4)
        axes.set_xscale("log" if x_label == "smoothing" else "linear")
        axes.legend(frameon=False)

    return plot(draw, x_label, unit)


def density_page(model: ArrayDensity, X: Any) -> str:
    rows, _ = model.check_items(X)
    n_drawn = int(np.clip(model.walk_block_rows(), SHOWN, COMPARED))
    scores, top = model.log_probability(rows), max(1, model.n_values_.max() - 1)
    shape, drawn = item_shape(model.shape_, rows.shape[1], guess=False), model.sample(n_drawn, 0).reshape(n_drawn, -1)
    oddest = np.argsort(scores, kind="stable")[:ODDEST]
    surprise = model.surprise(X.iloc[oddest] if hasattr(X, "iloc") else rows[oddest])
    some = rows[np.random.default_rng(0).permutation(len(rows))[:COMPARED]]
    names = model.trained_on_.get("names") or list(getattr(model, "feature_names_in_", range(rows.shape[1])))

    def pictures(shades: np.ndarray, label: str, columns: int | None = None) -> Any:
        if shape:
            return sheet(shades.reshape(-1, *shape), label, columns)
        return sheet(shades[None].repeat(max(1, rows.shape[1] // (2 * SHOWN)), axis=1), label)

    def histogram(axes: Any) -> None:
        both = -scores, -model.log_probability(drawn)
        bins = np.histogram_bin_edges(np.concatenate(both), 50)
        axes.hist(both[0], bins, density=True, color=GREY, alpha=0.5, label="data")
        axes.hist(both[1], bins, density=True, color=ACCENT, histtype="step", label="samples")
        axes.legend(frameon=False)

    p_values = model.p_values_of(scores)
    return render(
        "density.html",
        name=type(model).__name__,
        n_rows=len(rows),
        width=rows.shape[1],
        n_parameters=model.n_parameters_,
        nats=-scores.mean(),
        bits=-scores.mean() / np.log(2),
        flagged=np.mean(p_values <= 0.05),
        is_picture=shape is not None,
        data=pictures(some[:SHOWN] / top, "data"),
        samples=pictures(drawn[:SHOWN] / top, "samples"),
        learning=learning_plot(model.history_, "nats an item"),
        histogram=plot(histogram, "nats an item", "density"),
        odd_items=pictures(rows[oddest] / top, "the most surprising items", ODDEST),
        odd_maps=pictures(np.sqrt(surprise.clip(min=0) / (surprise.max() or 1)), "their surprise", ODDEST),
        oddest=[
            (row, -scores[row], p_values[row], [(names[c], int(rows[row, c]), own[c]) for c in np.argsort(-own)[:3]])
            for row, own in zip(oddest, surprise)
        ],
    )
