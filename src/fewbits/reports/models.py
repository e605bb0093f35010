"""One page about a fitted model and some data."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sklearn.utils import get_tags

from fewbits.density.arrays import ArrayDensity
from fewbits.density.base import Density
from fewbits.dictionary.base import Dictionary
from fewbits.io.outputs import Location, claim, paths_among, write_text
from fewbits.reports.density import density_page
from fewbits.reports.dictionary import dictionary_page
from fewbits.reports.page import PAGE_SUFFIXES, written_by
from fewbits.reports.sequence import sequence_page
from fewbits.runtime.errors import InputError

if TYPE_CHECKING:
    from fewbits.density.tables.model import TableModel


def page_path(out: Location) -> Path:
    return Path(out) if Path(out).suffix.lower() in PAGE_SUFFIXES else Path(out) / "index.html"


def _page(model: Dictionary | Density, X: Any, names: Sequence[str]) -> str:
    if isinstance(model, Dictionary):
        return dictionary_page(model, X)
    if isinstance(model, ArrayDensity):
        return density_page(model, X, names)
    from fewbits.density.sequences.base import SequenceDensity  # the models that are left load PyTorch
    from fewbits.reports.table import table_page

    return sequence_page(model, X) if isinstance(model, SequenceDensity) else table_page(cast("TableModel", model), X)


def report(
    model: Dictionary | Density,
    X: object,
    out: Location = "report",
    *,
    names: Sequence[str] = (),
    overwrite: bool = False,
) -> Path:
    """Write one self-contained page about `model` on X, and return its path.

    `out` is an .html file, or a folder for index.html. Without `overwrite`, only an earlier report is replaced.
    `names` are shown in place of the numbers of an array's items.
    """
    if not isinstance(model, Dictionary | Density):
        raise InputError(f"a report needs a fitted fewbits model, not {type(model).__name__}.")
    if get_tags(model).target_tags.required:
        raise InputError("a transcoder is measured against targets, which a report lacks. Use metrics(X, y).")
    with claim(page_path(out), paths_among(X), overwrite=overwrite or written_by("report")) as path:
        write_text(path, _page(model, X, names))
    return page_path(out)
