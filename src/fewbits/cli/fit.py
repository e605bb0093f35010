"""fewbits fit KIND"""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sklearn.base import DensityMixin

import fewbits
from fewbits.cli import KINDS
from fewbits.cli.inputs import apply_reading, density_items, dictionary_rows
from fewbits.cli.labels import LabelReader, Labels, label_file
from fewbits.cli.options import Command, CsvReading, Key, Lines, Overwrite, Quiet, options_of, pairs
from fewbits.estimator import Model
from fewbits.io.outputs import Json, check_place, claim, refuse_inputs
from fewbits.runtime.errors import InputError, check_count
from fewbits.training import ranks
from fewbits.training.checkpoints import remove_checkpoint


def _checkpoint(model: Model, out: Path) -> Path | None:
    return out.with_name(out.name + ".checkpoint") if "checkpoint" in inspect.signature(model.fit).parameters else None


@contextmanager
def _claimed(model: Model, out: Path, overwrite: bool, *inputs: Path | None) -> Iterator[Path]:
    model.check_options()
    with claim(out, inputs, overwrite=overwrite, lock=ranks.is_leader()) as path:
        if checkpoint := _checkpoint(model, path):
            refuse_inputs([check_place(checkpoint)], inputs, inside_folders=False)
        yield path


def _fit(model: Model, rows: object, facts: Json, data: Path, out: Path, **more: object) -> None:
    if checkpoint := _checkpoint(model, out):
        more["checkpoint"] = checkpoint
    model.fit(rows, **more)
    if ranks.is_leader():
        model.trained_on_ |= facts | {"file": data.resolve().name}
        model.save(out, overwrite=True)
        if checkpoint:
            remove_checkpoint(checkpoint)


def _dictionary_command(model_class: type[Model]) -> Command:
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
        reading: CsvReading | None = None,
        overwrite: Overwrite = False,
        quiet: Quiet = False,
        **options: object,
    ) -> None:
        """Fit a dictionary to a data file, or to patches of images.

        Parameters
        ----------
        data
            A .npy, .npz, CSV, Excel or Parquet file with a sample in each row; or an image, or a folder of them.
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
        model = model_class(**options, verbose=not quiet)
        with _claimed(model, out, overwrite, data) as out:
            patching = {"size": size, "whiten": whiten}
            rows, facts = dictionary_rows(data, key, n=patches, patching=patching, reading=reading)
            _fit(model, rows, facts, data, out)

    return fit


def _transcoder_command(model_class: type[Model]) -> Command:
    @options_of(model_class)
    def fit(
        inputs: Path,
        targets: Path,
        /,
        *,
        out: Path,
        reading: CsvReading | None = None,
        overwrite: Overwrite = False,
        quiet: Quiet = False,
        **options: object,
    ) -> None:
        """Fit a transcoder, which predicts each target from a sparse code of its input.

        Parameters
        ----------
        inputs
            A .npy, .npz or CSV file with an input in each row.
        targets
            Another, with the target of each of those rows.
        out
            The model file to write, such as model.safetensors.
        """
        model = model_class(**options, verbose=not quiet)
        with _claimed(model, out, overwrite, inputs, targets) as out:
            target_rows, _ = dictionary_rows(targets, None, reading=reading)
            rows, facts = dictionary_rows(inputs, None, reading=reading)
            _fit(model, rows, facts, inputs, out, y=target_rows)

    return fit


def _parse_option(text: str) -> object:
    """A word as it is; or numbers, such as 500,500; or pairs, such as a=b,c=d; or JSON, such as {"2": [0, 1]}."""
    if "=" in text and text[:1] != "{":
        return pairs("kinds", text.split(","))
    is_bare_list = "," in text and not text.startswith(("[", "{"))
    try:
        value = json.loads(f"[{text}]" if is_bare_list else text)
    except ValueError:
        return text
    return {int(k) if k.isdecimal() else k: v for k, v in value.items()} if isinstance(value, dict) else value


def _density_command(model_class: type[Model]) -> Command:
    typed_as_text = dict.fromkeys(("order", "n_values", "parents", "hidden", "kinds"), str | None)

    @options_of(model_class, skip=vars(CsvReading()), missing=list[str] | None, **typed_as_text)
    def fit(
        data: Path,
        /,
        *,
        out: Path,
        key: Key = None,
        valid: Path | None = None,
        valid_key: Key = None,
        labels: Labels = None,
        valid_labels: str | None = None,
        lines: Lines = False,
        reading: CsvReading | None = None,
        overwrite: Overwrite = False,
        quiet: Quiet = False,
        **options: object,
    ) -> None:
        """Fit a density model. A list is written as 2,0,1, and kinds as zip=category,note=text.

        Parameters
        ----------
        data
            A .npy, .npz or CSV file of whole numbers with an item in each row, or a folder of images; for rnn and
            transformer also a text file, a .jsonl file or a folder of them; for table, a CSV, Excel or Parquet file.
        out
            The model file to write, such as model.safetensors.
        valid
            Items for early stopping and for calibrating p-values. By default some of the data is set aside.
        valid_labels
            The labels of those items. By default the same column as --labels names.
        """
        if valid_labels and not (valid or valid_key):
            raise InputError("--valid-labels needs the items that they label. Give --valid or --valid-key.")
        parsed = {name: _parse_option(str(value)) for name, value in options.items() if name in typed_as_text}
        model = model_class(**options | parsed)
        if "verbose" in model.get_params():
            model.verbose = not quiet
        apply_reading(model, reading)
        with _claimed(model, out, overwrite, data, valid, label_file(labels), label_file(valid_labels)) as out:
            reader = LabelReader(labels, data, model, reading) if labels else None
            items, names = density_items(data, key, model, lines=lines, reading=reading)
            model.trained_on_ = {"names": names}  # the validation file must have the same names
            more = {}
            if valid or valid_key:
                more["X_valid"] = density_items(valid or data, valid_key, model, lines=lines, reading=reading)[0]
                is_column = reader is not None and reader.is_column
                if source := valid_labels or (labels if is_column else None):
                    more["valid_labels"] = LabelReader(source, valid or data, model, reading).read(len(more["X_valid"]))
            if reader:
                more["labels"] = reader.read(len(items))
            _fit(model, items, {"names": names} | ({"lines": True} if lines else {}), data, out, **more)

    return fit


def __getattr__(name: str) -> Command:
    """Each kind's command is built on demand, so that only its own model is imported."""
    if name not in KINDS:
        raise AttributeError(name)
    model_class = getattr(fewbits, KINDS[name][0])
    if name == "transcoder":
        return _transcoder_command(model_class)
    return (_density_command if issubclass(model_class, DensityMixin) else _dictionary_command)(model_class)
