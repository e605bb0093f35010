"""The learning rate's schedule, and early stopping."""

from dataclasses import astuple, dataclass

import numpy as np

from fewbits.runtime.errors import InputError
from fewbits.training import ranks

WARM_UP_STEPS = 20
PATIENCE_STEPS, PATIENCE_SHARE = 150, 0.1  # a plateau lasts this many steps, or this share of them all if that is more
MIN_IMPROVEMENT = 3e-4
PLATEAU_FACTOR, MAX_PLATEAUS = 0.3, 2  # the rate falls on each plateau, and training ends on the one after the last


@dataclass
class Schedule:
    """Warm-up, a constant rate that falls on plateaus, and a linear decay over the last `decay_share` of the run."""

    decay_share: float
    steps: float = 0
    last_improvement: float = 0
    plateaus: float = 0
    best_loss: float = np.inf
    loss_to_beat: float = np.inf

    def advance(self, progress: float) -> float:
        """Count a step, and return its share of the peak rate."""
        self.steps += 1
        warm_up = min(1, self.steps / WARM_UP_STEPS)
        decay = (1 - progress) / self.decay_share
        return warm_up * min(PLATEAU_FACTOR**self.plateaus, decay)

    def step_seed(self, seed: int) -> int:
        return (seed + int(self.steps) * 2654435761) % 2**32

    def is_best(self, loss: float) -> bool:
        """Take note of a validation loss."""
        loss = ranks.broadcast(loss)  # every rank must decide alike
        if not np.isfinite(loss):
            raise InputError("training overflowed. Lower learning_rate.")
        patience = max(PATIENCE_STEPS, PATIENCE_SHARE * self.steps)
        if loss < self.loss_to_beat:
            self.loss_to_beat = loss - MIN_IMPROVEMENT * (loss + 1)
            self.last_improvement = self.steps
        elif self.steps - self.last_improvement >= patience:
            self.plateaus += 1
            self.last_improvement = self.steps
        self.best_loss = min(self.best_loss, loss)
        return loss == self.best_loss

    @property
    def finished(self) -> bool:
        return self.plateaus > MAX_PLATEAUS

    def as_array(self) -> np.ndarray:
        return np.array(astuple(self), float)
