"""Adam with an L1 penalty, a running average of the weights, and early stopping."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from fewbits.density.vectors.networks.base import Network, Step
from fewbits.kernels.layers import BETA1, BETA2, Update
from fewbits.training import ranks
from fewbits.training.loop import State
from fewbits.training.schedule import Schedule
from fewbits.training.streams import Array

DECAY_SHARE = 0.4  # of a limited run, at its end
MIN_STANDARD_ERROR = 0.07  # in rows; without it the penalty would vanish as a rare value is memorised
AVERAGED_SHARE = 0.1  # of the steps so far


@dataclass(frozen=True)
class Recipe:
    n_rows: int
    batch_size: int
    learning_rate: float
    l1: float
    dropout: float = 0.0

    def update(self, step: float, rate_share: float, penalised: bool) -> Update:
        """Adam divides a gradient by its spread. So a steady shrinkage of each weight is a lasso penalty of `l1`
        standard errors of that weight's gradient, whatever the data's size and however rare the input.
        """
        rate = self.learning_rate * rate_share
        standard_error = np.sqrt(min(1, self.batch_size / self.n_rows)) if penalised else 0.0
        square_correction = np.sqrt(1 - BETA2**step)
        return Update(
            rate=rate * square_correction / (1 - BETA1**step),
            shrink=rate * self.l1 * standard_error,
            epsilon=1e-6 + MIN_STANDARD_ERROR * standard_error * square_correction,
            averaging=1 / (1 + AVERAGED_SHARE * (step - 1)),
        )


class Trainer:
    """A `loop.Learner`. `best` is the average of the weights that did best on the validation rows."""

    def __init__(
        self,
        network: Network,
        weights: State,
        read: Callable[[np.ndarray], np.ndarray],
        validate: Callable[[State], float],
        recipe: Recipe,
        device: str,
        seed: int,
        state: State | None,
    ) -> None:
        self.network, self.read, self.validate, self.recipe, self.seed = network, read, validate, recipe, seed
        self.states = {name: matrix.allocate(weights[name], 4) for name, matrix in network.matrices.items()}
        self.best = weights
        self.schedule = Schedule(DECAY_SHARE)
        if state is not None:
            self.schedule = Schedule(*state["schedule"].tolist())
            for name in self.states:
                self.states[name][:] = state[name]
                self.best[name] = state[f"best {name}"]
        self.on_device = None
        if device != "cpu" or ranks.size > 1:  # the kernels never hold a gradient to exchange
            from fewbits.density.vectors.networks.torch_step import DeviceWeights  # loads PyTorch

            self.on_device = DeviceWeights(network, self.states, device)

    def _host_states(self) -> State:
        if self.on_device:
            self.on_device.copy_to(self.states)
        return self.states

    def state(self) -> State:
        best = {f"best {name}": weights for name, weights in self.best.items()}
        return self._host_states() | best | {"schedule": self.schedule.as_array()}

    def step(self, batch: Array, done: float) -> dict[str, float]:
        rate_share = self.schedule.advance(done)
        step = Step(
            self.read(np.asarray(batch)),
            float(self.recipe.dropout),
            self.schedule.step_seed(self.seed),
            weight_update=self.recipe.update(self.schedule.steps, rate_share, penalised=True),
            bias_update=self.recipe.update(self.schedule.steps, rate_share, penalised=False),
        )
        loss = self.on_device.train_step(step) if self.on_device else self.network.train_step(self.states, step)
        return {"loss": cast(float, loss) / len(batch)}  # a tensor is summed on its device, without waiting for it

    def review(self) -> tuple[dict[str, float], bool]:
        averages = {name: state[1] for name, state in self._host_states().items()}
        loss = self.validate(averages)
        if self.schedule.is_best(loss):
            matrices = self.network.matrices.items()
            self.best = {name: averages[name][:, : matrix.n_columns].copy() for name, matrix in matrices}
        return {"valid_loss": loss}, self.schedule.finished
