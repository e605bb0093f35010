"""The `fewbits` command. A subcommand's module loads only when it is called."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from fewbits import __version__
from fewbits.runtime.errors import InputError, first_line

COMMANDS = {
    "features": ("features:features", "Turn a language model and some text into a report of features."),
    "steer": ("features:steer", "Generate text with a feature raised or removed."),
    "export": ("features:export", "Write an autoencoder for SAELens or sparsify."),
    "encode": ("dictionaries:encode", "Write the sparse codes of some rows."),
    "score": ("densities:score", "Write the likelihood and p-value of each item."),
    "sample": ("densities:sample", "Draw new items."),
    "complete": ("densities:complete", "Draw each gap given the values before it."),
    "impute": ("densities:impute", "Fill gaps given all the other values."),
    "defend": ("defend:defend", "Flag and purify images that may have been attacked."),
    "denoise": ("images:denoise", "Remove white noise from an image or a signal."),
    "inpaint": ("images:inpaint", "Fill the missing pixels of an image, or the gaps in a signal."),
    "report": ("report:report", "Write a page about a model and some data."),
    "info": ("info:info", "Describe a model file or a run."),
}
KINDS = {
    "ksvd": ("KSVD", "A dictionary, by K-SVD."),
    "lasso": ("LassoDictionary", "A dictionary, with an L1 penalty."),
    "kmeans": ("KMeans", "Cluster centres."),
    "sae": ("SparseAutoencoder", "A sparse autoencoder."),
    "chain-rule": ("ChainRuleTable", "The full table of probabilities."),
    "bayes-net": ("BayesNet", "A Bayesian network."),
    "fvsbn": ("FVSBN", "A logistic regression for each variable."),
    "nade": ("NADE", "A network with one shared hidden layer."),
    "made": ("MADE", "A masked network."),
    "auto": ("AutoDensity", "The best mixture of those five that a search finds."),
    "table": ("TableModel", "A table of words, numbers, dates and holes."),
    "rnn": ("RNN", "A recurrent network, for text or sequences."),
    "transformer": ("Transformer", "A Transformer, for text or sequences."),
    "pixelcnn": ("PixelCNN", "A gated PixelCNN, for images."),
}
SHARED_KINDS = {"sae", "fvsbn", "nade", "made", "table", "rnn", "transformer", "pixelcnn"}


def _application() -> App:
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


def _fail(message: object, status: int = 1) -> None:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(status)


def _is_interruption(error: BaseException | None) -> bool:
    """Ctrl-C on the way out of a compiled kernel arrives as the cause of a SystemError."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_interruption(error.__cause__))


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:  # collecting garbage among the libraries' objects is a quarter of a short command
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    words = sys.argv[1:] if arguments is None else list(arguments)
    if os.environ.get("WORLD_SIZE", "1") == "1" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return _run(words)
    if words[:1] != ["features"] and (words[:1] != ["fit"] or not SHARED_KINDS.intersection(words[1:2])):
        _fail(f"only features and fit {', '.join(sorted(SHARED_KINDS))} share out work. Run this without torchrun.")
    from fewbits.training.ranks import joined

    with joined(os.environ.get("FEWBITS_RENDEZVOUS", "env://")):
        _run(words)


def _run(arguments: list[str]) -> None:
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
    except (KeyboardInterrupt, SystemError) as error:
        if not _is_interruption(error):
            raise
        _fail("interrupted. Nothing is half written; repeat the command to go on.", 130)
