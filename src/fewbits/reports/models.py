"""One page about a fitted model and some data."""

from pathlib import Path
from typing import Any

from fewbits.density.arrays import ArrayDensity
from fewbits.density.base import Density
from fewbits.dictionary.base import Dictionary
from fewbits.io.outputs import Location, write_text
from fewbits.reports.density import density_page
from fewbits.reports.dictionary import dictionary_page
from fewbits.reports.sequence import sequence_page
from fewbits.runtime.errors import InputError

MARK = b'<meta name="generator" content="fewbits report">'


def page_path(out: Location) -> Path:
    return Path(out) if Path(out).suffix.lower() in (".html", ".htm") else Path(out) / "index.html"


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
    path = page_path(out)
    if path.is_file() and not overwrite:
        with path.open("rb") as file:
            if MARK not in file.read(1024):
                raise InputError(f"{path} exists, and is not a report. Choose another out, or pass overwrite=True.")
    if not isinstance(model, Dictionary | Density):
        raise InputError(f"a report needs a fitted fewbits model, not {type(model).__name__}.")
    write_text(path, _page_for(model)(model, X))
    return path
