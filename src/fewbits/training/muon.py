"""Training a PyTorch module: Muon for its hidden matrices (Jordan et al. 2024), and Adam for the rest.

`torch.optim.Muon` works in bfloat16, which is several times slower than float32 on most CPUs.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from fewbits.training import ranks
from fewbits.training.adam import adam_step
from fewbits.training.loop import State
from fewbits.training.products import linear
from fewbits.training.schedule import Schedule
from fewbits.training.seeding import seeded
from fewbits.training.streams import Array

MOMENTUM = 0.93
NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ = 5, (3.4445, -4.775, 2.0315)
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.98), 1e-9
ADAM_SHARE = 0.2  # of Muon's rate
DECAY_SHARE = 0.7
MAX_GRADIENT_NORM = 1.0


class MuonModule(nn.Module):
    """`adam_rates` names the matrices to leave to Adam, such as embeddings, with a factor for each one's rate."""

    adam_rates: ClassVar[Mapping[str, float]] = {}


def _products(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.mT. Large matrices are quicker one at a time on a CPU."""
    if a.is_cpu and a.shape[1] >= 128:
        return torch.stack(list(map(linear, a, b)))
    return a @ b.mT


def orthogonalised(matrices: Tensor) -> Tensor:
    """A stack of matrices with their singular values brought near 1, by X ← aX + (bXXᵀ + c(XXᵀ)²)X."""
    a, b, c = NEWTON_SCHULZ
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).contiguous()
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = _products(x, x)
        polynomial = _products(gram, gram).mul_(c).add_(gram, alpha=b)
        x = _products(polynomial, x.mT).add_(x, alpha=a)
    return x.mT if is_tall else x


def _copy_weights(network: nn.Module) -> State:
    return {name: weight.detach().cpu().numpy().copy() for name, weight in network.named_parameters()}


class MuonTrainer:
    """A `loop.Learner`. `best` holds the weights that did best on the validation items."""

    def __init__(
        self,
        network: MuonModule,
        loss: Callable[[np.ndarray, int], Tensor],
        validate: Callable[[], float],
        rate: float,
        weight_decay: float,
        seed: int,
        state: State | None,
    ) -> None:
        self.network, self.loss, self.validate = network, loss, validate
        self.rate, self.weight_decay, self.seed = rate, weight_decay, seed
        self.weights: dict[str, Tensor] = dict(network.named_parameters())
        self.device = next(network.parameters()).device
        self.moments = {name: weight.new_zeros(2, *weight.shape) for name, weight in self.weights.items()}
        self.schedule = Schedule(DECAY_SHARE)
        self.best = _copy_weights(network)

        # Matrices of one shape are orthogonalised together, and weights of one rate take Adam's step together.
        self.muon_groups: dict[torch.Size, list[str]] = defaultdict(list)
        self.adam_groups: dict[float, list[str]] = defaultdict(list)
        for name, weight in self.weights.items():
            if weight.ndim > 1 and name not in network.adam_rates:
                self.muon_groups[weight.shape].append(name)
            else:
                self.adam_groups[network.adam_rates.get(name, 1)].append(name)
        if state is not None:
            self._resume(state)

    def _resume(self, state: State) -> None:
        self.schedule = Schedule(*state["schedule"].tolist())
        for name, weight in self.weights.items():
            weight.data.copy_(torch.tensor(state[name]))
            self.moments[name].copy_(torch.tensor(state[f"moments {name}"]))
            self.best[name] = state[f"best {name}"]

    def state(self) -> State:
        moments = {f"moments {name}": pair.cpu().numpy() for name, pair in self.moments.items()}
        best = {f"best {name}": weight for name, weight in self.best.items()}
        return _copy_weights(self.network) | moments | best | {"schedule": self.schedule.as_array()}

    def step(self, batch: Array, done: float) -> dict[str, float]:
        rate = self.rate * self.schedule.advance(done)
        loss, gradients = self._clipped_gradients(np.asarray(batch))
        for names in self.muon_groups.values():
            self._muon_step(names, gradients, rate)
        for factor, names in self.adam_groups.items():
            adam_step(
                [self.weights[name] for name in names],
                [gradients[name] for name in names],
                [self.moments[name] for name in names],
                self.schedule.steps,
                rate * ADAM_SHARE * factor,
                ADAM_BETAS,
                ADAM_EPSILON,
            )
        return {"loss": cast(float, loss)}  # the loop sums it on its device, without waiting for it

    @torch.enable_grad()
    def _clipped_gradients(self, batch: np.ndarray) -> tuple[Tensor, dict[str, Tensor]]:
        seed = self.schedule.step_seed(self.seed)
        self.network.train()
        with seeded(seed + ranks.rank, self.device):
            local_loss = self.loss(batch, seed)
        local_gradients = torch.autograd.grad(local_loss, list(self.weights.values()), materialize_grads=True)
        loss, *gradients = ranks.all_reduce(local_loss.detach(), *local_gradients)
        scale = (MAX_GRADIENT_NORM / nn.utils.get_total_norm(gradients)).clamp(max=1)
        return loss, {name: gradient * scale for name, gradient in zip(self.weights, gradients)}

    @torch.no_grad()
    def _muon_step(self, names: list[str], gradients: dict[str, Tensor], rate: float) -> None:
        nesterov = []
        for name in names:
            momentum = self.moments[name][0].lerp_(gradients[name], 1 - MOMENTUM)
            nesterov.append(gradients[name].lerp(momentum, MOMENTUM))
        updates = orthogonalised(torch.stack(nesterov).flatten(2))
        aspect = max(1, updates.shape[1] / updates.shape[2])
        for name, update in zip(names, updates):
            weight = self.weights[name]
            weight.mul_(1 - rate * self.weight_decay)
            weight.sub_(update.reshape(weight.shape), alpha=rate * aspect**0.5)

    def review(self) -> tuple[dict[str, float], bool]:
        self.network.eval()
        loss = self.validate()
        if self.schedule.is_best(loss):
            self.best = _copy_weights(self.network)
        return {"valid_loss": loss}, self.schedule.finished
