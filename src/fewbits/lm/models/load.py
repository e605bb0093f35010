"""The view of whatever model the user names."""

import os
from pathlib import Path
from typing import Any

from fewbits.estimator import Model
from fewbits.lm.models.protocol import LanguageModel


def language_model(model: Any, tokenizer: Any = None, device: str = "cpu") -> LanguageModel:
    """A file is one of fewbits' own; Hugging Face's are names and folders."""
    named = isinstance(model, str | os.PathLike)
    if isinstance(model, Model) or (named and (Path(model).is_file() or Path(model).suffix == ".safetensors")):
        from fewbits.lm.models.builtin import OwnModel

        return OwnModel(model, device)
    from fewbits.lm.models.huggingface import HuggingFaceModel

    return HuggingFaceModel(model, tokenizer, device)
