"""The `fewbits` command. A subcommand's module loads only when it is called."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from fewbits import __version__
from fewbits.runtime.errors import InputError, first_line

if TYPE_CHECKING:
    from cyclopts import App

COMMANDS = {
    "features": ("features:features", "Turn a language model and some text into a report of features."),
    "explain": ("questions:explain", "Find which features make the model say something."),
    "search": ("questions:search", "List the features that some words or sentences are about."),
    "compare": ("compare:compare", "Find the features that tell bodies of text apart."),
    "label": ("questions:label", "Name features."),
    "steer": ("questions:steer", "Generate text with features raised or removed."),
    "trace": ("trace:trace", "Draw the attribution graph of a prompt."),
    "export": ("export:export", "Write dictionaries for SAELens, sparsify or circuit-tracer."),
    "encode": ("dictionaries:encode", "Write the sparse codes of some rows."),
    "score": ("densities:score", "Write the likelihood and p-value of each item."),
    "sample": ("densities:sample", "Draw new items."),
    "complete": ("densities:complete", "Draw each gap given the values before it."),
    "impute": ("densities:impute", "Fill gaps given all the other values."),
    "predict": ("densities:predict", "Classify items with a model that was fitted with labels."),
    "audit": ("audit:audit", "List the suspect cells of a table."),
    "defend": ("defend:defend", "Flag and purify images that may have been attacked."),
    "denoise": ("images:denoise", "Remove noise from photos, stacks, signals or sound."),
    "inpaint": ("images:inpaint", "Fill the missing pixels of an image, or the gaps in a signal."),
    "report": ("report:report", "Write a page about a model and some data."),
    "info": ("info:info", "Describe a model file or a run."),
}
KINDS = {
    "ksvd": ("KSVD", "A dictionary, by K-SVD."),
    "lasso": ("LassoDictionary", "A dictionary, with an L1 penalty."),
    "kmeans": ("KMeans", "Cluster centres."),
    "sae": ("SparseAutoencoder", "A sparse autoencoder."),
    "transcoder": ("Transcoder", "A sparse dictionary from one array to another."),
    "chain-rule": ("ChainRuleTable", "The full table of probabilities."),
    "bayes-net": ("BayesNet", "A Bayesian network."),
    "fvsbn": ("FVSBN", "A logistic regression for each variable."),
    "nade": ("NADE", "A network with one shared hidden layer."),
    "made": ("MADE", "A masked network."),
    "auto": ("AutoDensity", "The best mixture of those five that a search finds."),
    "table": ("TableModel", "A table of categories, numbers, dates and missing values."),
    "rnn": ("RNN", "A recurrent network, for text or sequences."),
    "transformer": ("Transformer", "A Transformer, for text or sequences."),
    "pixelcnn": ("PixelCNN", "A gated PixelCNN, for images."),
}
SHARED_KINDS = {"sae", "transcoder", "fvsbn", "nade", "made", "table", "rnn", "transformer", "pixelcnn"}


def _application() -> "App":
    from cyclopts import App, Parameter

    app = App(
        name="fewbits",
        help="Learn short descriptions of data.",
        version=__version__,
        help_format="plaintext",
        help_formatter="plain",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    fit = app.command(App(name="fit", help="Fit a model to a data file."))
    for name, (place, summary) in COMMANDS.items():
        app.command(f"fewbits.cli.{place}", name=name, help=summary)
    for name, (_, summary) in KINDS.items():
        fit.command(f"fewbits.cli.fit:{name}", name=name, help=summary)
    return app


def _fail(message: object, status: int = 1) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(status)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # it would print each of its objects as a leak
        gc.freeze()


def _prepare_process() -> list[int]:
    """Returns a list that collects the signals to stop. Each unwinds the stack, which removes unfinished files."""
    gc.set_threshold(200_000)  # collecting garbage among the libraries' objects is a quarter of a short command
    atexit.register(_skip_last_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has an 8-bit encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    received = []

    def stop(number: int, _: FrameType | None) -> None:
        received.append(number)
        raise KeyboardInterrupt

    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    return received


def main(arguments: Sequence[str] | None = None) -> None:
    signals = _prepare_process() if arguments is None else []
    try:
        _run_shared(sys.argv[1:] if arguments is None else list(arguments))
    except BaseException as error:
        # An import or a compiled kernel turns the interruption into an error of another type.
        if not signals and not isinstance(error, KeyboardInterrupt):
            raise
        number = signals[0] if signals else signal.SIGINT
        _fail("interrupted. Nothing is half written; repeat the command to go on.", 128 + number)


def _run_shared(words: list[str]) -> None:
    """Under torchrun, joins the other processes first."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return _run(words)
    if words[:1] != ["features"] and (words[:1] != ["fit"] or not SHARED_KINDS.intersection(words[1:2])):
        _fail(f"only features and fit {', '.join(sorted(SHARED_KINDS))} share out work. Run this without torchrun.")
    from fewbits.training.ranks import joined

    with joined():
        _run(words)


def _run(arguments: list[str]) -> None:
    import logging

    from cyclopts import CycloptsError

    logging.getLogger("fewbits").disabled = "--quiet" in arguments
    try:
        _application()(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        _fail(error, 2)
    except InputError as error:
        _fail(error)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or first_line(error)}.")
    except MemoryError as error:
        _fail(f"out of memory ({first_line(error)}).")
