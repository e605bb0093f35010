"""PixelDefend (Song et al. 2018)."""

import copy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from fewbits.density.arrays import ArrayDensity
from fewbits.density.walk import walk
from fewbits.errors import InputError, check_amount, check_count


class PixelDefend(BaseEstimator):
    """Flags and purifies images with a fitted model of clean ones. An attacker who knows of it can defeat it."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def _density(self) -> ArrayDensity:
        if not isinstance(self.model, ArrayDensity):
            raise InputError(f"PixelDefend needs a fitted model of images, not {type(self.model).__name__}.")
        return vars(self).get("calibrated_", self.model)

    def fit(self, X: Any, y: None = None) -> Self:
        """Calibrate on these clean images, which the model never saw, in place of those that it set aside itself."""
        self.calibrated_ = copy.copy(self._density()).calibrate(X)
        return self

    def p_values(self, images: Any) -> np.ndarray:
        """Small where an image's likelihood is unusually low or high."""
        return self._density().p_values(images)

    def flag(self, images: Any, level: float = 0.05) -> np.ndarray:
        """True for unusual images, and for at most this share of clean ones."""
        check_amount("level", level)
        return self.p_values(images) <= level

    def purify(self, images: Any, epsilon: int = 32) -> np.ndarray:
        """Move each value in turn to the likeliest within ±epsilon of it, given those already moved."""
        check_count("epsilon", epsilon, least=0)
        model = self._density()
        rows, shape = model.checked(images)

        def purify_block(values: np.ndarray, _: Any) -> None:
            def choose(column: int, logits: np.ndarray) -> np.ndarray:
                too_far = np.abs(np.arange(logits.shape[1]) - values[:, column, None]) > epsilon
                values[:, column] = np.where(too_far, -np.inf, logits).argmax(axis=1)
                return values[:, column].copy()

            walk(model.stepper(len(values)), choose, model.order_)

        purified = model.filled(rows, purify_block, 0).reshape(shape)
        return purified.astype(np.promote_types(rows.dtype, np.min_scalar_type(model.n_values_.max() - 1)))
