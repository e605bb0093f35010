"""Opening whatever fewbits saved, and other tools' autoencoders."""

from pathlib import Path
from typing import Any

from fewbits.estimator import load_model
from fewbits.io.outputs import Location


def load(path: Location) -> Any:
    """A model, a run, a sweep, or an autoencoder of SAELens, sparsify or Gemma Scope. Nothing in any is executed."""
    if not Path(path).is_dir() and Path(path).suffix.lower() != ".npz":
        return load_model(path)
    from fewbits.lm.runs.folder import MANIFEST
    from fewbits.lm.runs.run import Run
    from fewbits.lm.runs.sweep import SWEEP, Sweep
    from fewbits.sae.formats.exchange import is_foreign, read_foreign

    if (Path(path) / SWEEP).exists():
        return Sweep(path)
    return read_foreign(Path(path)) if is_foreign(Path(path)) and not (Path(path) / MANIFEST).exists() else Run(path)
