"""fewbits report"""

from pathlib import Path

import fewbits
from fewbits.cli.inputs import density_items, dictionary_rows, image_names, load_model
from fewbits.cli.options import Key, Lines, Overwrite, Reading
from fewbits.density.arrays import ArrayDensity
from fewbits.dictionary.base import Dictionary
from fewbits.io.outputs import claim
from fewbits.lm.runs.folder import files_of
from fewbits.reports.models import page_path

REPORTED_PATCHES = 50_000


def report(
    model: Path,
    data: Path,
    /,
    *,
    out: Path,
    reading: Reading | None = None,
    key: Key = None,
    lines: Lines = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a page about a model and some data.

    Parameters
    ----------
    model
        A model file.
    data
        Data of the kind that the model was fitted on.
    out
        An .html file, or a folder for index.html.
    """
    with claim(page_path(out), [*files_of(model), data], overwrite=overwrite):
        fitted = load_model(model, reading=reading)
        if not isinstance(fitted, Dictionary):
            rows, _ = density_items(data, key, fitted, lines=lines, reading=reading)
        else:
            rows, _ = dictionary_rows(data, key, fitted, REPORTED_PATCHES, reading=reading)
        names = image_names(data) if isinstance(fitted, ArrayDensity) else []
        print(f"Open {fewbits.report(fitted, rows, out, names=names, overwrite=True)}")
