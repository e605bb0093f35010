"""A network's training step in PyTorch, for other devices and for several ranks."""

import numpy as np
import torch
from torch import Tensor

from fewbits.density.vectors.networks.base import Network, Step, TorchContext
from fewbits.kernels.layers import BETA1, BETA2
from fewbits.training import ranks
from fewbits.training.adam import adam_step
from fewbits.training.devices import to_device, torch_device
from fewbits.training.loop import State

UNCORRECTED_STEP = 10**6  # so late that Adam's bias correction is 1, since an `Update` has made it already


class DeviceWeights:
    def __init__(self, network: Network, states: State, device: str) -> None:
        self.network = network
        self.device = torch_device(device)
        matrices = network.matrices.items()
        self.states = {name: self._tensor(states[name][:, :, : matrix.n_columns]) for name, matrix in matrices}
        self.masks = {name: self._tensor(matrix.mask()) for name, matrix in matrices}
        self.generator = torch.Generator(self.device)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(np.ascontiguousarray(array), self.device)

    def copy_to(self, states: State) -> None:
        for name, state in self.states.items():
            states[name][:, :, : state.shape[2]] = state.cpu().numpy()

    def train_step(self, step: Step) -> Tensor:
        """`Network.train_step`."""
        rows, share = ranks.share_of(len(step.values))

        def dropout(units: Tensor) -> Tensor:
            """Every rank draws the whole batch's mask, so that the result does not depend on their number."""
            noise = torch.rand((len(step.values), units.shape[-1]), generator=self.generator, device=self.device)
            kept = noise[rows] >= step.dropout
            return units * (kept if units.ndim == 2 else kept[:, None]) / (1 - step.dropout)

        self.generator.manual_seed(step.seed)
        weights = {name: state[0].detach().requires_grad_() for name, state in self.states.items()}
        with torch.enable_grad():
            loss = self.network.torch_loss(weights, step, TorchContext(rows, self._tensor, dropout)) * share
        loss, *gradients = ranks.all_reduce(loss.detach(), *torch.autograd.grad(loss, list(weights.values())))
        for name, gradient in zip(weights, gradients):
            update = step.bias_update if self.network.matrices[name].is_bias else step.weight_update
            weight, average, moments = self.states[name][0], self.states[name][1], self.states[name][2:]
            adam_step([weight], [gradient], [moments], UNCORRECTED_STEP, update.rate, (BETA1, BETA2), update.epsilon)
            weight.sub_(weight.clamp(-update.shrink, update.shrink))
            weight.mul_(self.masks[name])
            average.lerp_(weight, update.averaging)
        return loss
