"""The neural autoregressive distribution estimator (Larochelle and Murray 2011)."""

from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np

from fewbits.density.values import MAX_UNITS
from fewbits.density.vectors.gradient_based import GradientBasedDensity
from fewbits.density.vectors.networks.nade import NadeNetwork
from fewbits.estimator import options
from fewbits.runtime.errors import check_count


@options
class NADE(GradientBasedDensity[NadeNetwork]):
    """One hidden layer that all the conditionals share, so that parameters and time grow as variables × hidden.

    Parameters
    ----------
    hidden
        The size of the hidden layer.
    dropout
        The share of hidden units dropped in training. By default it is set from the data's size.
    """

    hidden: int = 500
    _: KW_ONLY
    dropout: float | None = None
    _defaults: ClassVar = {"learning_rate": (0.003, 0.008), "l1": (0.8, 0.5), "dropout": (0.35, 0.15)}

    def check_options(self) -> None:
        super().check_options()
        check_count("hidden", self.hidden, most=MAX_UNITS)

    def _new_network(self, n_values: np.ndarray, reference: np.ndarray) -> NadeNetwork:
        return NadeNetwork(n_values, reference, int(self.hidden))

    def fill(self, values: np.ndarray, generator: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        if self.n_classes or np.any(self.n_values_ != 2):
            return super().fill(values, generator, temperature)
        ordered = self._variables(values)
        evidence = self._network.fill_bits(self._weights, ordered, generator, temperature)
        if ordered is not values:
            ordered.take(np.argsort(self.order_), axis=1, out=values, mode="clip")
        return evidence
