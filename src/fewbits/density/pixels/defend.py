"""PixelDefend (Song et al. 2018)."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from fewbits.density.arrays import ArrayDensity
from fewbits.density.calibration import LEVEL, p_values_among, warn_if_unable_to_flag
from fewbits.density.values import as_int32
from fewbits.density.walk import walk
from fewbits.runtime.errors import InputError, check_amount, check_count

EPSILON_SHARE = 1 / 8  # of the levels
FLAGGED_FACTOR = 2  # a wider reach undoes more of an attack, but would harm clean images


def _typicality(reference: np.ndarray, measures: np.ndarray) -> np.ndarray:
    """The two-sided rank among sorted reference measures. It goes on falling beyond their range, to break ties."""
    overshoot = np.abs(measures - measures.clip(reference[0], reference[-1])) / (np.ptp(reference) or 1)
    return np.log(p_values_among(reference, measures, two_sided=True)) - overshoot


def _default_epsilon(n_levels: int) -> int:
    if not (epsilon := int(EPSILON_SHARE * n_levels)):
        raise InputError(f"with {n_levels} levels, even a move of one may replace the picture. Give an epsilon.")
    return epsilon


class PixelDefend(BaseEstimator):
    """Flags and purifies images with a fitted model of clean ones. An attacker who knows of it can defeat it."""

    def __init__(self, model: ArrayDensity) -> None:
        self.model = model

    def _density(self) -> ArrayDensity:
        if not isinstance(self.model, ArrayDensity):
            raise InputError(f"PixelDefend needs a fitted model of images, not {type(self.model).__name__}.")
        return self.model

    def excess(self, images: ArrayLike) -> np.ndarray:
        """Each image's surprise, less the surprise that the model itself expected, in nats."""
        model = self._density()
        rows = model.check_items(images)[0]

        def of_block(block: slice) -> np.ndarray:
            values = as_int32(rows[block])
            total = np.zeros(len(values))

            def choose(column: int, logits: np.ndarray) -> np.ndarray:
                weights = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float32)
                expected = np.vecdot(weights, logits) / weights.sum(axis=1, dtype=float)
                total[:] += expected - logits[np.arange(len(values)), values[:, column]]
                return values[:, column].copy()

            walk(model.stepper(len(values)), choose, model.order_)
            return total

        return np.concatenate(model.in_blocks(of_block, len(rows), model.walk_block_rows()))

    def _measures(self, images: ArrayLike) -> np.ndarray:
        return np.array([self._density().score_samples(images), self.excess(images)])

    def _least_typicality(self, measures: np.ndarray) -> np.ndarray:
        return np.min(list(map(_typicality, self.reference_, measures)), axis=0)

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Calibrate on these clean images, which the model never saw. The test then takes in `excess`, and is sharper.

        Half of them rank each measure, and the others rank the more extreme of the two.
        """
        measures = self._measures(X)
        self.reference_ = np.sort(measures[:, ::2])
        self.calibration_ = np.sort(self._least_typicality(measures[:, 1::2]))
        warn_if_unable_to_flag(len(self.calibration_))
        return self

    def p_values(self, images: ArrayLike) -> np.ndarray:
        """Small where an image's likelihood is unusually low or high; after `fit`, also where its `excess` is."""
        if "calibration_" in vars(self):
            return p_values_among(self.calibration_, self._least_typicality(self._measures(images)))
        return self._density().p_values(images)

    def flag(self, images: ArrayLike, level: float = LEVEL) -> np.ndarray:
        """True for unusual images, and for at most this share of clean ones."""
        self.check_level(level)
        return self.p_values(images) <= level

    def check_level(self, level: float) -> None:
        """Say so if no p-value can fall to it."""
        check_amount("level", level)
        if "calibration_" in vars(self):
            warn_if_unable_to_flag(len(self.calibration_), level=level)
        elif "calibration_" in vars(model := self._density()):
            warn_if_unable_to_flag(len(model.calibration_), model.is_of_images, level)

    def purify(self, images: ArrayLike, epsilon: int | None = None, *, p_values: ArrayLike | None = None) -> np.ndarray:
        """Move each value in turn to the likeliest within ±epsilon of it, given those already moved.

        By default that is an eighth of the levels, 32 of 256, and twice that in an image that is flagged.
        The images' `p_values`, if they are at hand, save testing them again.
        """
        check_count("epsilon", epsilon, least=0, optional=True)
        model = self._density()
        rows, shape = model.check_items(images)
        if epsilon is None:
            epsilon = _default_epsilon(int(model.n_values_.max()))
            flagged = self.flag(rows) if p_values is None else np.less_equal(p_values, LEVEL)
            if flagged.shape != (len(rows),):
                raise InputError(f"p_values has shape {flagged.shape}. Give one for each of {len(rows):,} images.")
            reaches = epsilon * np.where(flagged, FLAGGED_FACTOR, 1)
        else:
            reaches = np.full(len(rows), epsilon)

        def purify_block(values: np.ndarray, block: slice, generator: np.random.Generator) -> None:
            def choose(column: int, logits: np.ndarray) -> np.ndarray:
                too_far = np.abs(np.arange(logits.shape[1]) - values[:, column, None]) > reaches[block, None]
                values[:, column] = np.where(too_far, -np.inf, logits).argmax(axis=1)
                return values[:, column].copy()

            walk(model.stepper(len(values)), choose, model.order_)

        purified = model.fill_rows(rows, purify_block, 0).reshape(shape)
        return purified.astype(np.promote_types(rows.dtype, np.min_scalar_type(model.n_values_.max() - 1)))
