"""Many small pictures or line plots on one sheet."""

import base64
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from markupsafe import Markup
from PIL import Image

from fewbits.reports.page import ACCENT, plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def item_shape(recorded: Sequence[int] | None, width: int, guess: bool = True) -> tuple[int, ...] | None:
    """The picture that a row is: as recorded, or a square if the width is one. None if it is no picture."""
    if recorded is not None and (len(recorded) == 2 or (len(recorded) == 3 and recorded[2] in (1, 3))):
        return tuple(recorded)
    side = math.isqrt(width)
    return (side, side) if guess and side**2 == width and side >= 4 else None


def tiled(pictures: np.ndarray, columns: int | None = None) -> Image.Image:
    """Pictures with values from 0 to 1, in a grid with clear gaps."""
    n, height, width = pictures.shape[:3]
    columns = columns or math.ceil(math.sqrt(n * height / width))
    n_rows = math.ceil(n / columns)
    cells = np.zeros((n_rows * columns, height + 1, width + 1, 4), np.uint8)
    cells[:n, :-1, :-1, :3] = np.rint(255 * pictures.reshape(n, height, width, -1).clip(0, 1))
    cells[:n, :-1, :-1, 3] = 255
    lines = cells.reshape(-1, columns, height + 1, width + 1, 4).swapaxes(1, 2)
    return Image.fromarray(lines.reshape(-1, columns * (width + 1), 4)[:-1, :-1])


def sheet(pictures: np.ndarray, label: str, columns: int | None = None) -> Markup:
    file = io.BytesIO()
    tiled(pictures, columns).save(file, "PNG")
    source = base64.b64encode(file.getvalue()).decode()
    return Markup('<img class="sheet" alt="{}" src="data:image/png;base64,{}">').format(label, source)


def shades(atoms: np.ndarray) -> np.ndarray:
    """Each atom at full contrast, with zero as mid-grey."""
    peaks = np.abs(atoms).max(axis=tuple(range(1, atoms.ndim)), keepdims=True)
    return 0.5 + 0.5 * atoms / np.where(peaks > 0, peaks, 1)


def signed_sheet(atoms: np.ndarray, centred: bool = True) -> Markup:
    return sheet(shades(atoms) if centred else (atoms - atoms.min()) / (np.ptp(atoms) or 1), "atoms")


def line_sheet(vectors: np.ndarray) -> Markup:
    columns = math.ceil(math.sqrt(len(vectors) / 2))

    def draw(axes: "Axes") -> None:
        across = np.linspace(0, 0.9, vectors.shape[1])
        for number, curve in enumerate(shades(vectors)):
            line, column = divmod(number, columns)
            axes.plot(column + across, 0.9 * curve - line, color=ACCENT, linewidth=0.7, marker="." * (len(curve) < 9))
        axes.set_axis_off()

    return plot(draw, "", "", height=4.2)
