"""A model of vectors whose conditionals come from a network."""

from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np

from fewbits.density.arrays import Training
from fewbits.density.values import coded
from fewbits.density.vectors.base import VectorDensity
from fewbits.density.vectors.networks.base import Network, Weights
from fewbits.density.vectors.networks.trainer import AveragedAdam, Recipe
from fewbits.density.walk import Stepper
from fewbits.estimator import options
from fewbits.io.rows import block_rows, rows_digest
from fewbits.runtime.errors import InputError, check_amount
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks, map_blocks
from fewbits.training.loop import Budget, State, train
from fewbits.training.options import ByGradient

VALIDATION_BLOCK = 128
STEPS, LEAST_EPOCHS = 6000, 10  # the default length of a run
FEW_ROWS, MANY_ROWS = 2000, 30_000


@options
class GradientBasedDensity(ByGradient, VectorDensity):
    """`settings_` holds the settings that were used, and `weights_` the matrices.

    Parameters
    ----------
    l1
        The pull of each weight towards zero, in standard errors of its gradient.
    """

    _: KW_ONLY
    l1: float | None = None

    # Each setting for few rows and for many. They were chosen on the validation rows of the binary benchmarks.
    _defaults: ClassVar[dict[str, tuple[float, float]]]

    def _new_network(self, n_values: np.ndarray, usual: np.ndarray) -> Network:
        raise NotImplementedError

    def check_options(self) -> None:
        check_amount("l1", self.l1, zero=True, optional=True)
        super().check_options()

    def _default_settings(self) -> dict[str, tuple[float, float]]:
        return self._defaults

    def _ordered(self, values: np.ndarray) -> np.ndarray:
        return values if np.all(np.diff(self.order_) == 1) else values.take(self.order_, axis=1)

    def _counts(self, data: Training) -> list[np.ndarray]:
        """How often each column takes each value."""
        starts, counts = np.r_[0, self.n_values_.cumsum()], np.zeros(self.n_values_.sum(), int)
        for part in blocks(len(data.train), block_rows(data.rows)):
            counts += np.bincount((coded(data.rows[data.train[part]]) + starts[:-1]).ravel(), minlength=len(counts))
        return np.split(counts, starts[1:-1])

    def _first_weights(self, counts: list[np.ndarray], seed: int) -> State:
        """The network starts as the model in which the columns are independent."""
        generator, matrices = np.random.default_rng([seed, 2]), self._network.matrices
        weights = {
            n: m.scale * generator.standard_normal((len(m.first), m.columns), np.float32) for n, m in matrices.items()
        }
        odds = [np.delete(counts[c] + 0.5, self.usual_[c]) / (counts[c].max() + 0.5) for c in self.order_]
        return weights | {"bias": np.log(np.concatenate(odds))[None]}

    def _build(self) -> Network:
        self._network = self._new_network(self.n_values_[self.order_], self.usual_[self.order_])
        return self._network

    def _set_weights(self, weights: Weights) -> None:
        matrices = self._network.matrices
        self._weights = {name: matrix.stored(weights[name])[0] for name, matrix in matrices.items()}
        self.weights_ = {name: self._weights[name][:, : matrix.columns] for name, matrix in matrices.items()}

    def _learn(self, data: Training) -> None:
        require_memory(64 * int(self.n_values_.sum()), "the columns' values")
        counts = self._counts(data)
        self.usual_ = np.array([own.argmax() for own in counts])
        network, valid = self._build(), self._ordered(data.valid)
        size = sum(len(matrix.first) * matrix.columns for matrix in network.matrices.values())
        require_memory(28 * size, f"{network.n_parameters:,} weights")
        sizes = np.log(len(data.train)), np.log([FEW_ROWS, MANY_ROWS])
        defaults = {name: float(np.interp(*sizes, ends)) for name, ends in self._default_settings().items()}
        self.settings_ = {k: v if getattr(self, k, None) is None else getattr(self, k) for k, v in defaults.items()}
        batch_size = self.batch_size or int(np.clip(len(data.train) // 64, 32, 256))
        recipe = Recipe(len(data.train), batch_size, **self.settings_)

        def validate(weights: Weights) -> float:
            losses = map_blocks(lambda p: network.valid_loss(weights, valid[p], p.start), len(valid), VALIDATION_BLOCK)
            return sum(losses) / len(valid)

        def start(seed: int, state: State | None) -> AveragedAdam:
            def read(batch: np.ndarray) -> np.ndarray:
                return self._ordered(coded(data.rows[batch]))

            weights = self._first_weights(counts, seed)
            return AveragedAdam(network, weights, read, validate, recipe, self._device(), seed, state)

        def identity() -> str:
            return self._run_identity(rows_digest(data.rows), rows_digest(valid))

        budget = Budget(
            batch_size,
            self.max_epochs or max(LEAST_EPOCHS, STEPS // -(-len(data.train) // batch_size)),
            self.max_seconds,
        )
        learner, self.history_ = train(start, data.train, budget, data.seed, data.checkpoint, identity, self.verbose)
        self._set_weights(learner.best)

    def _row_size(self) -> int:
        return self._network.row_size

    def _log_probability(self, values: np.ndarray) -> np.ndarray:
        return -self._network.surprise(self._weights, self._ordered(values)).sum(axis=1, dtype=np.float64)

    def _surprise(self, values: np.ndarray) -> np.ndarray:
        return self._network.surprise(self._weights, self._ordered(values)).take(np.argsort(self.order_), axis=1)

    def stepper(self, n_rows: int) -> Stepper:
        return self._network.stepper(self._weights, n_rows)

    @property
    def n_parameters_(self) -> int:
        return self._network.n_parameters

    def _check_restored(self) -> None:
        super()._check_restored()
        self._require_shapes(usual_=self.n_values_.shape)
        if not np.all((self.usual_ >= 0) & (self.usual_ < self.n_values_)):
            raise InputError("usual_ is out of range")
        for name, matrix in self._build().matrices.items():
            weights = self.weights_[name]
            if weights.shape != (len(matrix.first), matrix.columns) or not np.isfinite(weights).all():
                raise InputError(f"the weights {name} do not fit the options")
        self._set_weights(self.weights_)
