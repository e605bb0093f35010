"""Templates and plots, shared by every report."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup, escape

from fewbits.io.outputs import begins_with

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PAGE_SUFFIXES = ".html", ".htm"
ACCENT, GREY = "#d9622b", "#8a847b"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fewbits",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "text.color"), GREY),
}


def _visible(token: str) -> str:
    """As in tokens.js."""
    return token.replace("\n", "↵").replace("\t", "⇥")


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fewbits.reports"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["visible"] = _visible
    return environment.get_template(template).render(**values)


def written_by(command: str) -> Callable[[Path], bool]:
    """A test of whether a file is a page of "fewbits `command`"."""
    return partial(begins_with, mark=f'<meta name="generator" content="fewbits {command}">'.encode())


def framed(page: str, height: int = 620) -> str:
    """A whole page, for a notebook's cell. The frame keeps its styles and scripts apart from the notebook's."""
    style = f"width: 100%; height: {height}px; border: 0; resize: vertical"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(page)}"></iframe>'


def plot(draw: Callable[["Axes"], object], x_label: str, y_label: str, height: float = 2.7) -> Markup:
    """What draw(axes) draws, as SVG to put in a page."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.6, height), layout="constrained")
        draw(figure.add_subplot(xlabel=x_label, ylabel=y_label))
        text = io.StringIO()
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=blank)
    return Markup("<svg" + text.getvalue().partition("<svg")[2])


def history_plot(history: list[dict[str, float]], name: str, x_label: str, y_label: str) -> Markup:
    def draw(axes: "Axes") -> None:
        marker = "o" if len(history) <= 40 else None
        axes.plot(range(1, len(history) + 1), [entry[name] for entry in history], color=ACCENT, marker=marker, ms=4)
        axes.locator_params("x", integer=True, min_n_ticks=1)

    return plot(draw, x_label, y_label)
