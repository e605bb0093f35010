"""What any language model can do once it can run with an edit at a site."""

from contextlib import suppress
from typing import Any

import torch

from fewbits.lm.models.protocol import Edit, LanguageModel, Site


class _Reached(Exception):
    """Ends a forward pass at the site."""


class View(LanguageModel):
    def _forward(self, ids: torch.Tensor, site: Site, edit: Edit) -> Any:
        raise NotImplementedError

    def _written(self, neurons: torch.Tensor, layer: int) -> torch.Tensor:
        """What these MLP neurons add to the residual stream. The first row is zero."""
        raise NotImplementedError

    def sketch(self, site: Site) -> list[float]:
        values = self.activations(torch.tensor([[self.start_token, 11, 23, 37, 51]]), site)
        return values[0, 1:, :4].flatten().tolist()

    def activations(self, ids: torch.Tensor, site: Site) -> torch.Tensor:
        seen = []

        def stop(values: torch.Tensor) -> torch.Tensor:
            seen.append(values)
            raise _Reached

        with suppress(_Reached):
            self._forward(ids, site, stop)
        return seen[0]

    def unembed(self, directions: torch.Tensor, site: Site) -> torch.Tensor:
        # The zero direction measures the biases on the way, which are no effect of any feature.
        directions = torch.cat([torch.zeros_like(directions[:1]), directions])
        if site.name == "mlp":
            directions = self._written(directions, site.layer)
        ids = torch.full((len(directions), 1), self.start_token)
        logits = self.logits(ids, Site(self.n_layers - 1, "residual"), lambda _: directions[:, None])[:, 0]
        return logits[1:] - logits[0]
