"""The view of whatever model the user names."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from fewbits.estimator import Model
from fewbits.io.outputs import Json
from fewbits.lm.models.sites import Site
from fewbits.runtime.errors import InputError, check_choice

if TYPE_CHECKING:
    from fewbits.lm.models.protocol import LanguageModel

NumberType = Literal["float32", "bfloat16", "float16"]
# How far a sketch may be from the stored one. In 16 bits, two machines already differ by several per cent.
CLOSE, CLOSE_IN_16_BITS = 0.05, 0.3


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


def is_sketched(model: "LanguageModel", site: Site, sketch: list[float], dtype: str | None) -> bool:
    """Whether this is the model that gave `sketch`, when it ran in `dtype`."""
    if site.layer >= model.n_layers:
        return False
    tolerance = CLOSE if dtype == "float32" and model.dtype.itemsize == 4 else CLOSE_IN_16_BITS
    return bool(np.linalg.norm(np.subtract(model.sketch(site), sketch)) <= tolerance * np.linalg.norm(sketch))


class StudiedModel:
    """The language model of a run's settings, loaded on first use. The runs of a sweep share one."""

    def __init__(self, settings: Json, site: Site, sketch: list[float] | None) -> None:
        self.settings, self.site, self.sketch = settings, site, sketch
        self.loaded: LanguageModel | None = None

    def attach(self, model: object, tokenizer: object = None, device: str = "cpu") -> None:
        self.loaded = language_model(model, tokenizer, device)

    def get(self, device: str = "cpu") -> "LanguageModel":
        if self.loaded is None:
            name, dtype = self.settings["model"], self.settings.get("dtype")
            if not name:
                raise InputError("this run's model has no name to load it by. Call run.attach(model, tokenizer).")
            model = language_model(name, None, device, dtype, self.settings.get("revision"))
            if self.sketch and not is_sketched(model, self.site, self.sketch, dtype):
                raise InputError(
                    f"{name} is not the model that this run studied. Give that one to --model, or to run.attach."
                )
            self.loaded = model
        return self.loaded
