"""SAELens: a folder with cfg.json and sae_weights.safetensors."""

import json
from pathlib import Path

import numpy as np

from fewbits.io.outputs import read_json
from fewbits.sae.formats.hooks import at_hook, between_hooks, hooks_of
from fewbits.sae.formats.names import has_rms_norm, same_model
from fewbits.sae.formats.weights import (
    Arrays,
    Config,
    Files,
    Weights,
    described,
    read_safetensors,
    require,
    require_used,
    safetensors_bytes,
)

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
AUTOENCODERS = {"standard": "relu", "topk": "topk", "jumprelu": "jumprelu", "batchtopk": "batchtopk"}
AUTOENCODERS |= {"matryoshka_batchtopk": "matryoshka"}
TRANSCODERS = {
    f"{prefix}{skip}transcoder": kind
    for prefix, kind in (("", "relu"), ("topk_", "topk"), ("jumprelu_", "jumprelu"))
    for skip in ("", "skip_")
}
DEFAULT_CONTEXT = 128


def _wants_centred_stream(config: Config) -> bool:
    """Whether it was trained under TransformerLens's center_writing_weights, which does nothing to an RMS model."""
    model = config.get("model_name") or ""
    stated = (config.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights")
    # The early releases for GPT-2 do not say so, since it was then the default.
    implied = same_model(model, "gpt2") and "metadata" not in config
    return (implied if stated is None else bool(stated)) and not has_rms_norm(model)


def _threshold(arrays: Arrays, n_features: int) -> np.ndarray | None:
    if "log_threshold" in arrays:
        return np.exp(arrays.pop("log_threshold"))
    if "topk_threshold" in arrays:
        return np.full(n_features, arrays.pop("topk_threshold"))
    return arrays.pop("threshold", None)


def read(path: Path) -> Weights:
    config = read_json(path.with_name(CONFIG))
    config = (config.get("metadata") or {}) | (config.get("activation_fn_kwargs") or {}) | config
    kinds = AUTOENCODERS | TRANSCODERS
    require(config, architecture=kinds, normalize_activations=["none"], reshape_activations=["none", "hook_z"])
    require(config, activation_fn=["relu", "topk"], activation_fn_str=["relu", "topk"], signed=[])
    architecture = config.get("architecture") or "standard"
    is_topk = "topk" in (config.get("activation_fn"), config.get("activation_fn_str"))
    kind = "topk" if is_topk else kinds[architecture]

    arrays = read_safetensors(path)
    encoder, bias, decoder, offset = arrays.pop("W_enc").T, *map(arrays.pop, ("b_enc", "W_dec", "b_dec"))
    if config.get("rescale_acts_by_decoder_norm"):
        lengths = np.linalg.norm(decoder, axis=1)
        encoder, bias = encoder * lengths[:, None], bias * lengths
        decoder = decoder / np.where(lengths > 0, lengths, 1)[:, None]
    weights = Weights(encoder, bias, decoder, offset, kind, threshold=_threshold(arrays, len(bias)))
    weights.k = round(config["k"]) if "k" in config or kind == "topk" else None

    model, hook = config.get("model_name"), config.get("hook_name") or config.get("hook_point")
    if architecture in TRANSCODERS:
        weights.transcodes, weights.skip = True, arrays.pop("W_skip", None)
        place = between_hooks(hook, config.get("hook_name_out"), model)
    else:
        weights.mean = offset if config.get("apply_b_dec_to_input", True) else 0.0
        place = at_hook(hook, model)
    require_used(arrays)
    weights.origin = place | described("saelens", model, config.get("context_size"))
    reads_stream = place.get("site") in ("residual", "attention", "mlp_out") or "hook_resid" in (hook or "")
    if reads_stream and not weights.transcodes and _wants_centred_stream(config):
        return weights.centring_inputs()
    return weights


def _architecture(weights: Weights) -> str:
    activation = "topk" if weights.kind == "topk" else None if weights.threshold is None else "jumprelu"
    if not weights.transcodes:
        return activation or "standard"
    return "_".join(filter(None, (activation, None if weights.skip is None else "skip", "transcoder")))


def write(weights: Weights) -> Files:
    reads, writes = hooks_of(weights.origin)
    metadata: Config = {
        "sae_lens_version": "6.0.0",
        "model_name": weights.model,
        "hook_name": reads,
        "context_size": weights.origin.get("context", DEFAULT_CONTEXT),
        "prepend_bos": True,
    }
    if weights.origin.get("centred"):
        metadata["model_from_pretrained_kwargs"] = {"center_writing_weights": True}
    n_features, n_inputs = weights.encoder.shape
    config: Config = {"architecture": _architecture(weights), "d_in": n_inputs, "d_sae": n_features}
    config |= {"dtype": "float32", "device": "cpu", "apply_b_dec_to_input": not weights.transcodes}
    if weights.kind == "topk":
        config |= {"k": weights.k, "rescale_acts_by_decoder_norm": False}
    if weights.transcodes:
        config["d_out"], metadata["hook_name_out"] = weights.decoder.shape[1], writes
    arrays = {
        "W_enc": weights.encoder.T,
        "b_enc": weights.folded_bias(not weights.transcodes),
        "W_dec": weights.decoder,
        "b_dec": weights.decoder_bias,
        "threshold": weights.threshold,
        "W_skip": weights.skip,
    }
    return {WEIGHTS: safetensors_bytes(arrays), CONFIG: json.dumps(config | {"metadata": metadata}, indent=2).encode()}


def folder_name(weights: Weights) -> str:
    """Its folder among those of other layers."""
    return hooks_of(weights.origin)[0] or f"layer_{weights.origin['layer']}"
