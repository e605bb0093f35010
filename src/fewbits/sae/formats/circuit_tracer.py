"""circuit-tracer: a folder with config.yaml, and layer_N.safetensors for every layer."""

from pathlib import Path

import yaml

from fewbits.runtime.errors import InputError, first_line
from fewbits.sae.formats.hooks import between_hooks, hooks_of
from fewbits.sae.formats.weights import (
    Files,
    Weights,
    described,
    read_safetensors,
    require,
    require_used,
    safetensors_bytes,
)

CONFIG, WEIGHTS, THRESHOLD = "config.yaml", "layer_*.safetensors", "activation_function.threshold"


def read(path: Path) -> Weights:
    try:
        config = dict(yaml.safe_load(path.with_name(CONFIG).read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{CONFIG} beside it is missing or damaged ({first_line(error)})") from error
    require(config, model_kind=["transcoder_set"], activation=["relu", "jump_relu", "topk"])
    arrays = read_safetensors(path)
    encoder, bias, decoder, offset = map(arrays.pop, ("W_enc", "b_enc", "W_dec", "b_dec"))
    weights = Weights(encoder, bias, decoder, offset, "relu", skip=arrays.pop("W_skip", None), transcodes=True)
    if config.get("activation") == "topk" or "k" in arrays:
        weights.kind, weights.k = "topk", int(arrays.pop("k").item() if "k" in arrays else config["k"])
    elif THRESHOLD in arrays:
        weights.kind, weights.threshold = "jumprelu", arrays.pop(THRESHOLD) + 0 * bias  # one for all, or one each
    require_used(arrays)
    block, model = f"blocks.{int(path.stem.removeprefix('layer_'))}.", config.get("model_name")
    place = between_hooks(block + config["feature_input_hook"], block + config["feature_output_hook"], model)
    weights.origin = place | described("circuit-tracer", model)
    return weights


def _hooks(weights: Weights) -> tuple[str, ...]:
    return tuple(str(hook).split(".", 2)[-1] for hook in hooks_of(weights.origin))


def _check(layers: list[Weights]) -> None:
    advice = "Train them with --site transcoder --layer all"
    if not all(weights.transcodes and hooks_of(weights.origin)[1] for weights in layers):
        raise InputError(f"circuit-tracer takes only transcoders of a language model's MLPs. {advice}.")
    numbers = [weights.origin["layer"] for weights in layers]
    if numbers != list(range(len(layers))):
        raise InputError(f"circuit-tracer needs a transcoder for every layer, and these are for {numbers}. {advice}.")
    if any(weights.kind == "topk" for weights in layers):
        raise InputError(
            "circuit-tracer 0.5.0 would read a topk transcoder as a ReLU one, and draw wrong graphs without a warning. "
            f"{advice} --kind batchtopk, whose thresholds it reads rightly; or export these to sparsify or saelens."
        )
    if len({(weights.encoder.shape, weights.skip is None, _hooks(weights)) for weights in layers}) > 1:
        raise InputError("circuit-tracer needs transcoders of one size, and all with a skip or none.")


def write(layers: list[Weights]) -> Files:
    _check(layers)
    reads, writes = _hooks(layers[0])
    config = {
        "model_name": layers[0].model,
        "model_kind": "transcoder_set",
        "feature_input_hook": reads,
        "feature_output_hook": writes,
    }
    files = {}
    for layer, weights in enumerate(layers):
        arrays = {
            "W_enc": weights.encoder,
            "b_enc": weights.folded_bias(False),
            "W_dec": weights.decoder,
            "b_dec": weights.decoder_bias,
            "W_skip": weights.skip,
            THRESHOLD: weights.threshold,
        }
        files[f"layer_{layer}.safetensors"] = safetensors_bytes(arrays)
    return files | {CONFIG: yaml.safe_dump(config, sort_keys=False).encode()}
