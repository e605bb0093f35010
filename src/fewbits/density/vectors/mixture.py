"""A weighted sum of models, which may each have an order of their own."""

from dataclasses import field
from typing import Any

import numpy as np
from scipy.special import log_softmax, logsumexp

from fewbits.density.vectors.base import VectorDensity
from fewbits.density.walk import Stepper
from fewbits.estimator import options
from fewbits.runtime.errors import InputError, check_amount

LEAST_GAIN = 5e-5  # relative; a member that adds less is not worth its time


def mixing_weights(scores: np.ndarray, most: int) -> np.ndarray:
    """Weights for (models, rows) log-probabilities, by adding whichever model helps most, again and again.

    Equal steps overfit a few validation rows less than free weights do (Caruana et al. 2004).
    """
    counts, total = np.zeros(len(scores)), np.full(scores.shape[1], -np.inf)
    best, kept = -np.inf, counts
    for n in range(1, 2 * most + 1):
        means = np.logaddexp(total, scores).mean(axis=1) - np.log(n)
        chosen = np.where((counts > 0) | (np.count_nonzero(counts) < most), means, -np.inf).argmax()
        total, counts = np.logaddexp(total, scores[chosen]), counts + (np.arange(len(scores)) == chosen)
        if means[chosen] > best + LEAST_GAIN * abs(means[chosen]):
            best, kept = means[chosen], counts
    return kept / kept.sum()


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
        surprises, prior = np.array([model._surprise(values) for model in self.models_]), np.log(self.weights_)[:, None]
        if self._one_order():
            so_far = logsumexp(prior[:, :, None] - surprises[:, :, self.order_].cumsum(axis=2, dtype=float), axis=0)
            return -np.diff(so_far, prepend=0)[:, np.argsort(self.order_)]
        # No one order says what is earlier. So take the members' mean, and share out the cost of naming the member.
        joint = prior - surprises.sum(axis=2, dtype=float)
        mean = np.einsum("mi,mit->it", np.exp(log_softmax(joint, axis=0)), surprises)
        return mean + (-logsumexp(joint, axis=0) - mean.sum(axis=1))[:, None] / values.shape[1]

    def stepper(self, n_rows: int) -> Stepper:
        if not self._one_order():
            raise InputError("these models have different orders, so they cannot step together. Fit with one order.")
        steppers, rows = [model.stepper(n_rows) for model in self.models_], np.arange(n_rows)
        joint = np.log(self.weights_)[:, None, None]

        def step(t: int, previous: Any) -> np.ndarray:
            nonlocal joint
            posterior = joint[:, rows, previous, None] if t else joint
            joint = posterior + log_softmax([stepper(t, previous) for stepper in steppers], axis=2)
            return np.logaddexp.reduce(joint, axis=0)

        return step

    def fill(self, values: np.ndarray, generator: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        """With different orders each row is filled by one member, drawn by its weight."""
        if self._one_order():
            return super().fill(values, generator, temperature)
        members, evidence = generator.choice(len(self.models_), len(values), p=self.weights_), np.empty(len(values))
        for member in np.unique(members):
            own = values[members == member]
            evidence[members == member] = self.models_[member].fill(own, generator, temperature)
            values[members == member] = own
        return evidence

    def walked_rows(self) -> int:
        return super().walked_rows() * (1 if self._one_order() else min(4, len(self.models_)))

    def complete(self, X: Any, random_state: Any = None, temperature: float = 1.0) -> np.ndarray:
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
