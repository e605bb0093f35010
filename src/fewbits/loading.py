"""Opening whatever fewbits saved."""

from pathlib import Path
from typing import Any

import fewbits
from fewbits.errors import InputError
from fewbits.estimator import Model
from fewbits.storage import Location, load_arrays


def load(path: Location) -> Any:
    """A model from its file, or a run from its folder. Nothing in either is executed."""
    if Path(path).is_dir():
        from fewbits.lm.run import Run

        return Run(path)
    facts, arrays = load_arrays(path)
    name = facts.get("class")
    model_class = getattr(fewbits, name) if name in fewbits.__all__ else None
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        held = f"a {name}, which this version does not have" if name else "a checkpoint, not a finished model"
        raise InputError(f"{path} holds {held}.")
    return model_class.restore(path, facts, arrays)
