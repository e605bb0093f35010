"""Commands that use a fitted density model."""

import io
import json
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated

import numpy as np
from cyclopts import Parameter

from fewbits.cli.inputs import density_items, image_names, is_of_tables, is_of_text, load_model, reads_lines
from fewbits.cli.labels import LabelReader, Labels, conditional, from_texts, label_file
from fewbits.cli.options import FLAGS, CsvReading, Key, Lines, Overwrite, Reading, pairs
from fewbits.density.arrays import ArrayDensity
from fewbits.density.base import Density
from fewbits.io.arrays import ARRAY_SUFFIXES, TABLE_SUFFIXES, write_array
from fewbits.io.outputs import claim, write_bytes, write_text
from fewbits.runtime.errors import InputError, check_count

Seed = Annotated[int | None, Parameter(FLAGS["random_state"], help="The seed.")]
Temperature = Annotated[float, Parameter(help="Below 1 sharpens each conditional, and 0 takes its likeliest value.")]
Length = Annotated[int | None, Parameter(help="For sequences: the most tokens to add.")]
TopK = Annotated[int | None, Parameter(help="For sequences: draw only from this many likeliest tokens.")]
TopP = Annotated[float | None, Parameter(help="For sequences: draw from the likeliest tokens, up to this probability.")]
Items = Annotated[
    Path,
    Parameter(help=".npy or .csv; for images also .png; for text .txt or .jsonl; for tables .csv, .tsv or .parquet."),
]
ModelFile = Annotated[Path, Parameter(help="A model file.")]
Gaps = Annotated[
    Path, Parameter(help="An array whose gaps are NaN, or in a CSV also empty, ? or NA; or a table; or text.")
]


def _tables() -> ModuleType:
    return import_module("fewbits.cli.tables")  # loads pandas and PyTorch


def _suffixes(density: Density) -> tuple[str, ...]:
    if isinstance(density, ArrayDensity):
        return ARRAY_SUFFIXES + (".png",) * density.is_of_images
    if is_of_tables(density):
        return TABLE_SUFFIXES
    if is_of_text(density):
        return ".txt", ".jsonl"
    return (".jsonl",) if vars(density)["ends_"] else ARRAY_SUFFIXES  # sequences with ends differ in length


