"""dictionary_learning, which SAEBench's releases use: ae.pt beside config.json."""

import pickle
import re
from pathlib import Path

import numpy as np

from fewbits.io.outputs import read_json
from fewbits.runtime.errors import InputError
from fewbits.runtime.memory import require_memory
from fewbits.sae.formats.hooks import Origin, at_module_output
from fewbits.sae.formats.weights import Arrays, Weights, described, require, require_used

CONFIG, WEIGHTS = "config.json", "ae.pt"
KINDS = {
    "AutoEncoder": "relu",
    "AutoEncoderNew": "relu",
    "AutoEncoderTopK": "topk",
    "BatchTopKSAE": "batchtopk",
    "MatryoshkaBatchTopKSAE": "matryoshka",
    "JumpReluAutoEncoder": "jumprelu",
}
UNCENTRED = "AutoEncoderNew", "JumpReluAutoEncoder"  # the others subtract the decoder's bias from the input
SITES = {"resid_post": "residual", "resid_out": "residual", "mlp_out": "mlp_out", "attn_out": "attention"}


def _read_tensors(path: Path) -> Arrays:
    import torch

    require_memory(3 * path.stat().st_size, f"the weights in {path}")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise InputError(
            "it is damaged, or holds Python objects, which fewbits never runs. Save the state_dict() alone"
        ) from error
    return {name: tensor.detach().float().numpy() for name, tensor in state.items()}


def _place(submodule: str | None, path: Path, model: str | None) -> Origin:
    """By the submodule's name, or else by the two folders above the file."""
    name = submodule or "/".join(path.parts[-3:-1])
    if named := re.search(rf"({'|'.join(SITES)})_layer_?(\d+)", name):
        return at_module_output(int(named[2]), SITES[named[1]], model)
    return {}


def read(path: Path) -> Weights:
    config = read_json(path.with_name(CONFIG))
    trainer, buffer = config.get("trainer", config), config.get("buffer", config)
    require(trainer, dict_class=KINDS)
    arrays = _read_tensors(path)
    if "dict_class" not in trainer and "bias" not in arrays:  # the first releases had one class, which has `bias`
        raise KeyError("dict_class")
    dict_class = trainer.get("dict_class", "AutoEncoder")
    if "W_enc" in arrays:
        encoder, bias, decoder = arrays.pop("W_enc").T, arrays.pop("b_enc"), arrays.pop("W_dec")
    else:
        encoder, bias = arrays.pop("encoder.weight"), arrays.pop("encoder.bias")
        decoder = arrays.pop("decoder.weight").T
    offset = arrays.pop(next((name for name in ("bias", "decoder.bias") if name in arrays), "b_dec"))
    weights = Weights(encoder, bias, decoder, offset, KINDS[dict_class])
    weights.mean = 0.0 if dict_class in UNCENTRED else offset
    if weights.kind in ("topk", "batchtopk", "matryoshka"):
        weights.k = int(arrays["k"] if "k" in arrays else trainer["k"])
    if weights.kind not in ("relu", "topk"):  # AutoEncoderTopK saves a threshold too, and does not use it
        weights.threshold = np.broadcast_to(arrays["threshold"], bias.shape)
    require_used({name: array for name, array in arrays.items() if name not in ("k", "threshold", "group_sizes")})

    weights.origin = described("dictionary_learning", trainer.get("lm_name"), buffer.get("ctx_len"))
    if isinstance(trainer.get("layer"), int):
        weights.origin["layer"] = trainer["layer"]
    if buffer.get("io", "out") == "out":
        weights.origin |= _place(trainer.get("submodule_name"), path, weights.model)
    else:
        weights.origin["hook"] = f"the input of {trainer.get('submodule_name') or 'a module'}"
    return weights
