"""Adam with an L1 penalty, a running average of the weights, and early stopping."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fewbits.errors import InputError
from fewbits.kernels.layers import BETA1, BETA2, Update
from fewbits.training.loop import State

WARM_UP_STEPS = 20
DECAY_SHARE = 0.4  # of a limited run, at its end
LEAST_ERROR = 0.07  # in rows; without it the penalty would vanish as a rare value is memorised
AVERAGED_SHARE = 0.1  # of the steps so far
PATIENT_STEPS, PATIENT_SHARE, LEAST_GAIN = 150, 0.1, 3e-4
CUT, CUTS = 0.3, 2  # the rate falls on each plateau, and training ends on the one after the last cut


@dataclass(frozen=True)
class Recipe:
    n_rows: int
    batch_size: int
    learning_rate: float
    l1: float
    dropout: float = 0.0

    def update(self, step: int, share: float, is_bias: bool) -> Update:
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
        self.best, self.steps, self.waiting_since, self.cuts, self.least, self.to_beat = (
            weights,
            0,
            0,
            0,
            np.inf,
            np.inf,
        )
        if state is not None:
            for name, held in self.states.items():
                held[:], self.best[name] = state[name], state[f"best {name}"]
            self.steps, self.waiting_since, self.cuts = state["counts"].tolist()
            self.least, self.to_beat = state["losses"].tolist()
        self.on_device = None
        if device != "cpu":
            from fewbits.training.autograd import DeviceWeights

            self.on_device = DeviceWeights(network, self.states, device)

    def _on_host(self) -> State:
        if self.on_device:
            self.on_device.copy_to(self.states)
        return self.states

    def state(self) -> State:
        counts, losses = np.array([self.steps, self.waiting_since, self.cuts]), np.array([self.least, self.to_beat])
        return self._on_host() | {f"best {k}": v for k, v in self.best.items()} | {"counts": counts, "losses": losses}

    def step(self, batch: np.ndarray, done: float) -> dict[str, Any]:
        self.steps += 1
        share = min(1, self.steps / WARM_UP_STEPS) * min(CUT**self.cuts, (1 - done) / DECAY_SHARE)
        kinds = {is_bias: self.recipe.update(self.steps, share, is_bias) for is_bias in (False, True)}
        updates = {name: kinds[matrix.is_bias] for name, matrix in self.network.matrices.items()}
        seed = (self.seed + self.steps * 2654435761) % 2**32
        task = self.read(batch), float(self.recipe.dropout), seed, updates
        loss = self.on_device.learn(*task) if self.on_device else self.network.learn(self.states, *task)
        return {"loss": loss / len(batch)}

    def review(self) -> tuple[dict[str, float], bool]:
        averages = {name: state[1] for name, state in self._on_host().items()}
        loss = self.validate(averages)
        if not np.isfinite(loss):
            raise InputError("training overflowed. Lower learning_rate.")
        if loss < self.least:
            self.least = loss
            self.best = {name: averages[name][:, : m.columns].copy() for name, m in self.network.matrices.items()}
        if loss < self.to_beat:
            self.to_beat, self.waiting_since = loss - LEAST_GAIN * (loss + 1), self.steps
        elif self.steps - self.waiting_since >= max(PATIENT_STEPS, PATIENT_SHARE * self.steps):
            self.cuts, self.waiting_since = self.cuts + 1, self.steps
        return {"valid_loss": loss}, self.cuts > CUTS