def _write(out: Path, density: Density, items: np.ndarray | list) -> None:
    suffix = out.suffix.lower()
    if suffix == ".txt":
        write_text(out, "\n".join(items) + "\n")
    elif suffix == ".jsonl":
        records = ({"text": item} if isinstance(item, str) else item.tolist() for item in items)
        write_text(out, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    elif suffix == ".png" and isinstance(density, ArrayDensity):
        from fewbits.reports.sheets import tiled

        file = io.BytesIO()
        tiled(np.reshape(items, (-1, *density.shape_)) / max(1, density.n_values_.max() - 1)).save(file, "PNG")
        write_bytes(out, file.getvalue())
    elif suffix == ".csv" and isinstance(density, ArrayDensity):
        write_array(out, np.reshape(items, (-1, len(density.order_))), density.column_names())
    else:
        write_array(out, np.asarray(items))


def _for_sequences(density: Density, **choices: object) -> dict[str, object]:
    given = {name: value for name, value in choices.items() if value is not None}
    if given and (isinstance(density, ArrayDensity) or is_of_tables(density)):
        raise InputError(f"--{next(iter(given)).replace('_', '-')} is for models of sequences.")
    return given


def _given_labels(reader: LabelReader | None, items: Sequence) -> dict[str, np.ndarray]:
    return {"labels": reader.read(len(items))} if reader else {}


def _write_with_names(out: Path, columns: dict[str, np.ndarray], names: list[str], heading: str = "file") -> None:
    """A CSV file, whose last column says which item each row is for, if there are `names`."""
    import pandas as pd  # slow to load

    from fewbits.io.tabular.tables import write_table

    write_table(out, [pd.DataFrame(columns | ({heading: names} if names else {}))], separator=None)


def score(
    model: ModelFile,
    data: Path,
    /,
    *,
    out: Path,
    labels: Labels = None,
    surprise: bool = False,
    explain: Annotated[bool, Parameter(negative="--no-explain")] = True,
    reading: Reading | None = None,
    key: Key = None,
    lines: Lines = False,
    overwrite: Overwrite = False,
) -> None:
    """Write each item's log_probability in nats, its cost in bits, and its p_value; and print the means.

    With labels, the first two are given the item's class.

    Parameters
    ----------
    data
        Data of the kind that the model was fitted on.
    out
        .csv, or .npy with those three columns. A table is written with columns added, as .csv, .tsv or .parquet.
    surprise
        Write instead −log p of each value given the earlier ones, in nats. For text, out is then .jsonl.
    explain
        For tables: add each row's odd_column and the value expected there.
    """
    density = load_model(model, "score_samples", reading)
    reader = LabelReader(labels, data, density, reading) if labels else None
    if is_of_tables(density):
        with claim(out, [model, data], overwrite=overwrite, suffixes=TABLE_SUFFIXES) as out:
            return _tables().score(density, data, out, surprise, explain)
    suffixes = [".jsonl"] if surprise and is_of_text(density) else ARRAY_SUFFIXES
    with claim(out, [model, data, label_file(labels)], overwrite=overwrite, suffixes=suffixes) as out:
        items, _ = density_items(data, key, density, lines=lines, reading=reading)
        given = _given_labels(reader, items)
        if surprise:
            surprises = density.surprise(items, **given)
            _write(out, density, surprises)
            nats = sum(values.sum(dtype=float) for values in surprises)
        else:
            scores = density.score_samples(items, **given)
            can_reuse = isinstance(density, ArrayDensity) and not given
            p_values = density.p_values_of(scores) if can_reuse else density.p_values(items)
            columns = {"log_probability": scores, "bits": -scores / np.log(2), "p_value": p_values}
            if isinstance(density, ArrayDensity) and out.suffix.lower() == ".csv" and (names := image_names(data)):
                _write_with_names(out, columns, names)
            elif is_of_text(density) and out.suffix.lower() == ".csv" and reads_lines(density, lines):
                # Blank lines are skipped, so a row's place does not tell which line it is.
                _write_with_names(out, columns, items, "text")
            else:
                write_array(out, np.column_stack(list(columns.values())), list(columns))
            nats = -scores.sum()
    n_values = sum(map(len, items)) if isinstance(items, list) else items.size
    for unit, n in ("an item", len(items)), ("a value", n_values):
        mean = nats / max(n, 1)
        print(f"{mean:.4f} nats or {mean / np.log(2):.4f} bits {unit}, over {n:,}")


def sample(
    model: ModelFile,
    /,
    *,
    out: Items,
    n: Annotated[int, Parameter(["-n", "--n"], help="How many.")] = 100,
    labels: Annotated[str | None, Parameter(help="The class to draw, or several to take in turn, as 3,5,8.")] = None,
    temperature: Temperature = 1.0,
    length: Length = None,
    top_k: TopK = None,
    top_p: TopP = None,
    given: Annotated[list[str] | None, Parameter(help="For tables: COLUMN=VALUE, to fix. It may be repeated.")] = None,
    gaps: Annotated[bool, Parameter(negative="--no-gaps", help="For tables: gaps as in the data.")] = True,
    random_state: Seed = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw new items."""
    density = load_model(model, "sample")
    with claim(out, [model], overwrite=overwrite, suffixes=_suffixes(density)) as out:
        choices = _for_sequences(density, length=length, top_k=top_k, top_p=top_p)
        if labels is not None:
            check_count("n", n)
            choices["labels"] = np.resize(np.array(from_texts(labels.split(","), conditional(density)), object), n)
        if is_of_tables(density):
            return _tables().sample(density, out, n, random_state, temperature, pairs("given", given or []), gaps)
        if given:
            raise InputError("--given is for models of tables. With this one, use impute --draws.")
        _write(out, density, density.sample(n, random_state, temperature, **choices))


def complete(
    model: ModelFile,
    data: Gaps,
    /,
    *,
    out: Items,
    labels: Labels = None,
    temperature: Temperature = 1.0,
    length: Length = None,
    top_k: TopK = None,
    top_p: TopP = None,
    random_state: Seed = None,
    reading: Reading | None = None,
    key: Key = None,
    lines: Lines = False,
    overwrite: Overwrite = False,
) -> None:
    """Draw each gap given the values before it, or continue each text."""
    density = load_model(model, "sample", reading)
    reader = LabelReader(labels, data, density, reading) if labels else None
    with claim(out, [model, data, label_file(labels)], overwrite=overwrite, suffixes=_suffixes(density)) as out:
        choices = _for_sequences(density, length=length, top_k=top_k, top_p=top_p)
        if is_of_tables(density):
            return _tables().fill(density, data, out, None, random_state, temperature)
        items, _ = density_items(data, key, density, allow_missing=True, lines=lines, reading=reading)
        choices |= _given_labels(reader, items)
        _write(out, density, density.complete(items, random_state, temperature, **choices))


def predict(
    model: ModelFile,
    data: Path,
    /,
    *,
    out: Path,
    labels: Labels = None,
    reading: CsvReading | None = None,
    key: Key = None,
    overwrite: Overwrite = False,
) -> None:
    """Write each item's likeliest label and its probability, by Bayes' rule. With the true labels, print the accuracy.

    Parameters
    ----------
    data
        Data of the kind that the model was fitted on, with labels.
    out
        A .csv file.
    """
    loaded = load_model(model, "score_samples")
    if is_of_tables(loaded):
        raise InputError(
            f"{model} is a model of a table. To predict a column, empty its cells and run `fewbits impute`."
        )
    density = conditional(loaded)
    reader = LabelReader(labels, data, density, reading) if labels else None
    with claim(out, [model, data, label_file(labels)], overwrite=overwrite, suffixes=[".csv"]) as out:
        items, _ = density_items(data, key, density, reading=reading)
        true_classes = density.class_numbers(reader.read(len(items)), len(items)) if reader else None
        probabilities = density.predict_proba(items)
        classes = probabilities.argmax(axis=1)
        shares = np.char.mod("%.6g", probabilities.max(axis=1))
        columns = {"label": np.asarray(density.classes_)[classes], "probability": shares}
        _write_with_names(out, columns, image_names(data))
    if true_classes is not None:
        print(f"{np.mean(classes == true_classes):.2%} of {len(classes):,} labels are right")


def impute(
    model: ModelFile,
    data: Gaps,
    /,
    *,
    out: Items,
    draws: Annotated[int | None, Parameter(help="Write this many drawn copies of the data.")] = None,
    random_state: Seed = None,
    reading: Reading | None = None,
    key: Key = None,
    overwrite: Overwrite = False,
) -> None:
    """Fill the gaps with their likeliest values given all the rest."""
    density = load_model(model, "impute", reading)
    with claim(out, [model, data], overwrite=overwrite, suffixes=_suffixes(density)) as out:
        if is_of_tables(density):
            return _tables().fill(density, data, out, draws, random_state)
        items, _ = density_items(data, key, density, allow_missing=True, reading=reading)
        _write(out, density, density.impute(items, draws, random_state))
