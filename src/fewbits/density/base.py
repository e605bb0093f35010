"""What every density model has, whatever its items are."""

from dataclasses import KW_ONLY, field
from typing import Any

import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_is_fitted

from fewbits.estimator import Model, options
from fewbits.io.outputs import Location
from fewbits.training.loop import resumed_seed


@options
class Density(DensityMixin, Model):
    """`calibration_` holds the scores that p-values are read from.

    Parameters
    ----------
    random_state
        The seed.
    """

    _: KW_ONLY
    random_state: int | None = None
    calibration_: np.ndarray = field(init=False)

    @property
    def n_parameters_(self) -> int:
        raise NotImplementedError

    def score_samples(self, X: Any) -> np.ndarray:
        raise NotImplementedError

    def score(self, X: Any, y: None = None) -> float:
        """The mean log p of the items, in nats."""
        return float(self.score_samples(X).mean())

    def _resumable_seed(self, checkpoint: Location | None) -> int:
        return resumed_seed(checkpoint, self._seed()) if self.random_state is None else self._seed()

    def _require_fit(self) -> None:
        check_is_fitted(self)

    def __sklearn_is_fitted__(self) -> bool:
        return "calibration_" in vars(self)
