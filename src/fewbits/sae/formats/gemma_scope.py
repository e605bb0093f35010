"""Gemma Scope (params.npz, whose path alone tells its place) and Gemma Scope 2 (params.safetensors and config.json)."""

import re
from pathlib import Path

from fewbits.io.arrays import read_archive
from fewbits.io.outputs import read_json
from fewbits.runtime.errors import InputError
from fewbits.sae.formats.hooks import BEFORE_GAIN, MLP_INPUT, Origin, at_hook, between_hooks
from fewbits.sae.formats.weights import Arrays, Config, Weights, described, read_safetensors, require, require_used

FIRST, SECOND, CONFIG = "params.npz", "params.safetensors", "config.json"
RELEASE_HOOKS = {"res": "hook_resid_post", "mlp": "hook_mlp_out", "att": "attn.hook_z"}
FOLDER_HOOKS = {"resid_post": "hook_resid_post", "mlp_out": "hook_mlp_out", "attn_out": "attn.hook_z"}
MODULE_HOOKS = {
    "output": "hook_resid_post",
    "post_feedforward_layernorm.output": "hook_mlp_out",
    "pre_feedforward_layernorm.output": MLP_INPUT,
    "self_attn.o_proj.input": "attn.hook_z",
}
CONTEXT = 1024


def _last_match(pattern: str, path: Path) -> re.Match[str] | None:
    """The match nearest to the file, in its path as given or else with links to its folder followed."""
    for folder in path.parent, path.parent.resolve():
        if matches := list(re.finditer(pattern, folder.as_posix() + "/")):
            return matches[-1]
    return None


def _weights(arrays: Arrays) -> Weights:
    arrays = {name.replace("w_", "W_"): array for name, array in arrays.items()}
    encoder, bias, decoder, offset = arrays.pop("W_enc").T, *map(arrays.pop, ("b_enc", "W_dec", "b_dec"))
    if encoder.ndim != 2 or decoder.ndim != 2:
        raise InputError("it spans several layers, which fewbits cannot represent. Take a release for single layers")
    weights = Weights(encoder, bias, decoder, offset, "jumprelu", threshold=arrays.pop("threshold"))
    if "affine_skip_connection" in arrays:
        weights.transcodes, weights.skip = True, arrays.pop("affine_skip_connection").T
    require_used(arrays)
    return weights


def _layer(path: Path) -> Origin:
    folder = _last_match(r"/layer_(\d+)[/_]", path)
    return {"layer": int(folder[1])} if folder else {}


def read_first(path: Path) -> Weights:
    weights = _weights(read_archive(path))
    release = _last_match(r"gemma-scope-(\d+b)-(pt|it)-(res|mlp|att|transcoders)", path)
    model = f"google/gemma-2-{release[1]}{'-it' if release[2] == 'it' else ''}" if release else None
    weights.origin = _layer(path) | described("gemma scope", model, CONTEXT)
    if release is None:
        return weights
    block = f"blocks.{weights.origin.get('layer', 0)}."
    if _last_match(r"/embedding/width_", path):
        # It was trained on the embeddings before Gemma multiplies them by the root of their width.
        scale = weights.encoder.shape[1] ** 0.5
        weights.encoder, weights.decoder = weights.encoder / scale, weights.decoder * scale
        weights.decoder_bias, place = weights.decoder_bias * scale, at_hook("hook_embed", model)
    elif release[3] == "transcoders":
        weights.transcodes, place = True, between_hooks(block + BEFORE_GAIN, block + "hook_mlp_out", model)
    else:
        place = at_hook(block + RELEASE_HOOKS[release[3]], model)
    weights.origin |= {key: value for key, value in place.items() if key != "layer"}
    return weights


def _hook(module: str | None) -> str | None:
    """TransformerLens's name for one of config.json's."""
    parts = re.fullmatch(r"(?:\w+\.)*layers\.(\d+)\.(.+)", module or "")
    return f"blocks.{parts[1]}.{MODULE_HOOKS[parts[2]]}" if parts and parts[2] in MODULE_HOOKS else module


def _hooks(config: Config, path: Path) -> tuple[str | None, str | None]:
    if "hf_hook_point_in" in config:
        return _hook(config["hf_hook_point_in"]), _hook(config.get("hf_hook_point_out"))
    folder = _last_match(r"/(resid_post|mlp_out|attn_out|transcoder)(?:_all)?/layer_(\d+)_", path)
    if folder is None:
        return None, None
    block = f"blocks.{folder[2]}."
    if folder[1] == "transcoder":
        return block + MLP_INPUT, block + "hook_mlp_out"
    return block + FOLDER_HOOKS[folder[1]], None


def read_second(path: Path) -> Weights:
    config = read_json(path.with_name(CONFIG)) if path.with_name(CONFIG).is_file() else {}
    require(config, architecture=["jump_relu"])
    weights = _weights(read_safetensors(path))
    release = _last_match(r"gemma-scope-2-(\d+[mb]-(?:pt|it))", path)
    model = config.get("model_name") or (release and f"gemma-3-{release[1]}")
    if model:
        model = "google/" + model.removeprefix("google/").replace("-v3", "-3").replace("270m-pt", "270m")
    reads, writes = _hooks(config, path)
    weights.transcodes |= writes not in (None, reads)
    place = between_hooks(reads, writes, model) if weights.transcodes else at_hook(reads, model)
    weights.origin = (place or _layer(path)) | described("gemma scope", model, CONTEXT)
    return weights
