"""Autoencoders in the files of SAELens, sparsify and Gemma Scope. What cannot be carried over exactly is refused."""

import re
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from fewbits.io.arrays import read_archive
from fewbits.io.outputs import Location, read_json, replacing, write_json
from fewbits.runtime.errors import InputError, check_choice, first_line
from fewbits.sae.autoencoder import SparseAutoencoder

Tool = Literal["saelens", "sparsify"]
CONFIG, GEMMA = "cfg.json", "params.npz"
WEIGHTS = {"saelens": "sae_weights.safetensors", "sparsify": "sae.safetensors"}
ARCHITECTURES = {"standard": "relu", "topk": "topk", "jumprelu": "jumprelu", "batchtopk": "batchtopk"}
ARCHITECTURES |= {"matryoshka_batchtopk": "matryoshka"}
HOOKS = {"residual": "blocks.{}.hook_resid_post", "mlp": "blocks.{}.mlp.hook_post"}
Arrays = dict[str, np.ndarray]


def is_foreign(path: Path) -> bool:
    return path.suffix.lower() == ".npz" or (path / CONFIG).exists() or (path / GEMMA).exists()


def _require(config: dict[str, Any], **allowed: tuple) -> None:
    for name, values in allowed.items():
        if config.get(name) and config[name] not in values:
            raise InputError(f"it has {name} = {config[name]!r}, which fewbits cannot represent exactly")


def _place(hook: str | None) -> dict[str, Any]:
    """The layer and site that a hook stands for. One that fewbits cannot harvest is kept as `hook`."""
    for pattern, site, shift in (
        (r"blocks\.(\d+)\.hook_resid_post", "residual", 0),
        (r"blocks\.([1-9]\d*)\.hook_resid_pre", "residual", -1),
        (r"blocks\.(\d+)\.mlp\.hook_post", "mlp", 0),
        (r"(?:\w+\.)*(?:layers|h)\.(\d+)", "residual", 0),
    ):
        if found := re.fullmatch(pattern, hook or ""):
            return {"layer": int(found[1]) + shift, "site": site}
    return {"hook": hook} if hook else {}


