"""From a pixel's features to the probabilities of its channels, each given the ones before."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.special import log_expit
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, logsigmoid

from fewbits.kernels.heads import logistic_bins

COMPONENTS = 5
Conditional = Callable[[list[np.ndarray]], np.ndarray]  # from a pixel's values so far to the logits of its next channel


class Head(nn.Module):
    def __init__(self, width: int, channels: int, n_values: int, n_outputs: int) -> None:
        super().__init__()
        self.channels, self.n_values = channels, n_values
        self.hidden, self.out = nn.Linear(width, 2 * width), nn.Linear(2 * width, n_outputs)
        nn.init.zeros_(self.out.weight)

    def levels(self, values: Any) -> Any:
        """Values on a scale from 0 to 1."""
        return values / max(1, self.n_values - 1)


class Categorical(Head):
    """A logit for every value."""

    def __init__(self, width: int, channels: int, n_values: int) -> None:
        super().__init__(width, channels, n_values, channels * n_values)
        self.earlier = nn.Parameter(torch.randn(channels - 1, 2 * width))

    def _logits(self, hidden: Tensor, known: list[Tensor]) -> Tensor:
        for channel, values in enumerate(known):
            hidden = hidden + self.levels(values)[..., None] * self.earlier[channel]
        own = slice(len(known) * self.n_values, (len(known) + 1) * self.n_values)
        return nn.functional.linear(hidden.relu(), self.out.weight[own], self.out.bias[own])

    def surprise(self, features: Tensor, guess: Tensor, values: Tensor) -> Tensor:
        hidden, known = self.hidden(features.flatten(0, -2)), list(values.flatten(0, -2).unbind(-1))
        found = [
            cross_entropy(self._logits(hidden, known[:c]), known[c], reduction="none") for c in range(self.channels)
        ]
        return torch.stack(found, -1).view(values.shape)

    def conditional(self, features: Tensor, guess: Tensor) -> Conditional:
        hidden = self.hidden(features)
        return lambda known: self._logits(hidden, [hidden.new_tensor(own) for own in known]).cpu().double().numpy()


class LogisticMixture(Head):
    """Logistic curves, cut into a bin for each value (Salimans et al. 2017). The first and last bins take the tails.

    A component's mean in a later channel moves with its errors in the earlier ones.
    """

    def __init__(self, width: int, channels: int, n_values: int) -> None:
        self.sizes = [1, channels, channels, channels * (channels - 1) // 2]
        super().__init__(width, channels, n_values, COMPONENTS * sum(self.sizes))

    def _parameters_of(self, features: Tensor, guess: Tensor) -> tuple[Tensor, ...]:
        """Log weights, means, inverse scales and couplings, each as (its size, components, pixels)."""
        hidden = self.hidden(features.flatten(0, -2)).relu()
        found = torch.addmm(self.out.bias[:, None], self.out.weight, hidden.T).unflatten(0, (-1, COMPONENTS))
        weights, means, scales, couplings = found.split(self.sizes)
        shift = min(0, math.log(self.n_values / 256))
        first_scales = torch.linspace(2.5 + shift, 5 + shift, COMPONENTS, device=found.device)[:, None]
        means = guess.flatten(0, -2).T[:, None] + means / min(8, self.n_values - 1)
        return weights[0].log_softmax(0), means, (scales + first_scales).clamp(-5, 9).exp(), couplings

    def _mean(self, means: Any, couplings: Any, known: list) -> Any:
        channel = len(known)
        mean = means[channel]
        for earlier, values in enumerate(known):  # at first each follows the channel just before it
            coupling = couplings[channel * (channel - 1) // 2 + earlier] + 0.9 * (earlier == channel - 1)
            mean = mean + coupling * (self.levels(values) - means[earlier])
        return mean

    def _log_bins(self, mean: Any, sharpness: Any, values: Any) -> Any:
        """σ(b) − σ(a) = σ(b)·σ(−a)·(1 − e^(a − b)), which keeps its precision far out in the tails."""
        library, log_sigmoid = (torch, logsigmoid) if torch.is_tensor(mean) else (np, log_expit)
        centre, half = (self.levels(values) - mean) * sharpness, sharpness * (0.5 / max(1, self.n_values - 1))
        has_upper, has_lower = values < self.n_values - 1, values > 0
        both = library.log(-library.expm1(-2 * half)) * (has_upper & has_lower)
        return log_sigmoid(centre + half) * has_upper + log_sigmoid(half - centre) * has_lower + both

    def surprise(self, features: Tensor, guess: Tensor, values: Tensor) -> Tensor:
        joint, means, sharpness, couplings = self._parameters_of(features, guess)
        known, so_far = list(values.flatten(0, -2).T.contiguous()), [joint.new_zeros(joint.shape[1])]
        for c in range(self.channels):
            joint = joint + self._log_bins(self._mean(means, couplings, known[:c]), sharpness[c], known[c])
            so_far.append(joint.logsumexp(0))
        return -torch.stack(so_far, -1).diff().view(values.shape)

    def conditional(self, features: Tensor, guess: Tensor) -> Conditional:
        joint, means, sharpness, couplings = (own.cpu().numpy() for own in self._parameters_of(features, guess))
        top = self.n_values - 1

        def logits(known: list[np.ndarray]) -> np.ndarray:
            if known:  # the posterior of the components, given the channel before
                mean = self._mean(means, couplings, known[:-1])
                joint[:] += self._log_bins(mean, sharpness[len(known) - 1], known[-1])
            shares = np.exp(joint - joint.max(0))
            mean = np.asarray(self._mean(means, couplings, known) * top, np.float64)
            return np.log(logistic_bins(shares / shares.sum(0), mean, sharpness[len(known)] / top, self.n_values))

        return logits


HEADS = {"categorical": Categorical, "logistic": LogisticMixture}
