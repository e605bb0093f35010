"""sparsify: a folder named for a module, with cfg.json and sae.safetensors, below the training run's config.json."""

import json
import re
from pathlib import Path

from fewbits.io.outputs import read_json
from fewbits.runtime.errors import InputError
from fewbits.sae.formats.hooks import Origin, at_hook
from fewbits.sae.formats.names import has_norm_after_branches, module_names
from fewbits.sae.formats.weights import (
    ORIGIN_KEYS,
    Files,
    Weights,
    described,
    read_safetensors,
    require,
    require_used,
    safetensors_bytes,
)

CONFIG, WEIGHTS, TRAINING_CONFIG = "cfg.json", "sae.safetensors", "config.json"
OUR_KEY = "fewbits"  # its cfg.json has no field for the place, and it ignores a field that it does not know


def _place(folder: str, model: str | None, transcodes: bool) -> Origin:
    if not re.match(r"(\w+\.)*(layers|h)\.\d|embed|wte", folder):
        return {}
    place = at_hook(folder, model)
    if not transcodes:
        return place
    if place.pop("site", None) == "mlp_out":
        return place | {"site": "transcoder"}
    return place | {"hook": f"{folder}'s input to its output"}


def read(path: Path) -> Weights:
    config = read_json(path.with_name(CONFIG))
    require(config, activation=["topk"], signed=[])
    transcodes = bool(config.get("transcode"))
    if not transcodes:
        require(config, skip_connection=[])
    arrays = read_safetensors(path)
    encoder, bias, decoder, offset = map(arrays.pop, ("encoder.weight", "encoder.bias", "W_dec", "b_dec"))
    weights = Weights(encoder, bias, decoder, offset, "topk", config["k"], transcodes=transcodes)
    if transcodes:
        weights.skip = arrays.pop("W_skip", None)
    else:
        weights.mean = offset
    require_used(arrays)

    training_path = path.parent.with_name(TRAINING_CONFIG)
    training = read_json(training_path) if training_path.is_file() else {}
    weights.origin = described("sparsify", training.get("model"), training.get("ctx_len"))
    exported = {key: value for key, value in config.get(OUR_KEY, {}).items() if key in ORIGIN_KEYS}
    weights.origin |= exported or _place(path.parent.name, weights.model, transcodes)
    return weights


def _check(weights: Weights) -> None:
    if weights.kind != "topk":
        raise InputError(f"sparsify has only the kind topk, and this is {weights.kind}. Export it to saelens.")
    if weights.encoder.shape != weights.decoder.shape:
        raise InputError("sparsify's transcoders have inputs and outputs of one width. Export this one to saelens.")
    at_branch = weights.origin.get("site") in ("attention", "mlp_out", "transcoder")
    if weights.origin.get("before_gain") or (at_branch and has_norm_after_branches(weights.model)):
        raise InputError(
            f"sparsify would hook this dictionary on the wrong side of a norm of {weights.model}. Export it to saelens."
        )


def write(weights: Weights) -> Files:
    _check(weights)
    n_features, n_inputs = weights.encoder.shape
    config = {
        "activation": "topk",
        "d_in": n_inputs,
        "num_latents": n_features,
        "k": weights.k,
        "normalize_decoder": bool(abs((weights.decoder**2).sum(axis=1) - 1).max() < 1e-4),
        "transcode": weights.transcodes,
        "skip_connection": weights.skip is not None,
        OUR_KEY: weights.origin,
    }
    arrays = {
        "encoder.weight": weights.encoder,
        "encoder.bias": weights.folded_bias(not weights.transcodes),
        "W_dec": weights.decoder,
        "b_dec": weights.decoder_bias,
        "W_skip": weights.skip,
    }
    return {WEIGHTS: safetensors_bytes(arrays), CONFIG: json.dumps(config, indent=2).encode()}


def folder_name(weights: Weights) -> str:
    """Its folder among those of other layers: the module whose output it describes."""
    blocks, attention = module_names(weights.model)
    suffixes = {"residual": "", "attention": f".{attention}", "mlp_out": ".mlp", "transcoder": ".mlp"}
    suffix = suffixes.get(str(weights.origin.get("site")))
    layer = weights.origin["layer"]
    return f"layer_{layer}" if suffix is None else f"{blocks}.{layer}{suffix}"