def _from_saelens(config: dict[str, Any], arrays: Arrays) -> SparseAutoencoder:
    config = (config.get("metadata") or {}) | (config.get("activation_fn_kwargs") or {}) | config
    _require(config, architecture=tuple(ARCHITECTURES), normalize_activations=("none",), reshape_activations=("none",))
    _require(config, activation_fn=("relu", "topk"), activation_fn_str=("relu", "topk"), signed=(), d_out=())
    kind = ARCHITECTURES[config.get("architecture") or "standard"]
    if "topk" in (config.get("activation_fn"), config.get("activation_fn_str")):
        kind = "topk"
    encoder, bias, decoder, offset = arrays.pop("W_enc").T, *map(arrays.pop, ("b_enc", "W_dec", "b_dec"))
    if config.get("rescale_acts_by_decoder_norm"):
        lengths = np.linalg.norm(decoder, axis=1)[:, None]
        encoder, bias, decoder = encoder * lengths, bias * lengths[:, 0], decoder / np.where(lengths > 0, lengths, 1)
    threshold = np.exp(arrays.pop("log_threshold")) if "log_threshold" in arrays else arrays.pop("threshold", None)
    if "topk_threshold" in arrays:
        threshold = np.full(len(bias), arrays.pop("topk_threshold"))
    if np.any(arrays.pop("scaling_factor", 1) != 1) or arrays:
        raise InputError(f"it has {next(iter(arrays), 'scaling_factor')}, which fewbits cannot represent exactly")
    mean, sparsity = (
        offset * config.get("apply_b_dec_to_input", True),
        {"k": round(config["k"])} if "k" in config else {},
    )
    sae = SparseAutoencoder.from_weights(encoder, bias, decoder, offset, mean, threshold, kind=kind, **sparsity)
    hook = config.get("hook_name") or config.get("hook_point")
    if (config.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights"):
        hook = f"{hook} with center_writing_weights"
    sae.trained_on_ |= _place(hook) | {"model": config.get("model_name"), "from": "saelens"}
    return sae


def _from_sparsify(config: dict[str, Any], arrays: Arrays, folder: str) -> SparseAutoencoder:
    _require(config, activation=("topk",), transcode=(), skip_connection=(), signed=())
    weights = (arrays[name] for name in ("encoder.weight", "encoder.bias", "W_dec", "b_dec", "b_dec"))
    sae = SparseAutoencoder.from_weights(*weights, k=config["k"])
    named_for_hook = re.match(r"(\w+\.)*(layers|h)\.\d|embed", folder)
    sae.trained_on_ |= _place(folder if named_for_hook else None) | {"from": "sparsify"}
    return sae


def _from_gemma(path: Path) -> SparseAutoencoder:
    arrays, where = read_archive(path), path.resolve().as_posix()
    config = {"architecture": "jumprelu", "apply_b_dec_to_input": False}
    if found := re.search(r"gemma-scope-[^/]*-(mlp|att|transcoders)", where):
        config["hook_name"] = f"the site of Gemma Scope's {found[1]} release"
    elif found := re.search(r"/layer_(\d+)/", where):
        config["hook_name"] = HOOKS["residual"].format(found[1])
    sae = _from_saelens(config, arrays)
    sae.trained_on_["from"] = "gemma scope"
    return sae


def read_foreign(path: Path) -> SparseAutoencoder:
    try:
        if not (path / CONFIG).exists():
            return _from_gemma(path / GEMMA if path.is_dir() else path)
        from safetensors.torch import load_file  # NumPy has no bfloat16

        tool = next((tool for tool, name in WEIGHTS.items() if (path / name).is_file()), None)
        if tool is None:
            raise InputError(f"it holds neither {' nor '.join(WEIGHTS.values())}")
        config = read_json(path / CONFIG)
        arrays = {name: tensor.float().numpy() for name, tensor in load_file(path / WEIGHTS[tool]).items()}
        return (
            _from_saelens(config, arrays) if tool == "saelens" else _from_sparsify(config, arrays, path.resolve().name)
        )
    except KeyError as error:
        raise InputError(f"{path} cannot be read as an autoencoder: it lacks {error}.") from error
    except (SafetensorError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{path} cannot be read as an autoencoder: {first_line(error)}.") from error


def export(model: Any, out: Location, to: Tool, *, overwrite: bool = False) -> None:
    """Write an autoencoder, or a run's, as a folder that SAELens or sparsify loads from disk."""
    check_choice("to", to, get_args(Tool))
    sae, out = getattr(model, "dictionary", model), Path(out)
    if not isinstance(sae, SparseAutoencoder) or not hasattr(sae, "encoder_"):
        raise InputError(f"only a fitted autoencoder can be exported, not a {type(sae).__name__}.")
    if sae.coder != "encoder":
        raise InputError(f"{to} has no coder {sae.coder}. To export the encoder, call set_params(coder='encoder').")
    if to == "sparsify" and sae.kind != "topk":
        raise InputError(f"sparsify has only the kind topk, and this is {sae.kind}. Export it to saelens.")
    for name in CONFIG, *WEIGHTS.values():
        if (out / name).exists() and not (overwrite and name in (CONFIG, WEIGHTS[to])):
            raise InputError(f"{out / name} exists. Choose another --out, or pass --overwrite to replace its like.")
    (n_features, dim), known = sae.encoder_.shape, sae.trained_on_
    offset = np.float32(sae.decoder_bias_)  # both tools subtract it where fewbits subtracts the mean
    bias = sae.encoder_bias_ + sae.encoder_ @ np.float32(offset - sae.mean_)
    arrays = {"W_dec": sae.scaled_atoms(), "b_dec": offset}
    if to == "sparsify":
        arrays |= {"encoder.weight": sae.encoder_, "encoder.bias": bias}
        config = {
            "activation": "topk",
            "num_latents": n_features,
            "k": sae.k,
            "normalize_decoder": sae.lengths_ is None,
        }
    else:
        gated = {} if sae.threshold_ is None else {"threshold": sae.threshold_}
        arrays |= {"W_enc": sae.encoder_.T, "b_enc": bias, **gated}
        hook = HOOKS[known["site"]].format(known["layer"]) if "site" in known else known.get("hook")
        config = {
            "architecture": "jumprelu" if gated else "topk" if sae.kind == "topk" else "standard",
            **({"k": sae.k, "rescale_acts_by_decoder_norm": False} if sae.kind == "topk" else {}),
            **{"d_sae": n_features, "dtype": "float32", "device": "cpu", "apply_b_dec_to_input": True},
            "metadata": {"sae_lens_version": "6.0.0", "model_name": _public(known.get("model")), "hook_name": hook},
        }
    with replacing(out / WEIGHTS[to]) as temporary:
        save_file({name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}, temporary)
        write_json(out / CONFIG, config | {"d_in": dim})


def _public(name: str | None) -> str | None:
    """An export is made to be shared, so it does not name the folders of this machine."""
    return Path(name).name if name and Path(name).is_absolute() else name
