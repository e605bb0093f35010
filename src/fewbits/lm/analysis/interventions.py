"""A dictionary at its place in a language model, and passes of the model with that place changed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fewbits.dictionary.base import Dictionary
from fewbits.lm.models.protocol import Edit, LanguageModel
from fewbits.lm.models.sites import FINAL, DictionarySite, Site, dictionary_sites
from fewbits.runtime.errors import InputError


@dataclass
class PlacedDictionary:
    """It codes the activations at `reads`, and its features add to those at `writes`."""

    model: LanguageModel
    dictionary: Dictionary
    layer: int
    site: DictionarySite

    def __post_init__(self) -> None:
        self.reads, self.writes = dictionary_sites(self.layer, self.site)
        model, n_inputs = self.model, self.dictionary.n_features_in_
        if self.layer >= model.n_layers:
            raise InputError(f"layer {self.layer} is out of range: {model.name} has layers 0 to {model.n_layers - 1}.")
        if (width := model.width(self.reads)) != n_inputs:
            raise InputError(f"the dictionary takes {n_inputs} values, but this site of {model.name} has {width}.")

    def atoms(self, features: ArrayLike) -> Tensor:
        """What an activation of 1 adds, for each of these features, on the model's device."""
        return torch.tensor(
            self.dictionary.scaled_atoms(np.asarray(features)), dtype=torch.float32, device=self.model.device
        )

    def edits(self, change: Callable[[Tensor, Tensor], Tensor]) -> dict[Site, Edit]:
        """Replaces what is written by change(what is read, what is written)."""
        if self.reads == self.writes:
            return {self.writes: lambda values: change(values, values)}
        inputs: list[Tensor] = []

        def remember(values: Tensor) -> Tensor:
            inputs.append(values)
            return values

        return {self.reads: remember, self.writes: lambda values: change(inputs.pop(), values)}

    @cached_property
    def first_layer(self) -> int:
        """The first block that a change here makes necessary to run again."""
        layer = self.layer + (self.site == "residual")
        return layer if self.model.can_skip(layer) else 0

    @property
    def entry(self) -> Site:
        """The stream that `rerun` starts from."""
        return self.model.stream_before(self.first_layer)

    def rerun(self, ids: Tensor, stream: Tensor, edits: Mapping[Site, Edit]) -> Tensor:
        """The final site under these edits, given the unchanged values at `entry`."""
        at_entry = edits.get(self.entry, lambda values: values)
        edits = {**edits, self.entry: lambda _: at_entry(stream)}
        return self.model.run(ids, [FINAL], edits, first_layer=self.first_layer).activations[FINAL]
