"""A weighted sum of models, which may each have an order of their own."""

from dataclasses import field

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp, softmax

from fewbits.density.mixing import mixture_stepper, mixture_surprise
from fewbits.density.vectors.base import VectorDensity
from fewbits.density.walk import Stepper
from fewbits.estimator import Seed, options
from fewbits.runtime.errors import InputError, check_amount

MIN_GAIN = 5e-5  # relative; a member that adds less is not worth its time


def mixing_weights(scores: np.ndarray, max_members: int) -> np.ndarray:
    """Weights for (models, rows) log-probabilities, by adding whichever model helps most, again and again.

    Equal steps overfit a few validation rows less than free weights do (Caruana et al. 2004).
    """
    counts = best_counts = np.zeros(len(scores))
    log_sums = np.full(scores.shape[1], -np.inf)
    best_mean = -np.inf
    for n in range(1, 2 * max_members + 1):
        means = np.logaddexp(log_sums, scores).mean(axis=1) - np.log(n)
        is_allowed = (counts > 0) | (np.count_nonzero(counts) < max_members)
        chosen = np.where(is_allowed, means, -np.inf).argmax()
        log_sums = np.logaddexp(log_sums, scores[chosen])
        counts = counts + (np.arange(len(scores)) == chosen)
        if means[chosen] > best_mean + MIN_GAIN * abs(means[chosen]):
            best_mean, best_counts = means[chosen], counts
    return best_counts / best_counts.sum()


@options
class Mixture(VectorDensity):
    models_: list[VectorDensity] = field(init=False)
    weights_: np.ndarray = field(init=False)

    def _one_order(self) -> bool:
        return all(np.array_equal(model.order_, self.order_) for model in self.models_)

    def _row_size(self) -> int:
        return max(model._row_size() for model in self.models_)

    def _log_probability(self, values: np.ndarray) -> np.ndarray:
        scores = [model._log_probability(values) for model in self.models_]
        return np.logaddexp.reduce(np.log(self.weights_)[:, None] + scores, axis=0)

    def _surprise(self, values: np.ndarray) -> np.ndarray:
        surprises = np.array([model._surprise(values) for model in self.models_])
        if self._one_order():
            return mixture_surprise(surprises, np.log(self.weights_), self.order_)
        # No one order says what is earlier. So take the members' mean, and share out the cost of naming the member.
        log_joint = np.log(self.weights_)[:, None] - surprises.sum(axis=2, dtype=float)
        mean = np.einsum("mi,mit->it", softmax(log_joint, axis=0), surprises)
        naming_cost = -logsumexp(log_joint, axis=0) - mean.sum(axis=1)
        return mean + naming_cost[:, None] / values.shape[1]

    def stepper(self, n_rows: int) -> Stepper:
        if not self._one_order():
            raise InputError("these models have different orders, so they cannot step together. Fit with one order.")
        return mixture_stepper([model.stepper(n_rows) for model in self.models_], np.log(self.weights_))

    def fill(self, values: np.ndarray, generator: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        """With different orders each row is filled by one member, drawn by its weight."""
        if self._one_order():
            return super().fill(values, generator, temperature)
        members = generator.choice(len(self.models_), len(values), p=self.weights_)
        evidence = np.empty(len(values))
        for member in np.unique(members):
            rows = values[members == member]
            evidence[members == member] = self.models_[member].fill(rows, generator, temperature)
            values[members == member] = rows
        return evidence

    def walk_block_rows(self) -> int:
        return super().walk_block_rows() * (1 if self._one_order() else min(4, len(self.models_)))

    def complete(self, X: ArrayLike, random_state: Seed = None, temperature: float = 1.0) -> np.ndarray:
        """X, with each NaN drawn given the earlier values or, if the members' orders differ, given all the rest."""
        if not self.__sklearn_is_fitted__() or self._one_order():
            return super().complete(X, random_state, temperature)
        check_amount("temperature", temperature, zero=True)
        if temperature not in (0, 1):
            raise InputError("models of different orders complete at a temperature of 0 or 1 only. Fit with one order.")
        return self.impute(X, 1, random_state)[0] if temperature else self.impute(X, None, random_state)

    @property
    def n_parameters_(self) -> int:
        return sum(model.n_parameters_ + 1 for model in self.models_) - 1

    def _check_restored(self) -> None:
        super()._check_restored()
        self._require_shapes(weights_=(len(self.models_),))
        alike = all(np.array_equal(model.n_values_, self.n_values_) for model in self.models_)
        if not alike or self.weights_.min() <= 0 or abs(self.weights_.sum() - 1) > 1e-9:
            raise InputError("its models and weights do not make a mixture")
