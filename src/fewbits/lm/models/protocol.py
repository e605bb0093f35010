"""All that fewbits asks of a language model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor
    from torch import device as Device

SiteName = Literal["residual", "mlp"]
Edit = Callable[["Tensor"], "Tensor"]


@dataclass(frozen=True)
class Site:
    """The output of block `layer`, counted from 0, or the hidden layer of that block's MLP."""

    layer: int
    name: SiteName


class LanguageModel(Protocol):
    """`ids` is (windows, positions), padded on the right: causal attention hides the padding from real tokens."""

    name: str
    n_layers: int
    max_context: int | None
    start_token: int
    device: Device

    def fingerprint(self) -> str:
        """Differs whenever the activations could."""

    def sketch(self, site: Site) -> list[float]:
        """A few numbers that tell models apart, and that rounding and library versions barely move."""

    def tokenise(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's token ids (n,) and their spans in characters (n, 2), with no special tokens."""

    def spell(self, ids: Sequence[int]) -> list[str]:
        """The text of each token on its own."""

    def text(self, ids: Sequence[int]) -> str: ...

    def unwritten(self) -> list[int]:
        """The tokens that generated text must not hold: ends, and those that are not text."""

    def activations(self, ids: Tensor, site: Site) -> Tensor:
        """(windows, positions, width) in float32. Nothing after the site is run."""

    def logits(self, ids: Tensor, site: Site, edit: Edit, cache: list | None = None) -> Tensor:
        """(windows, positions, vocabulary), with the site's activations replaced by edit(activations).

        `cache`, at first an empty list, lets a call go on from the positions of the calls before it.
        """

    def unembed(self, directions: Tensor, site: Site) -> Tensor:
        """(directions, vocabulary): each direction's direct effect on the logits, skipping later blocks."""
