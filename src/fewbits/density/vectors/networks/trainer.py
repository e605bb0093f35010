"""Adam with an L1 penalty, a running average of the weights, and early stopping."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fewbits.kernels.layers import BETA1, BETA2, Update
from fewbits.training import ranks
from fewbits.training.loop import State
from fewbits.training.schedule import Schedule

DECAY_SHARE = 0.4  # of a limited run, at its end
LEAST_ERROR = 0.07  # in rows; without it the penalty would vanish as a rare value is memorised
AVERAGED_SHARE = 0.1  # of the steps so far


@dataclass(frozen=True)
class Recipe:
    n_rows: int
    batch_size: int
    learning_rate: float
    l1: float
    dropout: float = 0.0

    def update(self, step: float, share: float, is_bias: bool) -> Update:
        """Adam divides a gradient by its spread. So a steady pull on each weight is a lasso penalty of `l1` standard
        errors of that weight's gradient, whatever the data's size and however rare the input.
        """
        rate, noise = self.learning_rate * share, np.sqrt(min(1, self.batch_size / self.n_rows)) * (not is_bias)
        corrected = rate * np.sqrt(1 - BETA2**step) / (1 - BETA1**step)
        epsilon = 1e-6 + LEAST_ERROR * noise * np.sqrt(1 - BETA2**step)
        averaging = 1 / (1 + AVERAGED_SHARE * (step - 1))
        return Update(corrected, rate * self.l1 * noise, epsilon, averaging)


class AveragedAdam:
    """Trains a `density.network.Network`. `best` is the average that did best on the validation rows."""

    def __init__(
        self,
        network: Any,
        weights: State,
        read: Callable[[np.ndarray], np.ndarray],
        validate: Callable[[State], float],
        recipe: Recipe,
        device: str,
        seed: int,
        state: State | None,
    ) -> None:
        self.network, self.read, self.validate, self.recipe, self.seed = network, read, validate, recipe, seed
        self.states = {name: matrix.stored(weights[name], 4) for name, matrix in network.matrices.items()}
        self.best, self.schedule = weights, Schedule(DECAY_SHARE)
        if state is not None:
            self.schedule = Schedule(*state["schedule"].tolist())
            for name, held in self.states.items():
                held[:], self.best[name] = state[name], state[f"best {name}"]
        self.on_device = None
        if device != "cpu" or ranks.size > 1:  # the kernels never hold a gradient to exchange
            from fewbits.density.vectors.networks.torch_step import DeviceWeights

            self.on_device = DeviceWeights(network, self.states, device)

    def _on_host(self) -> State:
        if self.on_device:
            self.on_device.copy_to(self.states)
        return self.states

    def state(self) -> State:
        best = {f"best {name}": weights for name, weights in self.best.items()}
        return self._on_host() | best | {"schedule": self.schedule.as_array()}

    def step(self, batch: np.ndarray, done: float) -> dict[str, Any]:
        share = self.schedule.advance(done)
        kinds = {is_bias: self.recipe.update(self.schedule.steps, share, is_bias) for is_bias in (False, True)}
        updates = {name: kinds[matrix.is_bias] for name, matrix in self.network.matrices.items()}
        task = self.read(batch), float(self.recipe.dropout), self.schedule.step_seed(self.seed), updates
        loss = self.on_device.learn(*task) if self.on_device else self.network.learn(self.states, *task)
        return {"loss": loss / len(batch)}

    def review(self) -> tuple[dict[str, float], bool]:
        averages = {name: state[1] for name, state in self._on_host().items()}
        if self.schedule.is_best(loss := self.validate(averages)):
            self.best = {name: averages[name][:, : m.columns].copy() for name, m in self.network.matrices.items()}
        return {"valid_loss": loss}, self.schedule.finished
