"""Loading a Hugging Face model's weights, in a number type that fits in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers

from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.memory import gpu_memory, total_memory

FLOAT32_SHARE = 0.6  # of the memory; the rest is for the dictionary and the batches
# Where a model that also sees or hears keeps its text model.
TEXT_WEIGHTS = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^(model\.language_model|language_model\.model)\.": "model.",
}


@contextmanager
def loading(name: str) -> Iterator[None]:
    """No progress bars or lists of unused weights, and one kind of error."""
    bars, verbosity = transformers.logging.is_progress_bar_enabled(), transformers.logging.get_verbosity()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the hub, the parsers and the weight readers share no base class
        raise InputError(
            f"cannot load the model {name!r} ({first_line(error)}). "
            "Give the name of a causal language model on Hugging Face, or a folder that holds one."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()


def number_type(
    name: str, n_weights: int, stored: torch.dtype, wanted: str | None, device: torch.device
) -> torch.dtype:
    """float32 where it fits, since 16 bits move some models' activations by several per cent."""
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else total_memory()
    if wanted:
        dtype = getattr(torch, wanted)
    else:
        dtype = stored if stored.itemsize == 2 and 4 * n_weights > FLOAT32_SHARE * room else torch.float32
    if (size := n_weights * dtype.itemsize) > room:
        advice = "Try --dtype bfloat16" if 2 * n_weights < room else "Choose a smaller model, or a larger machine"
        raise InputError(
            f"the weights of {name} need {size / 2**30:,.1f} GiB as {type_name(dtype)}, "
            f"and {device.type} has {room / 2**30:,.1f}. {advice}."
        )
    return dtype


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@gpu_memory("loading the language model", "Set dtype to bfloat16, or choose a smaller model.")
def load_network(
    name: str, device: torch.device, dtype: str | None, revision: str | None
) -> "transformers.PreTrainedModel":
    """The text model alone. Its size is found, and may be refused, before any weight is fetched."""
    whole = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    config = whole.get_text_config()
    if getattr(whole, "tie_word_embeddings", False):
        config.tie_word_embeddings = True
    stored = whole.dtype or config.dtype or torch.float32
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # the same formula in one pass instead of eight
    with torch.device("meta"):
        n_weights = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()
    network, report = transformers.AutoModelForCausalLM.from_pretrained(
        name,
        config=config,
        revision=revision,
        dtype=number_type(name, n_weights, stored, dtype, device),
        key_mapping=None if config is whole else TEXT_WEIGHTS,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise InputError(f"{name} lacks weights that a causal model needs, such as {min(report['missing_keys'])}.")
    return network.requires_grad_(False).to(device)
