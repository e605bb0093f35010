"""The main job: a model and some text in, a report of features out."""

from typing import Any

from fewbits.data.text import Texts
from fewbits.errors import InputError
from fewbits.lm.folder import METRICS, MODEL, RunFolder
from fewbits.lm.protocol import SiteName
from fewbits.lm.run import Run
from fewbits.progress import console
from fewbits.reports.features import BYTES_PER_FEATURE, write_report
from fewbits.sae.estimator import SparseAutoencoder
from fewbits.storage import FORMAT_VERSION, Location, load_arrays, require_space, write_json

DEFAULTS: dict[str, Any] = {"random_state": 0, "verbose": True}
LEAST_TOKENS, LEAST_HELD_OUT = 1000, 50


def features(
    model: Any,
    texts: Texts,
    out: Location,
    *,
    layer: int | None = None,
    site: SiteName = "residual",
    tokens: int | None = None,
    context: int = 128,
    cache: Location | None = None,
    encoding: str = "utf-8",
    overwrite: bool = False,
    tokenizer: Any = None,
    **options: Any,
) -> Run:
    """Learn a language model's features from some text, measure them, and write a report.

    The same call resumes an interrupted run. Other `options` are those of `SparseAutoencoder`.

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
        The residual stream after that block, or the hidden layer of its MLP.
    tokens
        Use only this many tokens, drawn from all over the text.
    context
        The positions that the model sees at once.
    cache
        Where activations are kept for reuse. By default the user's cache folder.
    encoding
        The encoding of files that have no byte-order mark.
    overwrite
        Replace another run in the folder, once the new one is finished.
    """
    dictionary = SparseAutoencoder(**DEFAULTS | options)
    dictionary.check_options()
    folder, verbose = RunFolder(out, overwrite), dictionary.verbose

    from fewbits.lm.describe import describe_features  # these load PyTorch, so the options are checked first
    from fewbits.lm.evaluate import evaluate
    from fewbits.lm.harvest import plan_harvest

    activations = plan_harvest(
        model, texts, layer, site, tokens, context, cache, dictionary.device, encoding, tokenizer
    )
    n_train, dim = activations.train.shape
    dictionary.check_options(dim)
    if n_train < (least := max(LEAST_TOKENS, dictionary.n_components)) or len(activations.held_out) < LEAST_HELD_OUT:
        raise InputError(
            f"too little text: {n_train:,} tokens to train on and {len(activations.held_out):,} to hold out, but "
            f"{dictionary.n_components:,} features need {least:,} and {LEAST_HELD_OUT}. "
            "Give more text, or ask for fewer --components."
        )
    source = {
        "model": activations.model.name,
        "layer": activations.site.layer,
        "site": site,
        "context": context,
        "tokens": len(activations),
    }
    settings = source | {k: v for k, v in dictionary.stored_options().items() if k not in ("verbose", "device")}
    manifest = {"format_version": FORMAT_VERSION, "activations": activations.key, "settings": settings}
    if folder.has_finished(manifest):
        if verbose:
            console.print(f"{out} already holds this run.")
        return Run(out, activations.model)
    # Two checkpoints, while one replaces the other, are 12 floats for each weight of the decoder.
    size = dictionary.n_components * (48 * dim + BYTES_PER_FEATURE)
    require_space(folder.path, size, "the model and its report", "Free some space, or choose another --out.")
    with folder.working(manifest) as unfinished:
        if unfinished:
            activations.fill(verbose)
            saved, checkpoint = folder.work / MODEL, folder.work / "checkpoint.safetensors"
            if saved.exists():
                dictionary = SparseAutoencoder.restore(saved, *load_arrays(saved))
            else:
                dictionary.fit(activations.train, checkpoint=checkpoint)
                dictionary.trained_on_ |= source | {"model_sketch": activations.model.sketch(activations.site)}
                dictionary.save(saved)
            checkpoint.unlink(missing_ok=True)
            metrics = evaluate(dictionary, activations, verbose)
            write_json(folder.work / METRICS, metrics)
            described = describe_features(dictionary, activations, verbose)
            write_report(folder.work, settings, metrics, dictionary.history_, described)
    return Run(out, activations.model)
