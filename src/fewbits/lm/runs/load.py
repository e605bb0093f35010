"""Opening whatever fewbits saved, and other tools' dictionaries."""

from pathlib import Path
from typing import Any

from fewbits.estimator import load_model
from fewbits.io.model_files import is_model_file
from fewbits.io.outputs import Location


def load(path: Location, site: str | None = None) -> Any:
    """A model, a run, a sweep, or another tool's dictionary or list of them. Nothing in any is executed.

    `site` is for another tool's files that do not say which site they are for.
    """
    path = Path(path)
    if not path.is_dir() and (not path.is_file() or is_model_file(path)):
        return load_model(path)
    from fewbits.lm.runs.folder import MANIFEST
    from fewbits.lm.runs.run import Run
    from fewbits.lm.runs.sweep import SWEEP, Sweep
    from fewbits.sae.formats.exchange import is_foreign, read_foreign

    if (path / SWEEP).exists():
        return Sweep(path)
    if not (path / MANIFEST).exists() and is_foreign(path):
        return read_foreign(path, site)
    return Run(path) if path.is_dir() else load_model(path)
