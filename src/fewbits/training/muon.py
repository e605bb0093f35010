"""Training a PyTorch module: Muon for its hidden matrices (Jordan et al. 2024), and Adam for the rest.

PyTorch's own Muon works in bfloat16, which is several times slower than float32 on most CPUs.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewbits.training import ranks
from fewbits.training.loop import State
from fewbits.training.products import linear
from fewbits.training.stopping import Schedule

MOMENTUM, BETA1, BETA2 = 0.93, 0.9, 0.98
ADAM_SHARE = 0.2  # of Muon's rate
DECAY_SHARE = 0.7
LONGEST_GRADIENT = 1.0


def _products(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.mT. Large matrices are quicker one at a time on a CPU."""
    return torch.stack(list(map(linear, a, b))) if a.is_cpu and a.shape[1] >= 128 else a @ b.mT


def orthogonalised(matrices: Tensor) -> Tensor:
    """A stack of matrices with their singular values brought near 1, by Newton–Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).contiguous()
    for _ in range(5):
        square = _products(x, x)
        mixing = _products(square, square).mul_(2.0315).sub_(square, alpha=4.775)
        x = _products(mixing, x.mT).add_(x, alpha=3.4445)
    return x.mT if tall else x


def arrays_of(network: nn.Module) -> State:
    return {name: weight.detach().cpu().numpy().copy() for name, weight in network.named_parameters()}


class Muon:
    """`network.by_adam` gives the names of the matrices to leave to Adam, with a factor for each one's rate."""

    def __init__(
        self,
        network: Any,
        loss: Callable[[np.ndarray, int], Tensor],
        validate: Callable[[], float],
        rate: float,
        decay: float,
        seed: int,
        state: State | None,
    ) -> None:
        self.network, self.loss, self.validate, self.rate, self.decay, self.seed = (
            network,
            loss,
            validate,
            rate,
            decay,
            seed,
        )
        self.weights: dict[str, Tensor] = dict(network.named_parameters())
        self.moments = {name: weight.new_zeros(2, *weight.shape) for name, weight in self.weights.items()}
        self.schedule, self.best = Schedule(DECAY_SHARE), arrays_of(network)
        self.alike: dict[Any, list[str]] = defaultdict(list)  # matrices of one shape are orthogonalised together
        for name, weight in self.weights.items():
            self.alike[weight.shape if weight.ndim > 1 and name not in network.by_adam else None].append(name)
        if state is not None:
            self.schedule = Schedule(*state["schedule"].tolist())
            for name, weight in self.weights.items():
                weight.data.copy_(torch.tensor(state[name]))
                self.moments[name].copy_(torch.tensor(state[f"moments {name}"]))
                self.best[name] = state[f"best {name}"]

    def state(self) -> State:
        moments = {f"moments {name}": own.cpu().numpy() for name, own in self.moments.items()}
        best = {f"best {name}": own for name, own in self.best.items()}
        return arrays_of(self.network) | moments | best | {"schedule": self.schedule.stored()}

    def step(self, batch: np.ndarray, done: float) -> dict[str, Any]:
        rate, seed = self.rate * self.schedule.advance(done), self.schedule.seed(self.seed)
        torch.manual_seed(seed + ranks.rank)
        self.network.train()
        with torch.enable_grad():
            loss = self.loss(batch, seed)
            found = torch.autograd.grad(loss, list(self.weights.values()), materialize_grads=True)
        loss, *found = ranks.all_reduce(loss.detach(), *found)  # type: ignore[assignment]
        clipping = (LONGEST_GRADIENT / nn.utils.get_total_norm(found)).clamp(max=1)
        gradients = {name: gradient * clipping for name, gradient in zip(self.weights, found)}
        with torch.no_grad():
            for shape, names in self.alike.items():
                (self._muon if shape else self._adam)(names, gradients, rate)
        return {"loss": loss}

    def _muon(self, names: list[str], gradients: dict[str, Tensor], rate: float) -> None:
        ahead = [gradients[n].lerp(self.moments[n][0].lerp_(gradients[n], 1 - MOMENTUM), MOMENTUM) for n in names]
        steps = orthogonalised(torch.stack(ahead).flatten(2))
        size = rate * max(1, steps.shape[1] / steps.shape[2]) ** 0.5
        for name, step in zip(names, steps):
            self.weights[name].mul_(1 - rate * self.decay).sub_(step.reshape(ahead[0].shape), alpha=size)

    def _adam(self, names: list[str], gradients: dict[str, Tensor], rate: float) -> None:
        rate *= ADAM_SHARE * (1 - BETA2**self.schedule.steps) ** 0.5 / (1 - BETA1**self.schedule.steps)
        for name in names:
            (mean, square), size = self.moments[name], rate * self.network.by_adam.get(name, 1)
            mean.lerp_(gradients[name], 1 - BETA1)
            square.lerp_(gradients[name].square().add_(1e-24), 1 - BETA2)
            self.weights[name].addcdiv_(mean, square.sqrt().add_(1e-9), value=-size)

    def review(self) -> tuple[dict[str, float], bool]:
        self.network.eval()
        if self.schedule.is_best(loss := self.validate()):
            self.best = arrays_of(self.network)
        return {"valid_loss": loss}, self.schedule.finished
