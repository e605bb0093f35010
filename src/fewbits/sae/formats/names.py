"""What a language model's name tells. Other tools' files record the name and nothing else of the model."""

import re
from pathlib import PurePosixPath, PureWindowsPath

# TransformerLens's short names, once `_canonical` has simplified them.
ALIASES = {
    "gpt2small": "gpt2",
    "gpt2xs": "distilgpt2",
    "distillgpt2": "distilgpt2",
    "gptj": "gptj6b",
    "gptneosmall": "gptneo125m",
    "gptneomedium": "gptneo1.3b",
    "gptneolarge": "gptneo2.7b",
    "gptneox": "gptneox20b",
    "gptoss": "gptoss20b",
    "mistral7b": "mistral7bv0.1",
    "mistral7binstruct": "mistral7binstructv0.1",
    "mixtral": "mixtral8x7bv0.1",
    "mixtral8x7b": "mixtral8x7bv0.1",
    "olmo21b": "olmo204251b",
    "olmo27b": "olmo211247b",
    "optsmall": "opt125m",
    "optmedium": "opt1.3b",
    "optlarge": "opt2.7b",
    "optxl": "opt6.7b",
    "phi3": "phi3mini4kinstruct",
    "pythia": "pythia70m",
}
# Pythia's sizes were once given without the embeddings.
PYTHIA_SIZES = {"19m": "70m", "125m": "160m", "350m": "410m", "800m": "1b", "1.3b": "1.4b", "2.7b": "2.8b"}
PYTHIA_SIZES |= {"6.7b": "6.9b", "13b": "12b"}


def public_name(name: str) -> str:
    """A name that is fit to share: a folder of this machine is cut to its last part, or to the Hub name in it."""
    if cached := re.search(r"models--([^/\\]+?)--([^/\\]+)", name):
        return f"{cached[1]}/{cached[2]}"
    is_folder = PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute()
    return PureWindowsPath(name).name if is_folder else name


def _canonical(name: str) -> str:
    name = PureWindowsPath(public_name(name)).name.lower()
    name = re.sub(r"^meta-(?=llama)|-(hf|pt)$", "", name).replace("gemma-v3", "gemma-3")
    name = re.sub(r"(?<=^pythia-)[\d.]+[mb]", lambda size: PYTHIA_SIZES.get(size[0], size[0]), name)
    name = re.sub(r"[-_ ]", "", name)
    return ALIASES.get(name, name)


def same_model(first: str, second: str) -> bool:
    """Whether two names stand for one model, whatever their owner, folder, case or TransformerLens alias."""
    return _canonical(first) == _canonical(second)


def _is_family(name: str | None, pattern: str) -> bool:
    return re.search(pattern, _canonical(name or "")) is not None


def has_rms_norm(name: str | None) -> bool:
    return _is_family(name, r"llama|gemma|mi[sx]tral|qwen|olmo2|phi[34]|smollm|gptoss")


def has_norm_after_branches(name: str | None) -> bool:
    """Whether its attention's and its MLP's outputs are normed before they are added to the stream."""
    return _is_family(name, r"gemma[234](?!b)|olmo[23]")


def module_names(name: str | None) -> tuple[str, str]:
    """What Hugging Face calls its list of blocks, and a block's attention."""
    if _is_family(name, r"gpt2|gptj|gptneo(?!x)|tinystories"):
        return "h", "attn"
    return "layers", "attention" if _is_family(name, r"pythia|gptneox") else "self_attn"
