"""The view of whatever model the user names."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from fewbits.estimator import Model
from fewbits.runtime.errors import InputError, check_choice

if TYPE_CHECKING:
    from fewbits.lm.models.protocol import LanguageModel

NumberType = Literal["float32", "bfloat16", "float16"]


def language_model(
    model: object,
    tokenizer: object = None,
    device: str = "cpu",
    dtype: NumberType | None = None,
    revision: str | None = None,
) -> "LanguageModel":
    """A file is one of fewbits' own; Hugging Face's are names and folders."""
    if dtype is not None:
        check_choice("dtype", dtype, get_args(NumberType))
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if revision is not None and (path is None or path.exists()):
        raise InputError("revision chooses among the versions of a model on Hugging Face. Give the model by its name.")
    if isinstance(model, Model) or (path and (path.is_file() or path.suffix == ".safetensors")):
        from fewbits.lm.models.builtin import BuiltinModel

        if dtype not in (None, "float32"):
            raise InputError(f"a fewbits Transformer runs in float32, not in {dtype}.")
        return BuiltinModel(model, device)
    from fewbits.lm.models.huggingface import HuggingFaceModel

    return HuggingFaceModel(model, tokenizer, device, dtype, revision)
