"""The masked autoencoder for distribution estimation (Germain et al. 2015)."""

from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from fewbits.density.values import MAX_UNITS, MISSING, ordering
from fewbits.density.vectors.gradient_based import GradientBasedDensity
from fewbits.density.vectors.networks.any_order import AnyOrderNetwork
from fewbits.density.vectors.networks.masked import MaskedNetwork
from fewbits.estimator import options
from fewbits.runtime.errors import InputError, check_count

MAX_DIRECT_UNITS = 4096  # direct links grow with the square


@options
class MADE(GradientBasedDensity[MaskedNetwork]):
    """A network whose masks let one pass give every conditional.

    Parameters
    ----------
    hidden
        The size of each hidden layer.
    direct
        Link inputs straight to outputs too. By default yes, up to 4,096 of them.
    dropout
        The share of hidden units dropped in training. By default it is set from the data's size.
    order
        natural, reverse, random, or a list of the columns. With any, the network learns every conditional at once.
    """

    hidden: tuple[int, ...] = (500,)
    _: KW_ONLY
    direct: bool | None = None
    dropout: float | None = None
    _defaults: ClassVar = {"learning_rate": (0.003, 0.01), "l1": (0.9, 0.5), "dropout": (0.25, 0.1)}

    def _sizes(self) -> list[int]:
        return np.ravel(np.array(self.hidden, object)).tolist()

    def _any_order(self) -> bool:
        return isinstance(self.order, str) and self.order == "any"

    def _default_settings(self) -> dict[str, tuple[float, float]]:
        """Hiding inputs at random regularises already, and widens the standard errors that l1 is counted in."""
        return self._defaults | ({"l1": (0.15, 0.1), "dropout": (0.1, 0.05)} if self._any_order() else {})

    def check_options(self) -> None:
        super().check_options()
        for size in self._sizes() or [0]:
            check_count("hidden", size, most=MAX_UNITS)

    def _ordering(self, width: int, generator: np.random.Generator) -> np.ndarray:
        return ordering("natural" if self._any_order() else self.order, width, generator)

    def _new_network(self, n_values: np.ndarray, reference: np.ndarray) -> MaskedNetwork:
        direct = np.sum(n_values - 1) <= MAX_DIRECT_UNITS if self.direct is None else self.direct
        network = AnyOrderNetwork if self._any_order() else MaskedNetwork
        return network(n_values, reference, self._sizes(), bool(direct))

    def conditionals(self, X: ArrayLike) -> np.ndarray:
        """With order="any": p(value | the row's observed values) for each NaN, as (*X.shape, values), in one pass."""
        rows, shape = self.check_items(X, allow_missing=True)
        network = self._network
        if not isinstance(network, AnyOrderNetwork):
            raise InputError('conditionals needs a model fitted with order="any". Use impute with this one.')

        def of_block(values: np.ndarray) -> np.ndarray:
            no_labels = np.full(len(values), MISSING, np.int32) if self.n_classes else None
            variables = self._variables(values, no_labels)
            logits = network.logits(self._weights, network.inputs(variables, variables != MISSING))
            probabilities = (values[:, :, None] == np.arange(self.n_values_.max())).astype(np.float32)
            for column, size in enumerate(self.n_values_):
                is_missing = values[:, column] == MISSING
                value_logits = network.value_logits(column + bool(self.n_classes), logits)
                probabilities[is_missing, column, :size] = softmax(value_logits[is_missing], axis=1)
            return probabilities

        return self._map_rows(of_block, rows).reshape(*shape, -1)

    def _check_restored(self) -> None:
        self.hidden = tuple(self._sizes())
        super()._check_restored()
