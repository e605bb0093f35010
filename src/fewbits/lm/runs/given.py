"""Ready-made dictionaries for the main job: where they belong, and whether they suit the model."""

from collections.abc import Iterable, Mapping
from copy import copy
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fewbits.dictionary.base import Dictionary
from fewbits.dictionary.metrics import measure
from fewbits.lm.models.load import is_sketched
from fewbits.lm.models.sites import DictionarySite, describe_place, dictionary_sites
from fewbits.lm.runs.load import load
from fewbits.lm.runs.run import Run
from fewbits.lm.runs.sweep import Sweep
from fewbits.runtime.errors import InputError
from fewbits.sae.base import LearnedDictionary
from fewbits.sae.formats.names import same_model
from fewbits.sae.transcoder import Transcoder

if TYPE_CHECKING:
    from fewbits.lm.activations.store import Activations
    from fewbits.lm.models.protocol import LanguageModel

PROBED_WINDOWS = 24


def _adopted(source: object, options: Mapping[str, object]) -> Dictionary:
    dictionary = copy(source.dictionary if isinstance(source, Run) else source)
    if not isinstance(dictionary, Dictionary) or not dictionary.__sklearn_is_fitted__():
        raise InputError(f"dictionary must be a fitted dictionary, not a {type(dictionary).__name__}.")
    allowed = {"coder", "device"} & dictionary.get_params().keys()
    if others := options.keys() - allowed - {"verbose", "device"}:
        raise InputError(f"a given dictionary is not trained, so it takes no {min(others)}.")
    dictionary.set_params(**{name: options[name] for name in allowed & options.keys()}).check_options()
    dictionary.trained_on_ = dict(dictionary.trained_on_)
    if "hook" in dictionary.trained_on_:
        raise InputError(f"this dictionary is for {dictionary.trained_on_['hook']}, which fewbits cannot harvest.")
    return dictionary


def _site_of(dictionary: Dictionary, site: DictionarySite | None) -> DictionarySite:
    origin, transcodes = dictionary.trained_on_, isinstance(dictionary, Transcoder)
    site = site or origin.get("site") or ("transcoder" if transcodes else None)
    if site is None and "from" in origin:
        raise InputError("this dictionary does not say which site it is for. Give --site.")
    if (site == "transcoder") != transcodes:
        raise InputError(f"a {type(dictionary).__name__} cannot be used at the site {site}.")
    return site or "residual"


def given_dictionaries(
    source: object, options: Mapping[str, object], layer: int | Iterable[int] | str | None, site: DictionarySite | None
) -> tuple[dict[int, Dictionary], DictionarySite, bool]:
    """Each layer's dictionary, their site, and whether they make a sweep."""
    source = load(source, site=site) if isinstance(source, str | PathLike) else source
    source = source.runs if isinstance(source, Sweep) else source
    are_several = isinstance(source, list | tuple)
    dictionaries = [_adopted(item, options) for item in (source if isinstance(source, list | tuple) else [source])]
    sites = {_site_of(dictionary, site) for dictionary in dictionaries}
    if not are_several and layer is not None:
        if isinstance(layer, Iterable):
            raise InputError(
                "one dictionary is for one layer. Give --layer one number, or a dictionary for each layer."
            )
        return {layer: dictionaries[0]}, sites.pop(), False
    if not all("layer" in dictionary.trained_on_ for dictionary in dictionaries):
        raise InputError("this dictionary does not say which block it is for. Give --layer.")
    by_layer = {dictionary.trained_on_["layer"]: dictionary for dictionary in dictionaries}
    if len(by_layer) < len(dictionaries) or len(sites) != 1:
        raise InputError("several dictionaries must be at one site, and each for another layer. Give one at a time.")
    if layer is None or (isinstance(layer, str) and layer == "all"):
        wanted: list = list(by_layer)
    else:
        wanted = list(layer) if isinstance(layer, Iterable) else [layer]
    if lacking := [number for number in wanted if number not in by_layer]:
        raise InputError(f"none of these dictionaries is for layer {lacking[0]}: they are for {sorted(by_layer)}.")
    is_sweep = are_several and (layer is None or isinstance(layer, Iterable))
    return {number: by_layer[number] for number in wanted}, sites.pop(), is_sweep


def _is_for_another_model(dictionary: Dictionary, model: "LanguageModel") -> bool:
    """A folder may have any name, so only a name on Hugging Face counts against a model."""
    origin = dictionary.trained_on_
    if "model_sketch" in origin:
        reads, _ = dictionary_sites(origin["layer"], origin["site"])
        return not is_sketched(model, reads, origin["model_sketch"], origin.get("dtype"))
    is_named = bool(model.name) and not Path(model.name).exists()
    return is_named and bool(origin.get("model")) and not same_model(origin["model"], model.name)


def suited(dictionary: Dictionary, activations: "Activations", site: DictionarySite, other_model: bool) -> Dictionary:
    """Ready for this site, once it has been tried on a little of the text. That comes before the harvest."""
    from fewbits.lm.activations.store import run_windows
    from fewbits.lm.analysis.evaluate import comparable, prepared
    from fewbits.lm.analysis.interventions import PlacedDictionary
    from fewbits.lm.analysis.trace.gain import fold_gain

    model, origin = activations.model, dictionary.trained_on_
    if origin.get("before_gain") and isinstance(dictionary, Transcoder):
        dictionary = fold_gain(dictionary, model, activations.site.layer)
    placed = PlacedDictionary(model, dictionary, activations.site.layer, site)
    if not other_model and _is_for_another_model(dictionary, model):
        raise InputError(
            f"this dictionary was made for {origin.get('model') or 'another model'}, and {model.name or 'this one'} is "
            "not that model. Give that one, or pass --other-model to try it here all the same."
        )
    windows = np.arange(min(PROBED_WINDOWS, len(activations.corpus.openings)))
    batches = [values for _, values in run_windows(model, [placed.reads, placed.writes], activations.corpus, windows)]
    inputs = np.concatenate([batch[placed.reads].cpu().numpy() for batch in batches])
    targets = np.concatenate([batch[placed.writes].cpu().numpy() for batch in batches])
    figures = measure(prepared(dictionary).reconstruct, inputs, comparable(dictionary, targets))
    if (fvu := max(figures["fvu"], figures["fvu_without_outliers"])) > 1:
        made_for = origin.get("layer", placed.layer), origin.get("site", site)
        cause = "It was most likely made for another model, layer or site, or for inputs that were scaled or centred"
        if made_for != (placed.layer, site):
            cause = f"It was made for {describe_place([made_for[0]], made_for[1])}"
        raise InputError(
            f"this dictionary rebuilds {describe_place([placed.layer], site)} worse than the mean (FVU {fvu:.3g}). "
            f"{cause}. Check the model, --layer and --site."
        )
    if "from" in origin and isinstance(dictionary, LearnedDictionary) and dictionary.kind != "topk":
        dictionary.k = max(1, round(figures["l0"]))  # its file does not say how sparse it is
    return dictionary
