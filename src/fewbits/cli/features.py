"""fewbits features"""

import re
from pathlib import Path

import fewbits
from fewbits.cli.options import Quiet, numbers, options_of
from fewbits.io.outputs import Json
from fewbits.lm.runs.sweep import SWEPT, Sweep
from fewbits.runtime.errors import InputError
from fewbits.training import ranks

LISTED = "pages", "layer", *SWEPT


def _has_thousands_mark(text: str) -> bool:
    """32,768 is a power of two, as most sizes are, while 128,256 is a list."""
    return bool(re.fullmatch(r"\d{1,3},\d{3}", text)) and int(text.replace(",", "")).bit_count() == 1


def _parsed(name: str, text: str) -> object:
    if (name, text.strip().lower()) == ("layer", "all"):
        return "all"
    values = text.replace(" ", "").split(",") if name == "kind" else numbers(name, text)
    if name == "n_components" and _has_thousands_mark(text):
        raise InputError(f"--components {text} would sweep over two sizes. Write one without its thousands mark.")
    return values if len(values) > 1 or name == "pages" else values[0]


def _share(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def _print_table(rows: dict[str, Json]) -> None:
    width = max(10, *map(len, rows))
    print(f"{'held-out':<{width}}{'loss_recovered':>16}{'fvu':>9}{'l0':>8}{'dead_fraction':>15}")
    for name, row in rows.items():
        recovered = _share(row["loss_recovered"])
        print(f"{name:<{width}}{recovered:>16}{row['fvu']:>9.4f}{row['l0']:>8.1f}{row['dead_fraction']:>15.3f}")


@options_of(
    fewbits.features,
    fewbits.SparseAutoencoder,
    fewbits.Transcoder,
    skip=["tokenizer"],
    cache=Path | None,
    dictionary=Path | None,
    **dict.fromkeys(("column", *LISTED), str | None),
)
def features(model: str, /, *texts: Path, out: Path, quiet: Quiet = False, **options: object) -> None:
    """Turn a language model and some text into a report of features. The same command resumes an interrupted run.

    The kind may also be ksvd or lasso. A list, such as 512,2048, for --layer, --kind, --components, -k or --seed makes
    a sweep.

    Parameters
    ----------
    model
        A causal language model: its name on Hugging Face, its folder, or the file of a fewbits Transformer.
    texts
        Text, JSON Lines, CSV, TSV or Parquet files, or folders of them.
    out
        The folder for index.html, metrics.json and model.safetensors.
    """
    options |= {name: _parsed(name, str(options[name])) for name in options.keys() & LISTED}
    result = fewbits.features(model, texts, out, verbose=not quiet, **options)  # type: ignore[arg-type]
    if not ranks.is_leader():
        return
    if not isinstance(result, Sweep):
        _print_table({"features": result.metrics, **result.metrics["baselines"]})
    else:
        _print_table({run.folder.name: run.metrics for run in result.runs})
        if together := result.metrics:
            recovered = _share(together["loss_recovered"])
            of_skip = _share(together["baselines"]["skip"]["loss_recovered"])
            print(f"With all {len(together['layers'])} MLPs replaced: {recovered}; skip alone: {of_skip}")
    print(f"Open {result.report}")
