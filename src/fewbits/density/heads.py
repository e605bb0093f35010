"""Output distributions: from a pixel's features to the probabilities of its channels, each given the ones before.

Tables share `log_logistic_bin`. The heads of the compiled networks are in `kernels.heads`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, logsigmoid

from fewbits.kernels.heads import logistic_bins
from fewbits.training.products import Linear

COMPONENTS = 5
FIRST_COUPLING = 0.9  # at first each channel's error follows that of the channel just before it
MIN_LOG_WIDTH = -15  # below this, log(1 − e^−width) is log(width) to float32's precision
Conditional = Callable[[Sequence[Tensor]], np.ndarray]  # from a pixel's values so far to its next channel's logits


def log_logistic_bin(
    centre: Tensor, log_width: Tensor, has_lower: Tensor | bool = True, has_upper: Tensor | bool = True
) -> Tensor:
    """The log of a standard logistic's mass in a bin. A bin with no lower or no upper edge takes that whole tail.

    Between edges a and b it is σ(b) − σ(a) = σ(b)·σ(−a)·(1 − e^(a − b)), which keeps its precision far out.
    """
    clamped = log_width.clamp(min=MIN_LOG_WIDTH)
    width = clamped.exp()
    below_upper = logsigmoid(centre.add(width, alpha=0.5))
    above_lower = logsigmoid(-centre.sub(width, alpha=0.5))
    between = (-(-width).expm1()).log() + (log_width - clamped)
    if has_lower is True and has_upper is True:
        return below_upper + above_lower + between
    return below_upper * has_upper + above_lower * has_lower + between * (has_lower & has_upper)


class Head(nn.Module):
    def __init__(self, width: int, channels: int, n_values: int, n_outputs: int) -> None:
        super().__init__()
        self.channels, self.n_values = channels, n_values
        self.top = max(1, n_values - 1)
        self.hidden = Linear(width, 2 * width)
        self.out = nn.Linear(2 * width, n_outputs)
        nn.init.zeros_(self.out.weight)

    def levels(self, values: Tensor) -> Tensor:
        """Values on a scale from 0 to 1."""
        return values / self.top

    def surprise(self, hidden: Tensor, guess: Tensor, values: Tensor) -> Tensor:
        """−log p of values (..., channels), from the output of the layer `hidden`."""
        raise NotImplementedError

    def conditional(self, features: Tensor, guess: Tensor) -> Conditional:
        """For one pixel of each image. It is called once for each channel, in order."""
        raise NotImplementedError


class Categorical(Head):
    """A logit for every value."""

    def __init__(self, width: int, channels: int, n_values: int) -> None:
        super().__init__(width, channels, n_values, channels * n_values)
        self.earlier = nn.Parameter(torch.randn(channels - 1, 2 * width))

    def _logits(self, hidden: Tensor, earlier: Sequence[Tensor]) -> Tensor:
        for channel, values in enumerate(earlier):
            hidden = hidden + self.levels(values)[..., None] * self.earlier[channel]
        outputs = slice(len(earlier) * self.n_values, (len(earlier) + 1) * self.n_values)
        return linear(hidden.relu(), self.out.weight[outputs], self.out.bias[outputs])

    def surprise(self, hidden: Tensor, guess: Tensor, values: Tensor) -> Tensor:
        hidden = hidden.flatten(0, -2)
        channels = values.flatten(0, -2).unbind(-1)
        losses = [
            cross_entropy(self._logits(hidden, channels[:c]), channels[c], reduction="none")
            for c in range(self.channels)
        ]
        return torch.stack(losses, -1).view(values.shape)

    def conditional(self, features: Tensor, guess: Tensor) -> Conditional:
        hidden = self.hidden(features)
        return lambda earlier: self._logits(hidden, earlier).cpu().double().numpy()


class Components(NamedTuple):
    log_weights: Tensor  # (components, pixels)
    means: Tensor  # (channels, components, pixels)
    log_slopes: Tensor  # likewise; a slope is one over a scale
    couplings: Tensor  # (pairs of channels, components, pixels)


class LogisticMixture(Head):
    """A discretised mixture of logistics (Salimans et al. 2017). The first and last bins take the tails.

    A component's mean in a later channel moves with its errors in the earlier ones.
    """

    def __init__(self, width: int, channels: int, n_values: int) -> None:
        self.sizes = [1, channels, channels, math.comb(channels, 2)]
        super().__init__(width, channels, n_values, COMPONENTS * sum(self.sizes))

    def _components(self, hidden: Tensor, guess: Tensor) -> Components:
        hidden = hidden.flatten(0, -2).relu()
        outputs = torch.addmm(self.out.bias[:, None], self.out.weight, hidden.T).unflatten(0, (-1, COMPONENTS))
        logits, offsets, log_slopes, couplings = outputs.split(self.sizes)
        coarseness = min(0, math.log(self.n_values / 256))
        first_log_slopes = torch.linspace(2.5 + coarseness, 5 + coarseness, COMPONENTS, device=outputs.device)
        means = guess.flatten(0, -2).T[:, None] + offsets / min(8, self.top)
        log_slopes = (log_slopes + first_log_slopes[:, None]).clamp(-5, 9)
        return Components(logits[0].log_softmax(0), means, log_slopes, couplings)

    def _means(self, components: Components, earlier: Sequence[Tensor]) -> Tensor:
        """Of the channel after the `earlier` ones."""
        channel = len(earlier)
        means = components.means[channel]
        for before, values in enumerate(earlier):
            coupling = components.couplings[math.comb(channel, 2) + before]
            if before == channel - 1:
                coupling = coupling + FIRST_COUPLING
            means = means.addcmul(coupling, self.levels(values) - components.means[before])
        return means

    def _log_masses(self, values: Tensor, means: Tensor, log_slopes: Tensor) -> Tensor:
        centres = (self.levels(values) - means) * log_slopes.exp()
        return log_logistic_bin(centres, log_slopes - math.log(self.top), values > 0, values < self.n_values - 1)

    def surprise(self, hidden: Tensor, guess: Tensor, values: Tensor) -> Tensor:
        components = self._components(hidden, guess)
        channels = values.flatten(0, -2).T.contiguous().unbind()
        log_joint = components.log_weights
        log_prefixes = [log_joint.new_zeros(log_joint.shape[1])]
        for c in range(self.channels):
            means = self._means(components, channels[:c])
            log_joint = log_joint + self._log_masses(channels[c], means, components.log_slopes[c])
            log_prefixes.append(log_joint.logsumexp(0))
        return -torch.stack(log_prefixes, -1).diff().view(values.shape)

    def conditional(self, features: Tensor, guess: Tensor) -> Conditional:
        components = self._components(self.hidden(features), guess)
        log_joint, means = components.log_weights, components.means[0]
        slopes = (components.log_slopes.exp() / self.top).cpu().numpy()

        def logits(earlier: Sequence[Tensor]) -> np.ndarray:
            nonlocal log_joint, means
            channel = len(earlier)
            if channel:
                log_joint = log_joint + self._log_masses(earlier[-1], means, components.log_slopes[channel - 1])
                means = self._means(components, earlier)
            posterior = log_joint.softmax(0).cpu().numpy()
            return np.log(logistic_bins(posterior, means.cpu().numpy() * self.top, slopes[channel], self.n_values))

        return logits


HEADS = {"categorical": Categorical, "logistic": LogisticMixture}
