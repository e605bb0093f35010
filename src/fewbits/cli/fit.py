"""fewbits fit KIND"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fewbits
from fewbits.cli import KINDS
from fewbits.cli.inputs import dictionary_rows
from fewbits.cli.options import Command, Key, Overwrite, Quiet, check_output, options_of
from fewbits.errors import check_count


def _fit(model: Any, read: Callable[[], tuple[Any, dict[str, Any]]], data: Path, out: Path, overwrite: bool) -> None:
    model.check_options()
    check_output(out, overwrite, data)
    checkpoint = out.with_name(out.name + ".checkpoint")
    resumable = "checkpoint" in inspect.signature(model.fit).parameters
    rows, facts = read()
    model.fit(rows, **({"checkpoint": checkpoint} if resumable else {}))
    model.trained_on_ |= facts | {"file": data.resolve().name}
    model.save(out)
    if resumable:
        checkpoint.unlink(missing_ok=True)


def _dictionary_command(model_class: Any) -> Command:
    @options_of(model_class, init=str, coder=str)
    def fit(
        data: Path,
        /,
        *,
        out: Path,
        key: Key = None,
        size: int = 8,
        patches: int = 100_000,
        whiten: bool = False,
        overwrite: Overwrite = False,
        quiet: Quiet = False,
        **options: Any,
    ) -> None:
        """Fit a dictionary to a data file, or to patches of images.

        Parameters
        ----------
        data
            A .npy, .npz or CSV file with a sample in each row; or an image, or a folder of them.
        out
            The model file to write, such as model.safetensors.
        size
            For images: the side of a patch.
        patches
            For images: how many patches to draw.
        whiten
            For images: flatten each one's spectrum first.
        """
        check_count("size", size)
        check_count("patches", patches)
        patching, model = {"size": size, "whiten": whiten}, model_class(**options, verbose=not quiet)
        _fit(model, lambda: dictionary_rows(data, key, patching, patches), data, out, overwrite)

    return fit


def __getattr__(name: str) -> Command:
    """Each kind's command is built on demand, so that only its own model is imported."""
    if name not in KINDS:
        raise AttributeError(name)
    return _dictionary_command(getattr(fewbits, KINDS[name][0]))
