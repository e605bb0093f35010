"""fewbits info"""

import json
from pathlib import Path

import fewbits


def info(model: Path, /) -> None:
    """Describe a model file or a run, as JSON.

    Parameters
    ----------
    model
        A model file, or a run's folder.
    """
    loaded = fewbits.load(model)
    if hasattr(loaded, "runs"):
        return print(json.dumps({"runs": loaded.table}, indent=2))
    fitted = getattr(loaded, "dictionary", loaded)
    facts = {
        "class": type(fitted).__name__,
        "options": fitted.stored_options(),
        "parameters": fitted.n_parameters_,
        "trained_on": fitted.trained_on_,
        "last_of_history": fitted.history_[-1] if fitted.history_ else None,
    }
    if hasattr(fitted, "kinds_"):
        facts["kinds"] = fitted.kinds_
    if fitted is not loaded:
        facts["metrics"] = loaded.metrics
    print(json.dumps(facts, indent=2, default=lambda array: f"an array of shape {array.shape}"))
