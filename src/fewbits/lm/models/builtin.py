"""fewbits' own Transformer as a language model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fewbits.density.sequences.transformer import Transformer
from fewbits.density.sequences.vocabulary import BYTES
from fewbits.io.model_files import digest, load_arrays
from fewbits.lm.models.base import View
from fewbits.lm.models.protocol import Edit, Site
from fewbits.runtime.errors import InputError
from fewbits.training.devices import torch_device


class OwnModel(View):
    def __init__(self, model: Any, device: str) -> None:
        self.name = ""
        if isinstance(model, str | os.PathLike):
            facts, arrays = load_arrays(model)
            if facts.get("class") != "Transformer":
                raise InputError(f"{model} holds a {facts.get('class')}, but features are read from a Transformer.")
            self.name, model = (
                str(Path(model).resolve()),
                Transformer.restore(model, facts, arrays).set_params(device=device),
            )
        if not isinstance(model, Transformer) or not getattr(model, "vocabulary_", None):
            raise InputError("features are read from a Transformer that was fitted on text.")
        self.model, self.n_layers, self.max_context, self.start_token = model, model.depth, None, model.start_token
        self.device = torch_device(model.device)

    def fingerprint(self) -> str:
        return digest([self.model.heads, self.model.context], self.model.weights_)

    def tokenise(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [self.model.vocabulary.encode(text) for text in texts]

    def spell(self, ids: Sequence[int]) -> list[str]:
        pieces = self.model.vocabulary.pieces
        return [pieces[token] if token < len(pieces) else "<end>" for token in ids]

    def text(self, ids: Sequence[int]) -> str:
        return "".join(self.spell(ids))

    def unwritten(self) -> list[int]:
        return [*range(BYTES), *[self.start_token] * self.model.ends_]

    @torch.no_grad()
    def logits(self, ids: torch.Tensor, site: Site, edit: Edit, cache: list | None = None) -> torch.Tensor:
        def visit(layer: int, name: Any, values: torch.Tensor) -> torch.Tensor:
            return edit(values).to(values) if Site(layer, name) == site else values

        return self.model.network(ids.to(self.device), cache, visit)

    def _forward(self, ids: torch.Tensor, site: Site, edit: Edit) -> Any:
        return self.logits(ids, site, edit)

    @torch.no_grad()
    def _written(self, neurons: torch.Tensor, layer: int) -> torch.Tensor:
        down = self.model.network.blocks[layer].down
        return neurons.to(down) @ down.T
