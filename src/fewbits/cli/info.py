"""fewbits info"""

import json
from pathlib import Path
from typing import Protocol, runtime_checkable

import fewbits
from fewbits.cli.inputs import RunLike
from fewbits.estimator import Model
from fewbits.io.outputs import Json


@runtime_checkable
class _SweepLike(Protocol):
    runs: list[RunLike]
    table: list[Json]


@runtime_checkable
class _FittedTable(Protocol):
    kinds_: dict[str, str]


def _describe(loaded: Model | RunLike | _SweepLike | list[Model]) -> Json:
    if isinstance(loaded, list):
        return {"dictionaries": list(map(_describe, loaded))}
    if isinstance(loaded, _SweepLike):
        return {"runs": loaded.table}
    if isinstance(loaded, RunLike):
        return _describe(loaded.dictionary) | {"metrics": loaded.metrics}
    facts = {
        "class": type(loaded).__name__,
        "options": loaded.stored_options(),
        "parameters": loaded.n_parameters_,
        "trained_on": loaded.trained_on_,
        "last_of_history": loaded.history_[-1] if loaded.history_ else None,
    }
    return facts | ({"kinds": loaded.kinds_} if isinstance(loaded, _FittedTable) else {})


def info(model: Path, /) -> None:
    """Describe a model file or a run, as JSON.

    Parameters
    ----------
    model
        A model file, or a run's folder.
    """
    facts = _describe(fewbits.load(model))
    print(json.dumps(facts, indent=2, default=lambda array: f"an array of shape {array.shape}"))
