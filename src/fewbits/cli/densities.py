"""Commands that use a fitted density model."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from cyclopts import Parameter

from fewbits.cli.inputs import density_items, load_model
from fewbits.cli.options import FLAGS, Key, Overwrite, check_output
from fewbits.data.files import ARRAY_SUFFIXES, write_array
from fewbits.errors import InputError
from fewbits.storage import replacing

ITEM_SUFFIXES = (*ARRAY_SUFFIXES, ".png")
Seed = Annotated[int | None, Parameter(FLAGS["random_state"], help="The seed.")]
Temperature = Annotated[float, Parameter(help="Below 1 sharpens each conditional, and 0 takes its likeliest value.")]
Items = Annotated[Path, Parameter(help=".npy, .csv, or for images .png.")]
ModelFile = Annotated[Path, Parameter(help="A model file.")]
Gaps = Annotated[Path, Parameter(help="A .npy, .npz or CSV file. Gaps are NaN, or in a CSV also empty, ? or NA.")]


def _open(model: Path, out: Path, overwrite: bool, *inputs: Path, suffixes: Any = ITEM_SUFFIXES) -> Any:
    check_output(out, overwrite, model, *inputs, suffixes=suffixes)
    density = load_model(model, "score_samples")
    if out.suffix.lower() == ".png" and len(density.shape_) == 1:
        raise InputError(f"{model} was not fitted on images of (n, height, width). Write .npy or .csv.")
    return density


def _write(out: Path, density: Any, items: np.ndarray) -> None:
    if out.suffix.lower() == ".png":
        from fewbits.reports.sheets import tiled

        with replacing(out) as temporary:
            tiled(items.reshape(-1, *density.shape_) / max(1, density.n_values_.max() - 1)).save(temporary, "PNG")
    else:
        as_lines = out.suffix.lower() == ".csv"
        write_array(
            out, items.reshape(-1, len(density.order_)) if as_lines else items, density.trained_on_.get("names")
        )


def score(
    model: ModelFile,
    data: Path,
    /,
    *,
    out: Path,
    surprise: bool = False,
    key: Key = None,
    overwrite: Overwrite = False,
) -> None:
    """Write each item's log_probability in nats, its cost in bits, and its p_value; and print the means.

    Parameters
    ----------
    data
        A .npy, .npz or CSV file.
    out
        .csv, or .npy with those three columns.
    surprise
        Write instead −log p of each value given the earlier ones, in nats.
    """
    density = _open(model, out, overwrite, data, suffixes=ARRAY_SUFFIXES)
    items, _ = density_items(data, key, density)
    if surprise:
        _write(out, density, found := density.surprise(items))
        nats = found.sum(dtype=float) / len(found)
    else:
        scores = density.score_samples(items)
        columns = {"log_probability": scores, "bits": -scores / np.log(2), "p_value": density.p_values_of(scores)}
        write_array(out, np.column_stack(list(columns.values())), list(columns))
        nats = -scores.mean()
    bits, width = nats / np.log(2), len(density.order_)
    print(f"{len(items):,} items: {nats:.4f} nats or {bits:.4f} bits an item, {bits / width:.4f} bits a value")


def sample(
    model: ModelFile,
    /,
    *,
    out: Items,
    n: Annotated[int, Parameter(["-n", "--n"], help="How many.")] = 100,
    temperature: Temperature = 1.0,
    random_state: Seed = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw new items."""
    density = _open(model, out, overwrite)
    _write(out, density, density.sample(n, random_state, temperature))


def complete(
    model: ModelFile,
    data: Gaps,
    /,
    *,
    out: Items,
    temperature: Temperature = 1.0,
    random_state: Seed = None,
    key: Key = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw each gap given the values before it."""
    density = _open(model, out, overwrite, data)
    _write(out, density, density.complete(density_items(data, key, density, holes=True)[0], random_state, temperature))


def impute(
    model: ModelFile,
    data: Gaps,
    /,
    *,
    out: Items,
    draws: Annotated[int | None, Parameter(help="Write this many drawn copies of the data, one after another.")] = None,
    random_state: Seed = None,
    key: Key = None,
    overwrite: Overwrite = False,
) -> None:
    """Fill the gaps with their likeliest values given all the rest."""
    density = _open(model, out, overwrite, data)
    _write(out, density, density.impute(density_items(data, key, density, holes=True)[0], draws, random_state))
