"""Images that use only a few of their levels, as black-and-white files use 0 and 255."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fewbits.density.heads import Categorical, Conditional
from fewbits.runtime.threads import blocks

UNSEEN_MASS = 1e-7  # shared by the other levels, so that any image has a score
BLOCK_VALUES = 2**20


def find_palette(arrays: Sequence[np.ndarray], most: int) -> list[int]:
    """The levels in these arrays of flat images, in order. Empty if there are more than `most`."""
    levels: set[int] = set()
    for rows in arrays:
        for block in blocks(len(rows), max(1, BLOCK_VALUES // rows.shape[1])):
            levels.update(map(int, np.unique(rows[block])))
            if len(levels) > most:
                return []
    return sorted(levels)


class Palette(Categorical):
    """A logit for each level of a palette."""

    places: Tensor  # (levels,): each one's place in the palette, or −1

    def __init__(self, width: int, channels: int, n_values: int, palette: Sequence[int]) -> None:
        super().__init__(width, channels, len(palette))
        self.palette, self.top = list(palette), max(1, *palette)
        self.log_seen, self.log_unseen = math.log1p(-UNSEEN_MASS), math.log(UNSEEN_MASS / (n_values - len(palette)))
        places = torch.full((n_values,), -1)
        places[self.palette] = torch.arange(len(palette))
        self.register_buffer("places", places, persistent=False)

    def _log_masses(self, hidden: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        return self._logits(hidden, earlier).log_softmax(-1) + self.log_seen

    def surprise(self, hidden: Tensor, guess: Tensor, values: Tensor) -> Tensor:
        channels, places = values.unbind(-1), self.places[values]
        log_masses = torch.stack([self._log_masses(hidden, channels[:c]) for c in range(self.channels)], -2)
        if_seen = log_masses.gather(-1, places.clamp(min=0)[..., None])[..., 0]
        return -torch.where(places >= 0, if_seen, self.log_unseen)

    def conditional(self, features: Tensor, guess: Tensor) -> Conditional:
        hidden = self.hidden(features)

        def logits(earlier: Sequence[Tensor]) -> np.ndarray:
            result = np.full((len(hidden), len(self.places)), self.log_unseen)
            result[:, self.palette] = self._log_masses(hidden, earlier).cpu().numpy()
            return result

        return logits
