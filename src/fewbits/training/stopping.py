"""The learning rate's course, and early stopping."""

from dataclasses import astuple, dataclass

import numpy as np

from fewbits.runtime.errors import InputError
from fewbits.training import ranks

WARM_UP_STEPS = 20
PATIENT_STEPS, PATIENT_SHARE, LEAST_GAIN = 150, 0.1, 3e-4
CUT, CUTS = 0.3, 2  # the rate falls on each plateau, and training ends on the one after the last cut


@dataclass
class Schedule:
    decay_share: float  # of the run, at its end
    steps: float = 0
    waiting_since: float = 0
    cuts: float = 0
    least: float = np.inf
    to_beat: float = np.inf

    def advance(self, done: float) -> float:
        """Count a step, and return its share of the peak rate."""
        self.steps += 1
        return min(1, self.steps / WARM_UP_STEPS) * min(CUT**self.cuts, (1 - done) / self.decay_share)

    def seed(self, seed: int) -> int:
        """This step's own."""
        return (seed + int(self.steps) * 2654435761) % 2**32

    def is_best(self, loss: float) -> bool:
        """Take note of a validation loss."""
        if not np.isfinite(loss := ranks.broadcast(loss)):  # every rank must decide alike
            raise InputError("training overflowed. Lower learning_rate.")
        if loss < self.to_beat:
            self.to_beat, self.waiting_since = loss - LEAST_GAIN * (loss + 1), self.steps
        elif self.steps - self.waiting_since >= max(PATIENT_STEPS, PATIENT_SHARE * self.steps):
            self.cuts, self.waiting_since = self.cuts + 1, self.steps
        self.least = min(self.least, loss)
        return loss == self.least

    @property
    def finished(self) -> bool:
        return self.cuts > CUTS

    def stored(self) -> np.ndarray:
        return np.array(astuple(self), float)
