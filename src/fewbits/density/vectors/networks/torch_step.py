"""The step of `kernels.layers.adam` in PyTorch, for any device."""

from typing import Any

import numpy as np
import torch

from fewbits.kernels.layers import BETA1, BETA2, Update
from fewbits.training import ranks
from fewbits.training.devices import to_device, torch_device
from fewbits.training.loop import State


class DeviceWeights:
    def __init__(self, network: Any, states: State, device: str) -> None:
        self.network, self.device = network, torch_device(device)
        self.states = {name: self._like(states[name][:, :, : m.columns]) for name, m in network.matrices.items()}
        self.masks = {name: self._like(matrix.mask()) for name, matrix in network.matrices.items()}
        self.generator = torch.Generator(self.device)

    def _like(self, array: np.ndarray) -> torch.Tensor:
        return to_device(array, self.device)

    def copy_to(self, states: State) -> None:
        for name, state in self.states.items():
            states[name][:, :, : state.shape[2]] = state.cpu().numpy()

    def learn(self, values: np.ndarray, dropout: float, seed: int, updates: dict[str, Update]) -> torch.Tensor:
        own, share = ranks.share_of(len(values))

        def drop(units: torch.Tensor) -> torch.Tensor:
            kept = (
                torch.rand((len(values), units.shape[-1]), generator=self.generator, device=self.device)[own] >= dropout
            )
            return units * (kept if units.ndim == 2 else kept[:, None]) / (1 - dropout)

        self.generator.manual_seed(seed)
        weights = {name: state[0].detach().requires_grad_() for name, state in self.states.items()}
        with torch.enable_grad():
            loss = self.network.loss(weights, values, own, drop, seed, self._like) * share
        loss, *gradients = ranks.all_reduce(loss.detach(), *torch.autograd.grad(loss, list(weights.values())))
        for name, gradient in zip(weights, gradients):
            (weight, average, mean, square), update = self.states[name], updates[name]
            mean.lerp_(gradient, 1 - BETA1)
            square.lerp_(gradient.square(), 1 - BETA2)
            weight.addcdiv_(mean, square.sqrt() + update.epsilon, value=-update.rate)
            weight.sub_(weight.clamp(-update.shrink, update.shrink)).mul_(self.masks[name])
            average.lerp_(weight, update.averaging)
        return loss
