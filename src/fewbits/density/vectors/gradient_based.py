"""The base of FVSBN, NADE and MADE: models of vectors whose conditionals come from a network."""

import math
from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np

from fewbits.density.arrays import TrainingData
from fewbits.density.conditional import ClassConditional
from fewbits.density.values import as_int32
from fewbits.density.vectors.base import VectorDensity
from fewbits.density.vectors.networks.base import Network, Weights
from fewbits.density.vectors.networks.trainer import Recipe, Trainer
from fewbits.density.walk import Stepper
from fewbits.estimator import options
from fewbits.io.rows import block_rows
from fewbits.runtime.errors import InputError, check_amount
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks, map_blocks
from fewbits.training.loop import Budget, State, train
from fewbits.training.options import ByGradient

VALIDATION_BLOCK = 128
DEFAULT_STEPS, MIN_DEFAULT_EPOCHS = 6000, 10
FEW_ROWS, MANY_ROWS = 2000, 30_000


@options
class GradientBasedDensity[N: Network](ByGradient, ClassConditional, VectorDensity):
    """`settings_` holds the settings that were used, `weights_` the matrices, and `usual_` the commonest values.

    A class label is one more variable of the network, the first in its order.

    Parameters
    ----------
    l1
        A lasso penalty on each weight, in standard errors of its gradient.
    """

    _: KW_ONLY
    l1: float | None = None

    # Each setting for few rows and for many. They were chosen on the validation rows of the binary benchmarks.
    _defaults: ClassVar[dict[str, tuple[float, float]]]

    def _new_network(self, n_values: np.ndarray, reference: np.ndarray) -> N:
        raise NotImplementedError

    def check_options(self) -> None:
        check_amount("l1", self.l1, zero=True, optional=True)
        super().check_options()

    def _default_settings(self) -> dict[str, tuple[float, float]]:
        return self._defaults

    def _settings(self, n_rows: int) -> dict[str, float]:
        given, settings = self.get_params(), {}
        for name, ends in self._default_settings().items():
            default = float(np.interp(np.log(n_rows), np.log([FEW_ROWS, MANY_ROWS]), ends))
            settings[name] = default if given[name] is None else given[name]
        return settings

    def _variables(self, values: np.ndarray, classes: np.ndarray | None = None) -> np.ndarray:
        """A block as the network takes it: each row's class if there is one, and then its values in `order_`."""
        if np.any(np.diff(self.order_) != 1):
            values = values.take(self.order_, axis=1)
        return values if classes is None else np.column_stack([classes, values])

    def _value_counts(self, data: TrainingData) -> list[np.ndarray]:
        """How often each column takes each value."""
        bounds = np.r_[0, self.n_values_.cumsum()]
        counts = np.zeros(bounds[-1], int)
        for block in blocks(len(data.train), block_rows(data.rows)):
            places = as_int32(data.rows[data.train[block]]) + bounds[:-1]
            counts += np.bincount(places.ravel(), minlength=len(counts))
        return np.split(counts, bounds[1:-1])

    def _initial_weights(self, counts: list[np.ndarray], seed: int) -> State:
        """The network starts as the model in which its variables, with these counts, are independent."""
        generator = np.random.default_rng([seed, 2])
        weights = {
            name: matrix.init_scale * generator.standard_normal(matrix.shape, np.float32)
            for name, matrix in self._network.matrices.items()
        }
        odds = [np.delete(count + 0.5, count.argmax()) / (count.max() + 0.5) for count in counts]
        return weights | {"bias": np.log(np.concatenate(odds))[None]}

    def _build_network(self) -> N:
        n_values, reference = self.n_values_[self.order_], self.usual_[self.order_]
        if self.n_classes:
            n_values = np.r_[self.n_classes, n_values]
            reference = np.r_[self.class_prior_.argmax(), reference]
        self._network = self._new_network(n_values, reference)
        return self._network

    def _set_weights(self, weights: Weights) -> None:
        matrices = self._network.matrices.items()
        self._weights = {name: matrix.allocate(weights[name])[0] for name, matrix in matrices}
        self.weights_ = {name: self._weights[name][:, : matrix.n_columns] for name, matrix in matrices}

    def _learn(self, data: TrainingData) -> None:
        require_memory(64 * int(self.n_values_.sum()), "the columns' values")
        column_counts = self._value_counts(data)
        self.usual_ = np.array([count.argmax() for count in column_counts])
        counts = [column_counts[column] for column in self.order_]
        if data.classes is not None:
            counts.insert(0, np.bincount(data.classes))
        network = self._build_network()
        n_stored = sum(math.prod(matrix.shape) for matrix in network.matrices.values())
        require_memory(28 * n_stored, f"{network.n_parameters:,} weights")
        self.settings_ = self._settings(len(data.train))
        batch_size = self.batch_size or int(np.clip(len(data.train) // 64, 32, 256))
        recipe = Recipe(len(data.train), batch_size, **self.settings_)
        valid = self._variables(data.valid, data.valid_classes)

        def read(batch: np.ndarray) -> np.ndarray:
            return self._variables(as_int32(data.rows[batch]), None if data.classes is None else data.classes[batch])

        def validate(weights: Weights) -> float:
            def loss(block: slice) -> float:
                return network.valid_loss(weights, valid[block], block.start)

            return sum(map_blocks(loss, len(valid), VALIDATION_BLOCK)) / len(valid)

        def start(seed: int, state: State | None) -> Trainer:
            weights = self._initial_weights(counts, seed)
            return Trainer(network, weights, read, validate, recipe, self._device(), seed, state)

        def identity() -> str:
            return self._run_identity(data.digest())

        n_batches = math.ceil(len(data.train) / batch_size)
        epochs = self.max_epochs or max(MIN_DEFAULT_EPOCHS, DEFAULT_STEPS // n_batches)
        budget = Budget(batch_size, epochs, self.max_seconds)
        trainer, self.history_ = train(start, data.train, budget, data.seed, data.checkpoint, identity, self.verbose)
        self._set_weights(trainer.best)

    def _row_size(self) -> int:
        return self._network.row_size

    def _ordered_surprise(self, values: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
        return self._network.surprise(self._weights, self._variables(values, classes))[:, -len(self.order_) :]

    def _class_log_probability(self, values: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
        return -self._ordered_surprise(values, classes).sum(axis=1, dtype=np.float64)

    def _class_surprise(self, values: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
        return self._ordered_surprise(values, classes).take(np.argsort(self.order_), axis=1)

    def _class_stepper(self, n_rows: int, classes: np.ndarray | None) -> Stepper:
        step = self._network.stepper(self._weights, n_rows)
        if classes is None:
            return step
        step(0, None)
        return lambda t, previous: step(t + 1, np.array(classes) if previous is None else previous)

    @property
    def n_parameters_(self) -> int:
        return self._network.n_parameters

    def _check_restored(self) -> None:
        super()._check_restored()
        self._require_shapes(usual_=self.n_values_.shape)
        if not np.all((self.usual_ >= 0) & (self.usual_ < self.n_values_)):
            raise InputError("usual_ is out of range")
        for name, matrix in self._build_network().matrices.items():
            weights = self.weights_[name]
            if weights.shape != matrix.shape or not np.isfinite(weights).all():
                raise InputError(f"the weights {name} do not fit the options")
        self._set_weights(self.weights_)
