"""fewbits features"""

from pathlib import Path
from typing import Any

import fewbits
from fewbits.cli.options import Quiet, options_of


@options_of(fewbits.features, fewbits.SparseAutoencoder, skip=["tokenizer"], cache=Path | None)
def features(model: str, /, *texts: Path, out: Path, quiet: Quiet = False, **options: Any) -> None:
    """Turn a language model and some text into a report of features. The same command resumes an interrupted run.

    Parameters
    ----------
    model
        A causal language model: its name on Hugging Face, its folder, or the file of a fewbits Transformer.
    texts
        Text files, .jsonl files with a "text" field, or folders of them.
    out
        The folder for index.html, metrics.json and model.safetensors.
    """
    run = fewbits.features(model, texts, out, verbose=not quiet, **options)
    print(f"{'held-out':<10}{'loss_recovered':>16}{'fvu':>9}{'l0':>8}{'dead_fraction':>15}")
    for name, row in {"features": run.metrics, **run.metrics["baselines"]}.items():
        recovered = "n/a" if row["loss_recovered"] is None else f"{row['loss_recovered']:.3f}"
        print(f"{name:<10}{recovered:>16}{row['fvu']:>9.4f}{row['l0']:>8.1f}{row['dead_fraction']:>15.3f}")
    print(f"Open {run.report}")
