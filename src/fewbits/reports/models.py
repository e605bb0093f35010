"""One page about a fitted model and some data."""

from pathlib import Path
from typing import Any

from fewbits.density.arrays import ArrayDensity
from fewbits.density.base import Density
from fewbits.dictionary.base import Dictionary
from fewbits.io.outputs import Location, begins_with, claim, paths_among, write_text
from fewbits.reports.density import density_page
from fewbits.reports.dictionary import dictionary_page
from fewbits.reports.sequence import sequence_page
from fewbits.runtime.errors import InputError

MARK = b'<meta name="generator" content="fewbits report">'


def page_path(out: Location) -> Path:
    return Path(out) if Path(out).suffix.lower() in (".html", ".htm") else Path(out) / "index.html"


def _is_report(path: Path) -> bool:
    return begins_with(path, MARK)


def _page_for(model: Any) -> Any:
    if hasattr(model, "kinds"):
        from fewbits.reports.table import table_page  # loads pandas

        return table_page
    if isinstance(model, Dictionary):
        return dictionary_page
    return density_page if isinstance(model, ArrayDensity) else sequence_page


def report(model: Any, X: Any, out: Location = "report", *, overwrite: bool = False) -> Path:
    """Write one self-contained page about `model` on X, and return its path.

    `out` is an .html file, or a folder for index.html. Without `overwrite`, only an earlier report is replaced.
    """
    if not isinstance(model, Dictionary | Density):
        raise InputError(f"a report needs a fitted fewbits model, not {type(model).__name__}.")
    with claim(page_path(out), paths_among(X), overwrite=overwrite or _is_report) as path:
        write_text(path, _page_for(model)(model, X))
    return page_path(out)
