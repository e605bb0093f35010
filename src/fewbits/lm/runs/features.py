"""The main job: a model and some text in, a report of features out."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import product
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from sklearn.base import clone

from fewbits.dictionary.base import Dictionary
from fewbits.io.output_folders import check_folder
from fewbits.io.outputs import LOCK, Location, locked, paths_among
from fewbits.io.texts.documents import Texts, paths_in
from fewbits.lm.models.load import NumberType
from fewbits.lm.models.sites import DictionarySite
from fewbits.lm.runs.folder import RunFolder, read_manifest
from fewbits.lm.runs.given import given_dictionaries, suited
from fewbits.lm.runs.run import Run
from fewbits.lm.runs.sweep import SWEPT, Sweep, check_sweep_folder, earlier_runs, open_runs
from fewbits.runtime.errors import InputError, check_choice, check_count
from fewbits.sae.autoencoder import SparseAutoencoder
from fewbits.sae.base import LearnedDictionary
from fewbits.sae.centred import CLASSICAL, CentredDictionary
from fewbits.sae.kinds import KINDS
from fewbits.sae.transcoder import Transcoder
from fewbits.training import ranks

if TYPE_CHECKING:
    from fewbits.lm.runs.pipeline import Pipeline

DEFAULTS = {"random_state": 0, "verbose": True, "device": "cpu"}
MOST_RUNS = 256
SHORT_NAMES = {"kind": "", "n_components": "m", "k": "k", "random_state": "seed"}


def _learner(options: Mapping[str, object], site: DictionarySite) -> Dictionary:
    kind = options.get("kind", "topk")
    check_choice("kind", kind, KINDS if site == "transcoder" else (*KINDS, *CLASSICAL))
    of_one_site = CentredDictionary if kind in CLASSICAL else SparseAutoencoder
    model = Transcoder() if site == "transcoder" else of_one_site()
    known = {name: value for name, value in options.items() if name in model.get_params()}
    if others := options.keys() - known.keys() - {"device"}:
        raise InputError(f"the kind {kind} at the site {site} has no option {min(others)}.")
    model.set_params(**known).check_options()
    return model


def _learners(options: Mapping[str, object], site: DictionarySite) -> dict[str, Dictionary]:
    """One for each combination of the listed options, by its name in a sweep. With no list, that name is empty."""
    lists = {
        name: list(dict.fromkeys(values))
        for name in SWEPT
        if isinstance(values := options.get(name), list | tuple | range | np.ndarray)
    }
    if not 0 < prod(map(len, lists.values())) <= MOST_RUNS:
        raise InputError(f"a sweep must have from 1 to {MOST_RUNS} runs a layer.")
    learners = {}
    for values in product(*lists.values()):
        name = "-".join(f"{SHORT_NAMES[option]}{value}" for option, value in zip(lists, values))
        learners[name] = _learner({**options, **dict(zip(lists, values))}, site)
    return learners


def _check_kept_runs(out: Path, names: list[str], settings: Mapping[str, object]) -> None:
    """A sweep keeps the earlier runs that it does not replace, so they must be of the same model."""
    for name in sorted(set(earlier_runs(out)).difference(names)):
        theirs = read_manifest(out / name)["settings"]
        if any(theirs.get(key) != settings.get(key) for key in ("model", "revision")):
            raise InputError(f"{out / name} is a run of another model, {theirs['model']}. Choose another --out.")


def _write_sweep(out: Path, names: list[str], pipeline: "Pipeline") -> Sweep:
    """Each process opens it, and the leader writes it."""
    earlier = earlier_runs(out)
    is_unchanged = not pipeline.n_made and set(names) <= set(earlier)
    sweep = Sweep(out) if is_unchanged else Sweep(out, open_runs(out, dict.fromkeys([*earlier, *names])))
    sweep.runs[0].studied.loaded = pipeline.harvests[0].model
    if ranks.is_leader():
        can_replace_all = pipeline.site == "transcoder" and sweep.has_one_run_a_layer and len(names) > 1
        if can_replace_all and not sweep.metrics:
            sweep.metrics = pipeline.replace_all([run for run in sweep.runs if run.folder.name in names])
        sweep.write()
    return sweep


def features(
    model: object,
    texts: Texts,
    out: Location,
    *,
    layer: int | Iterable[int] | Literal["all"] | None = None,
    site: DictionarySite | None = None,
    column: Hashable | None = None,
    tokens: int | None = None,
    context: int = 128,
    dtype: NumberType | None = None,
    revision: str | None = None,
    dictionary: object = None,
    other_model: bool = False,
    pages: Iterable[int] | None = None,
    stream: bool = False,
    cache: Location | None = None,
    encoding: str = "utf-8",
    overwrite: bool = False,
    tokenizer: object = None,
    **options: object,
) -> Run | Sweep:
    """Learn a language model's features from some text, measure them, and write a report.

    The same call resumes an interrupted run. Other `options` are those of `SparseAutoencoder` or `Transcoder`, and the
    kind may also be ksvd or lasso. Returns a `Run`; or a `Sweep`, if layer, kind, n_components, k or random_state is a
    list.

    Parameters
    ----------
    model
        A causal language model: its name on Hugging Face, its folder, or the file of a fewbits Transformer.
    texts
        Text, JSON Lines, CSV, TSV or Parquet files, or folders of them; or strings, chats, a DataFrame or a Dataset.
    out
        The folder for index.html, metrics.json and model.safetensors.
    layer
        The block to read, counted from 0; a list of them; or all. By default the middle one.
    site
        The residual stream after that block, which is the default; its MLP's hidden layer or output; its attention's
        output; or transcoder, from the MLP's input to its output.
    column
        The column that holds the text or the chats, if there are several.
    tokens
        Use only this many tokens, sampled from all over the text.
    context
        The positions that the model sees at once.
    dtype
        The type that the model runs in. By default float32, or its stored 16 bits where that would not fit.
    revision
        A branch, tag or commit of the model on Hugging Face.
    dictionary
        Report on this one, and train none: fewbits' own, or another tool's; or a folder with one for each layer.
    other_model
        Use the given dictionary even if it was made for another model.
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
    verbose = bool(options.get("verbose", DEFAULTS["verbose"]))
    device = str(options.get("device", DEFAULTS["device"]))
    inputs = [*paths_among(model, dictionary), *paths_in(texts)]
    learners: dict[str, Dictionary] = {}
    given: dict[int, Dictionary] = {}
    if dictionary is None:
        site = site or "residual"
        sweeps_layers = isinstance(layer, Iterable)
        learners = _learners(DEFAULTS | options, site)
    else:
        given, site, sweeps_layers = given_dictionaries(dictionary, options, layer, site)
        layer = list(given)
    if (stream or ranks.size > 1) and not all(isinstance(d, LearnedDictionary) for d in (learners or given).values()):
        raise InputError("only autoencoders and transcoders can be trained from a stream, or by several processes.")
    if stream and isinstance(texts, Iterator):
        raise InputError("a stream reads the text twice. Give files or a list, not an iterator.")
    check_count("tokens", tokens, optional=True)
    if pages is not None and not isinstance(pages, Iterable):
        raise InputError(f"pages must list features, as range(1000) does, and not be {pages!r}.")
    is_sweep = sweeps_layers or any(learners)
    folder = check_folder(out, inputs)
    check_sweep_folder(folder, is_sweep)
    if not is_sweep:
        RunFolder(folder, overwrite, inputs)  # raises if a file is in the way

    from fewbits.lm.activations.store import plan_harvest  # these load PyTorch, so the options are checked first
    from fewbits.lm.activations.stream import STORED_TOKENS, activation_streams
    from fewbits.lm.runs.pipeline import Job, Pipeline

    harvests = plan_harvest(
        model,
        texts,
        layer=layer,
        site=site,
        tokens=min(tokens or STORED_TOKENS, STORED_TOKENS) if stream else tokens,
        context=context,
        cache=cache,
        device=device,
        encoding=encoding,
        column=column,
        dtype=dtype,
        revision=revision,
        tokenizer=tokenizer,
        verbose=verbose,
    )
    harvests = list({harvest.site: harvest for harvest in harvests}.values())
    streams = {}
    if stream:
        every = activation_streams(
            harvests, texts, context=context, tokens=tokens, encoding=encoding, column=column, verbose=verbose
        )
        streams = {harvest.site: rows for harvest, rows in zip(harvests, every)}
    settings = {"context": int(context)} | ({"revision": revision} if revision else {})
    pipeline = Pipeline(harvests, site, settings, None if pages is None else list(pages), verbose)
    groups: list[list[Job]] = []  # the dictionaries of a group are trained side by side
    for options_name in learners or [""]:
        jobs = []
        for harvest in harvests:
            number = harvest.site.layer
            layer_name = f"layer{number}" if sweeps_layers else ""
            name = "-".join(filter(None, [layer_name, options_name]))
            learner = suited(given[number], harvest, site, other_model) if given else clone(learners[options_name])
            job = Job(name, learner, harvest, streams.get(harvest.site), RunFolder(folder / name, overwrite, inputs))
            pipeline.check(job)
            job.folder.has_finished(pipeline.manifest(job))  # raises if the folder holds another run
            jobs.append(job)
        groups += [jobs] if stream else [[job] for job in jobs]
    names = [job.name for group in groups for job in group]
    with locked(folder / LOCK, out) if is_sweep and ranks.is_leader() else nullcontext():
        _check_kept_runs(folder, names, settings | {"model": harvests[0].model.name})
        while groups:  # each is let go once it is written, since its weights may be large
            pipeline.run(groups.pop(0))
        if is_sweep:
            return _write_sweep(folder, names, pipeline)
    run = Run(folder)
    run.studied.loaded = harvests[0].model
    return run
