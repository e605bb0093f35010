"""fewbits explain, search, label and steer"""

import json
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import fewbits
from fewbits.cli.options import Overwrite, numbers, options_of
from fewbits.io.decoding import decoded
from fewbits.io.outputs import claim, paths_among
from fewbits.io.texts.documents import PromptLike
from fewbits.lm.models.tokenizers import piece_labels
from fewbits.lm.runs.folder import files_of
from fewbits.lm.runs.run import Run
from fewbits.lm.runs.sweep import Sweep
from fewbits.reports.page import PAGE_SUFFIXES
from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.progress import console

PRINTED_ROWS = 10
# Not str.isprintable, which also refuses the spaces and joiners of Japanese, Persian and emoji.
CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
RunPath = Annotated[Path, Parameter(help="The folder that fewbits features wrote.")]
MovedModel = Annotated[str | None, Parameter(help="The language model, if it has moved since the run.")]
Device = Annotated[str, Parameter(help="cpu, any PyTorch device, or auto.")]
Text = Annotated[str | None, Parameter(allow_leading_hyphen=True)]
PromptText = Annotated[Text, Parameter(help="The text to continue.")]
Chat = Annotated[
    Text, Parameter(help="In place of --prompt: a user's message, or a .json file with a list of messages.")
]


def printable(text: str) -> str:
    """A model may write control characters, which a terminal would obey."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def read_prompt(prompt: str | None, chat: str | None) -> PromptLike:
    if prompt is not None and chat is None:
        return prompt
    if prompt is not None or chat is None:
        raise InputError("give one of --prompt and --chat.")
    is_named_like_a_file = chat.lower().endswith((".json", ".jsonl", ".txt")) and len(chat.split()) == 1
    if not is_named_like_a_file and not any(Path(name).is_file() for name in paths_among(chat)):
        return [{"role": "user", "content": chat}]
    try:
        return json.loads("".join(decoded(Path(chat))))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{chat} is not JSON ({first_line(error)}). It must hold one list of messages.") from error


def open_runs(folder: Path) -> Run | Sweep:
    if not isinstance(opened := fewbits.load(folder), Run | Sweep):
        raise InputError(f"{folder} is not the folder of a run. Make one with fewbits features, or its --dictionary.")
    return opened


def open_run(folder: Path) -> Run:
    if isinstance(opened := open_runs(folder), Sweep):
        raise InputError(
            f"{folder} holds a sweep. Give one of its runs, such as {folder / opened.runs[0].folder.name}."
        )
    return opened


def load_language_model(opened: Run | Sweep, model: str | None, device: str) -> None:
    run = opened.runs[0] if isinstance(opened, Sweep) else opened
    if model:
        run.attach(model, device=device)
    run.studied.get(device)


@options_of(Run.explain, target=Text, versus=Text)
def explain(
    run: RunPath,
    /,
    *,
    prompt: PromptText = None,
    chat: Chat = None,
    out: Path | None = None,
    overwrite: Overwrite = False,
    model: MovedModel = None,
    device: Device = "cpu",
    **options: object,
) -> None:
    """Find which features make the model say something, and measure each by taking it away. RUN may be a sweep.

    Parameters
    ----------
    out
        An .html file, with the features' examples in it.
    """
    opened, opening = open_runs(run), read_prompt(prompt, chat)
    inputs = [*files_of(run), *paths_among(model, chat)]
    with claim(out, inputs, overwrite=overwrite, suffixes=PAGE_SUFFIXES) if out else nullcontext():
        load_language_model(opened, model, device)
        why = opened.explain(opening, **options)  # type: ignore[arg-type]
        saved = out and why.save(out, overwrite=True)
    rival = "" if why.versus is None else f", p({why.versus!r}) = {why.versus_probability:.3g}"
    print(f"p({why.target!r}) = {why.probability:.3g}{rival}")
    print("Likeliest: " + ", ".join(f"{token!r} {chance:.3g}" for token, chance in why.likeliest.items()))
    if why.note:
        print(why.note)
    print(f"\n{'layer':>5} {'feature':>7} {'position':>8} {'token':<14} {'attribution':>11} {'measured':>8}  label")
    tokens = piece_labels(why.tokens)
    for row in why.table.head(PRINTED_ROWS).itertuples():
        place = f"{row.layer:>5} {row.feature:>7} {row.position:>8} {tokens[row.position]!r:<14}"
        print(printable(f"{place} {row.attribution:>11.3f} {row.measured:>8.3f}  {row.label}"))
    quantity = "log p(target) − log p(versus)" if rival else "log p(target)"
    print(f"\nmeasured is the fall in {quantity} without that feature, in nats.")
    print(f"The reconstruction error has {why.error_share:.0%} of the attribution.")
    if saved:
        print(f"Open {saved}")


@options_of(Run.search)
def search(run: RunPath, /, *query: str, model: MovedModel = None, device: Device = "cpu", **options: int) -> None:
    """List the features that some words or example sentences are about.

    Parameters
    ----------
    query
        Words, or sentences in quotation marks.
    """
    opened = open_run(run)
    if not "".join(query).strip():
        raise InputError("give some words to search for.")
    load_language_model(opened, model, device)
    only_words = all(len(text.split()) == 1 for text in query)
    results = opened.search(" ".join(query) if only_words else query, **options)
    print(f"{'feature':>7} {'score':>6}  label, and why")
    for row in results.itertuples():
        print(printable(f"{row.feature:>7} {row.score:>6.2f}  {row.label}\n{'':>18}{row.reason}"))


def label(
    run: RunPath,
    feature: int | None = None,
    text: Text = None,
    /,
    *,
    source: Annotated[Path | None, Parameter("--from")] = None,
    encoding: str = "utf-8",
) -> None:
    """Name a feature, or many. With RUN alone, list the labels, and bring the pages up to date with labels.csv.

    Parameters
    ----------
    feature
        Its number in the report.
    text
        Its label. An empty one removes it.
    source
        A table with the columns feature and label.
    encoding
        That table's encoding, if it has no byte-order mark.
    """
    opened = open_run(run)
    if (feature is None) != (text is None) or (source and text is not None):
        raise InputError("give a feature and its label, or --from with a table of them.")
    if feature is not None and text is not None:
        opened.label(feature, text)
    elif source:
        print(f"{opened.label_from(source, encoding):,} labels are now in {opened.catalogue.labels.path}")
    else:
        labels = opened.catalogue.labels
        labels.update_pages()
        for number, name in sorted(labels.items()):
            print(printable(f"{number:>7}  {name}"))
        if note := labels.hidden_note():
            console.print(note)


def _strengths(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"strength must be a number, or a list such as -1,2.5, not {text!r}.") from None


@options_of(Run.steer, strength=Text)
def steer(
    run: RunPath,
    /,
    *,
    feature: str,
    prompt: PromptText = None,
    chat: Chat = None,
    model: MovedModel = None,
    device: Device = "cpu",
    **options: object,
) -> None:
    """Continue a prompt twice: as it is, and with features raised or removed.

    Parameters
    ----------
    feature
        Its number in the report, or a list such as 771,12.
    """
    opened, features, opening = open_run(run), numbers("feature", feature), read_prompt(prompt, chat)
    if "strength" in options:
        options["strength"] = _strengths(str(options["strength"]))
    load_language_model(opened, model, device)
    result = opened.steer(opening, features, **options)  # type: ignore[arg-type]
    for number in features:
        print(printable(f"Feature {number}: {opened.titles.get(number, 'has no page')}"))
    print(printable(f"\nPlain:\n{prompt or ''}{result.plain}\n\nSteered:\n{prompt or ''}{result.steered}\n"))
    for heading, factors in ("Likelier", result.likelier), ("Less likely", result.less_likely):
        print(f"{heading}: {', '.join(f'{token!r} ×{factor:.3g}' for token, factor in factors.items()) or 'none'}")
    if result.note:
        print(result.note)
