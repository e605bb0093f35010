"""fewbits features and steer"""

import re
from pathlib import Path
from typing import Any

import fewbits
from fewbits.cli.options import Quiet, options_of
from fewbits.lm.runs.run import Run
from fewbits.lm.runs.sweep import SWEPT, Sweep
from fewbits.runtime.errors import InputError
from fewbits.training import ranks

MOST_LISTED = 2**26


def _numbers(name: str, text: str) -> list[int]:
    """Such as 1,5-8."""
    if not re.fullmatch(r"\d{1,18}(-\d{1,18})?(,\d{1,18}(-\d{1,18})?)*", text := text.replace(" ", "")):
        raise InputError(f"{name} must be a whole number, or a list such as 1,5-8, not {text!r}.")
    spans = [range(int(part.split("-")[0]), int(part.split("-")[-1]) + 1) for part in text.split(",")]
    if not all(spans) or sum(map(len, spans)) > MOST_LISTED or (name != "pages" and re.search(r",0\d", text)):
        raise InputError(f"{name} cannot be {text}. Write rising ranges, and numbers without thousands marks.")
    return [number for span in spans for number in span]


@options_of(
    fewbits.features,
    fewbits.SparseAutoencoder,
    skip=["tokenizer"],
    cache=Path | None,
    dictionary=Path | None,
    **dict.fromkeys(("pages", *SWEPT), str | None),
)
def features(model: str, /, *texts: Path, out: Path, quiet: Quiet = False, **options: Any) -> None:
    """Turn a language model and some text into a report of features. The same command resumes an interrupted run.

    The kind may also be ksvd or lasso. A list, such as 512,2048, for --kind, --components, -k or --seed makes a sweep.

    Parameters
    ----------
    model
        A causal language model: its name on Hugging Face, its folder, or the file of a fewbits Transformer.
    texts
        Text files, .jsonl files with a "text" field, or folders of them.
    out
        The folder for index.html, metrics.json and model.safetensors.
    """
    for name in options.keys() & {"pages", *SWEPT}:
        values: list = options[name].split(",") if name == "kind" else _numbers(name, options[name])
        options[name] = values if len(values) > 1 or name == "pages" else values[0]
    found = fewbits.features(model, texts, out, verbose=not quiet, **options)
    if not ranks.is_leader():
        return
    if isinstance(found, Sweep):
        rows = {run.folder.name: run.metrics for run in found.runs}
    else:
        rows = {"features": found.metrics, **found.metrics["baselines"]}
    width = max(10, *map(len, rows))
    print(f"{'held-out':<{width}}{'loss_recovered':>16}{'fvu':>9}{'l0':>8}{'dead_fraction':>15}")
    for name, row in rows.items():
        recovered = "n/a" if row["loss_recovered"] is None else f"{row['loss_recovered']:.3f}"
        print(f"{name:<{width}}{recovered:>16}{row['fvu']:>9.4f}{row['l0']:>8.1f}{row['dead_fraction']:>15.3f}")
    print(f"Open {found.report}")


def _printable(text: str) -> str:
    """A model may write control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


@options_of(Run.steer)
def steer(
    run: Path, /, *, feature: int, prompt: str, model: str | None = None, device: str = "cpu", **options: Any
) -> None:
    """Continue a prompt twice: as it is, and with a feature raised or removed.

    Parameters
    ----------
    run
        The folder that fewbits features wrote.
    feature
        Its number in the report.
    prompt
        The text to continue.
    model
        The language model, if it has moved since the run.
    device
        cpu, any PyTorch device, or auto.
    """
    if not isinstance(opened := fewbits.load(run), Run):
        raise InputError(
            f"{run} is not the folder of one run. Make one with fewbits features, or with its --dictionary."
        )
    tokens = opened.page(feature)["tokens"][:5]
    if model or device != "cpu":
        opened.attach(model or opened.settings["model"], device=device)
    found = opened.steer(prompt, feature, **options)
    likelier = ", ".join(f"{token!r} ×{factor:.3g}" for token, factor in found.likelier.items()) or "none"
    print(_printable(f"Feature {feature} fires on {', '.join(map(repr, tokens)) or 'nothing'}\n"))
    print(_printable(f"Plain:\n{prompt}{found.plain}\n\nSteered:\n{prompt}{found.steered}\n\nLikelier: {likelier}"))
