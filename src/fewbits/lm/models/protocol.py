"""All that fewbits asks of a language model: one call, which reads and edits sites."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fewbits.lm.models.sites import EMBEDDING, FINAL, Site
from fewbits.lm.models.tokenizers import Tokenizer
from fewbits.runtime.memory import gpu_memory

Edit = Callable[[Tensor], Tensor]
PROBE_TOKENS = 11, 23, 37, 51


@dataclass
class Pass:
    """Activations are (windows, positions, width), as edited; logits are (windows, positions, vocabulary)."""

    activations: dict[Site, Tensor] = field(default_factory=dict)
    logits: Tensor = field(default_factory=lambda: torch.empty(0))


class _AllRead(Exception):
    """Ends a forward pass at the last site that is read."""


class LanguageModel(ABC):
    name: str
    n_layers: int
    max_context: int | None
    device: torch.device
    dtype: torch.dtype
    tokenizer: Tokenizer

    @property
    def start_token(self) -> int:
        return self.tokenizer.start_token

    @property
    @abstractmethod
    def unembedding(self) -> Tensor:
        """(vocabulary, width): what multiplies the final site."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Differs whenever the activations could, but not with the device or the libraries' versions."""

    @abstractmethod
    def _forward(self, ids: Tensor, visits: Mapping[Site, Edit], cache: list | None, first_layer: int) -> Tensor:
        """The logits, with each site's values replaced by visit(values). Blocks before `first_layer` do nothing."""

    @gpu_memory("running the language model", "Lower context or n_components, or set dtype to bfloat16.")
    def run(
        self,
        ids: Tensor,
        read: Collection[Site] = (),
        edits: Mapping[Site, Edit] | None = None,
        grad: bool = False,
        *,
        logits: bool = False,
        cache: list | None = None,
        first_layer: int = 0,
    ) -> Pass:
        """Run on `ids` (windows, positions), padded on the right. Values come and go in float32, on the device.

        The pass stops after the last site that is read. It goes on to the logits if none is, or with `logits`.
        `cache`, at first an empty list, lets a call go on from the positions of the calls before it.
        `first_layer` skips the blocks before it, for an edit that replaces their output; see `can_skip`.
        """
        result, edits, wanted = Pass(), edits or {}, set(read)

        def visit_at(site: Site) -> Edit:
            def visit(values: Tensor) -> Tensor:
                values = edits[site](values) if site in edits else values
                if site in wanted:
                    result.activations[site] = values
                    if len(result.activations) == len(wanted) and not logits:
                        raise _AllRead
                return values

            return visit

        visits = {site: visit_at(site) for site in wanted | edits.keys()}
        with suppress(_AllRead), torch.set_grad_enabled(grad):
            result.logits = self._forward(ids, visits, cache, first_layer)
        return result

    def many_batches(self, n_tokens: int = 0) -> AbstractContextManager[None]:
        """A block of passes in which no weight changes. If they edit nothing, `n_tokens` says about how many."""
        return nullcontext()

    def head(self, final: Tensor) -> Tensor:
        """The logits of rows of the final site, with whatever scaling or capping the model adds."""
        ids = torch.full((len(final), 1), self.start_token)
        edits = {FINAL: lambda _: final[:, None]}
        return self.run(ids, edits=edits, grad=final.requires_grad, first_layer=self.n_layers).logits[:, 0]

    def can_skip(self, first_layer: int) -> bool:
        """Whether the stream alone carries a pass on from there. It does not where blocks share keys, or see tokens."""
        site = self.stream_before(first_layer)
        whole = self.run(self.probe(), [site, FINAL]).activations
        try:
            rest = self.run(self.probe().flip(1), [FINAL], {site: lambda _: whole[site]}, first_layer=first_layer)
        except (KeyError, IndexError, TypeError, AttributeError):  # a block looked for what a skipped one leaves
            return False
        return torch.allclose(rest.activations[FINAL], whole[FINAL], rtol=1e-4, atol=1e-5)

    def probe(self) -> Tensor:
        return torch.tensor([[self.start_token, *PROBE_TOKENS]])

    def sketch(self, site: Site) -> list[float]:
        """A few numbers that tell models apart, and that rounding and library versions barely move."""
        return self.run(self.probe(), [site]).activations[site][0, 1:, :4].flatten().tolist()

    def width(self, site: Site) -> int:
        return self.run(self.probe(), [site]).activations[site].shape[-1]

    @staticmethod
    def stream_before(layer: int) -> Site:
        return Site(layer - 1, "residual") if layer else EMBEDDING
