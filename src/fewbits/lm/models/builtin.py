"""fewbits' own Transformer as a language model."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from fewbits.density.sequences.transformer import Transformer
from fewbits.estimator import load_model
from fewbits.io.model_files import digest
from fewbits.lm.models.protocol import Edit, LanguageModel
from fewbits.lm.models.sites import Site
from fewbits.lm.models.tokenizers import BuiltinTokenizer
from fewbits.runtime.errors import InputError
from fewbits.training.devices import torch_device


class BuiltinModel(LanguageModel):
    def __init__(self, model: object, device: str) -> None:
        self.name = ""
        if isinstance(model, str | os.PathLike):
            path, model = model, load_model(model)
            if not isinstance(model, Transformer):
                raise InputError(f"{path} holds a {type(model).__name__}, but features are read from a Transformer.")
            self.name = str(Path(path).resolve())
            model.set_params(device=device)
        if not isinstance(model, Transformer) or not getattr(model, "vocabulary_", None):
            raise InputError("features are read from a Transformer that was fitted on text.")
        self.model, self.tokenizer = model, BuiltinTokenizer(model)
        self.n_layers, self.max_context = model.depth, None
        self.device, self.dtype = torch_device(model.device), torch.float32

    @property
    def unembedding(self) -> Tensor:
        return self.model.network.head.weight.detach()

    def fingerprint(self) -> str:
        return digest([self.model.heads, self.model.context], self.model.weights_)

    def _forward(self, ids: Tensor, visits: Mapping[Site, Edit], cache: list | None, first_layer: int) -> Tensor:
        by_place: dict[tuple[int, str], Edit] = {(site.layer, site.name): edit for site, edit in visits.items()}

        def visit(layer: int, name: str, values: Tensor) -> Tensor:
            return by_place[layer, name](values).to(values) if (layer, name) in by_place else values

        return self.model.network(ids.to(self.device), cache, visit, first_layer)
