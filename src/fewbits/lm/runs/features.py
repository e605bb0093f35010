"""The main job: a model and some text in, a report of features out."""

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fewbits.dictionary.base import Dictionary
from fewbits.io.documents import Texts
from fewbits.io.outputs import Location
from fewbits.lm.models.sites import SiteName
from fewbits.lm.runs.folder import RunFolder
from fewbits.lm.runs.load import load
from fewbits.lm.runs.run import Run
from fewbits.lm.runs.sweep import SWEPT, Sweep, check_sweep_folder
from fewbits.runtime.errors import InputError, check_choice, check_count
from fewbits.sae.autoencoder import SparseAutoencoder
from fewbits.sae.centred import CLASSICAL, CentredDictionary
from fewbits.sae.kinds import KINDS
from fewbits.training import ranks

DEFAULTS: dict[str, Any] = {"random_state": 0, "verbose": True, "device": "cpu"}
MOST_RUNS = 256


def _learner(options: dict[str, Any]) -> Any:
    check_choice("kind", options.get("kind", "topk"), (*KINDS, *CLASSICAL))
    model = CentredDictionary() if options.get("kind") in CLASSICAL else SparseAutoencoder()
    own = {name: value for name, value in options.items() if name in model.get_params()}
    if others := options.keys() - own.keys() - {"device"}:
        raise InputError(f"the kind {options.get('kind', 'topk')} has no option {min(others)}.")
    model.set_params(**own).check_options()
    return model


def _learners(options: dict[str, Any]) -> dict[str, Any]:
    """One for each combination of the listed options, by the name of its folder. With no list, that name is empty."""
    lists = {
        n: list(dict.fromkeys(options[n]))
        for n in SWEPT
        if isinstance(options.get(n), list | tuple | range | np.ndarray)
    }
    if not 0 < np.prod([len(values) for values in lists.values()]) <= MOST_RUNS:
        raise InputError(f"a sweep must have from 1 to {MOST_RUNS} runs.")
    short = {"kind": "", "n_components": "m", "k": "k", "random_state": "seed"}
    return {
        "-".join(f"{short[name]}{value}" for name, value in zip(lists, values)): _learner(
            options | dict(zip(lists, values))
        )
        for values in product(*lists.values())
    }


def _given(source: Any, options: dict[str, Any], layer: int | None, site: SiteName | None) -> tuple[Any, Any, Any]:
    """A ready-made dictionary, and the layer and site to try it at."""
    source = load(source) if isinstance(source, str | PathLike) else source
    found: Any = copy(getattr(source, "dictionary", source))
    if not isinstance(found, Dictionary) or not hasattr(found, "components_"):
        raise InputError(f"dictionary must be a fitted dictionary, not a {type(found).__name__}.")
    allowed = {"coder", "device"} & found.get_params().keys()
    if others := options.keys() - allowed - {"verbose", "device"}:
        raise InputError(f"a given dictionary is not trained, so it takes no {min(others)}.")
    found.set_params(**{name: options[name] for name in allowed & options.keys()}).check_options()
    found.trained_on_ = known = dict(found.trained_on_)
    if "hook" in known:
        raise InputError(f"this dictionary is for {known['hook']}, which fewbits cannot harvest.")
    if layer is None and "layer" not in known:
        raise InputError("this dictionary does not say which block it is for. Give --layer.")
    return found, known["layer"] if layer is None else layer, site or known.get("site")


def features(
    model: Any,
    texts: Texts,
    out: Location,
    *,
    layer: int | None = None,
    site: SiteName | None = None,
    tokens: int | None = None,
    context: int = 128,
    dictionary: Any = None,
    pages: Iterable[int] | None = None,
    stream: bool = False,
    cache: Location | None = None,
    encoding: str = "utf-8",
    overwrite: bool = False,
    tokenizer: Any = None,
    **options: Any,
) -> Any:
    """Learn a language model's features from some text, measure them, and write a report.

    The same call resumes an interrupted run. Other `options` are those of `SparseAutoencoder`, and the kind may also be
    ksvd or lasso. Returns a `Run`; or a `Sweep`, if kind, n_components, k or random_state is a list.

    Parameters
    ----------
    model
        A causal language model: its name on Hugging Face, its folder, or the file of a fewbits Transformer.
    texts
        Text files, .jsonl files with a "text" field, or folders of them.
    out
        The folder for index.html, metrics.json and model.safetensors.
    layer
        The block to read, counted from 0. By default the middle one.
    site
        The residual stream after that block, which is the default, or the hidden layer of its MLP.
    tokens
        Use only this many tokens, drawn from all over the text.
    context
        The positions that the model sees at once.
    dictionary
        Report on this one, and train none: fewbits' own, a folder of SAELens or sparsify, or Gemma Scope's params.npz.
    pages
        The features that get a page, such as 0-999,4711. By default the first 65,536.
    stream
        Compute activations as training needs them, for a text whose activations would not fit on disk.
    cache
        Where activations are kept for reuse. By default the user's cache folder.
    encoding
        The encoding of files that have no byte-order mark.
    overwrite
        Replace another run in the folder, once the new one is finished.
    """
    verbose, device = ((DEFAULTS | options)[name] for name in ("verbose", "device"))
    if dictionary is None:
        learners = _learners(DEFAULTS | options)
    else:
        dictionary, layer, site = _given(dictionary, options, layer, site)
        learners = {"": dictionary}
    if (stream or ranks.size > 1) and not all(isinstance(own, SparseAutoencoder) for own in learners.values()):
        raise InputError("only autoencoders can be trained from a stream, or by several processes.")
    check_count("tokens", tokens, optional=True)
    check_sweep_folder(Path(out), list(learners))
    folders = {name: RunFolder(Path(out, name), overwrite) for name in learners}

    from fewbits.lm.activations.store import plan_harvest  # these load PyTorch, so the options are checked first
    from fewbits.lm.activations.stream import STORED_TOKENS, activation_streams
    from fewbits.lm.runs.pipeline import Study

    if stream and isinstance(texts, Iterator):
        raise InputError("a stream reads the text twice. Give files or a list, not an iterator.")
    stored = min(tokens or STORED_TOKENS, STORED_TOKENS) if stream else tokens
    reading: dict[str, Any] = {"context": context, "encoding": encoding, "verbose": verbose}
    where: dict[str, Any] = {"layer": layer, "site": site or "residual", "cache": cache, "device": device}
    (activations,) = plan_harvest(model, texts, tokens=stored, tokenizer=tokenizer, **where, **reading)
    train = activation_streams([activations], texts, tokens=tokens, **reading)[0] if stream else activations.train
    study = Study(activations, train, context, None if pages is None else list(pages), verbose)
    for name, learner in learners.items():
        study.check(learner)
        folders[name].has_finished(study.manifest(learner))
    for name, folder in folders.items():
        study.run(learners.pop(name), folder)
    runs = [Run(folder.path, activations.model) for folder in folders.values()]
    if "" in folders:
        return runs[0]
    sweep = Sweep(out, runs)
    if ranks.is_leader():
        sweep.write()
    return sweep
