"""fewbits fit KIND"""

import inspect
from pathlib import Path
from typing import Any

import fewbits
from fewbits.cli import KINDS
from fewbits.cli.options import Command, Key, Overwrite, Quiet, check_output, options_of
from fewbits.data.files import read_rows


def _command(class_name: str) -> Command:
    model_class = getattr(fewbits, class_name)

    @options_of(model_class)
    def fit(
        data: Path, /, *, out: Path, key: Key = None, overwrite: Overwrite = False, quiet: Quiet = False, **options: Any
    ) -> None:
        """Fit a model to a data file.

        Parameters
        ----------
        data
            A .npy, .npz or CSV file with a sample in each row.
        out
            The model file to write, such as model.safetensors.
        """
        model = model_class(**options, verbose=not quiet)
        model.check_options()
        check_output(out, overwrite, data)
        checkpoint = out.with_name(out.name + ".checkpoint")
        resumable = "checkpoint" in inspect.signature(model.fit).parameters
        model.fit(read_rows(data, key), **({"checkpoint": checkpoint} if resumable else {}))
        model.trained_on_["file"] = data.name
        model.save(out)
        if resumable:
            checkpoint.unlink(missing_ok=True)

    return fit


def __getattr__(name: str) -> Command:
    """Each kind's command is built on demand, so that only its own model is imported."""
    if name not in KINDS:
        raise AttributeError(name)
    return _command(KINDS[name][0])
