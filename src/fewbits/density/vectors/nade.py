"""The neural autoregressive distribution estimator (Larochelle and Murray 2011)."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from fewbits.density.values import MISSING, MOST_UNITS
from fewbits.density.vectors.gradient_based import GradientBasedDensity
from fewbits.density.vectors.networks.base import Matrix, Network, Weights, layer
from fewbits.density.walk import Stepper
from fewbits.estimator import options
from fewbits.kernels.heads import set_units, surprises
from fewbits.kernels.lanes import padded
from fewbits.kernels.layers import drop
from fewbits.kernels.nade import advance, step_panel
from fewbits.runtime.errors import check_count
from fewbits.runtime.threads import map_blocks

NO_BARS = np.empty((0, 0), np.float32)
DROPPED = -1e30  # no sum of weights brings a hidden unit back from here


class NadeNetwork(Network):
    def __init__(self, n_values: np.ndarray, usual: np.ndarray, size: int) -> None:
        super().__init__(n_values, usual)
        self.size, everywhere = size, np.zeros(self.n_units, np.int64)
        self.matrices = {
            "hidden_bias": Matrix.bias(size),
            "incoming": Matrix(
                np.where(self.owners < self.n_variables - 1, 0, size), size, max(self.n_units, 1) ** -0.5
            ),
            "outgoing": Matrix(everywhere, size),
            "bias": Matrix.bias(self.n_units),
        }
        self.row_size = size + 2 * self.n_units

    def _advance(
        self, weights: Weights, layers: Any, gain: float, start: int, stop: int, bars: np.ndarray = NO_BARS
    ) -> None:
        advance(*layers, bars, weights["incoming"], weights["outgoing"], self.offsets, self.size, gain, start, stop)

    def _blank_layers(self, weights: Weights, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        return layer(n_rows, self.n_units, weights["bias"]), layer(n_rows, self.size, weights["hidden_bias"])

    def logits(self, weights: Weights, units: np.ndarray) -> np.ndarray:
        layers = *self._blank_layers(weights, len(units)), units
        self._advance(weights, layers, 1.0, 0, self.n_variables)
        return layers[0]

    def stepper(self, weights: Weights, n_rows: int) -> Stepper:
        layers = *self._blank_layers(weights, n_rows), layer(n_rows, self.n_units)

        def step(t: int, previous: Any) -> np.ndarray:
            if t:
                set_units(layers[2], previous.reshape(-1, 1), self.offsets[t - 1 :], self.usual[t - 1 :])
            self._advance(weights, layers, 1.0, t, t + 1)
            return self.conditional(t, layers[0])

        return step

    def fill_bits(self, weights: Weights, values: np.ndarray, generator: Any, temperature: float) -> np.ndarray:
        """A bit is 1 where its logit passes logistic noise. So one pass draws them all, with its rows in cache."""
        bars, given = generator.random(values.shape, np.float32), values != MISSING
        bars += 2**-26  # away from 0, and too little to reach 1
        bars /= 1 - bars
        np.log(bars, out=bars)
        bars *= temperature
        usual = self.usual.astype(np.int32)
        if any_given := given.any():
            np.copyto(bars, np.where(values == usual, np.float32(np.inf), np.float32(-np.inf)), where=given)
        layers = *self._blank_layers(weights, len(values)), layer(len(values), self.n_units)
        self._advance(weights, layers, 1.0, 0, self.n_variables, bars)
        np.not_equal(layers[2][:, : self.n_units], usual.astype(np.float32), out=values, casting="unsafe")
        if not any_given:
            return np.zeros(len(values))
        return -np.sum(surprises(layers[0], layers[2], self.offsets) * given, axis=1, dtype=float)

    def learn(self, states: Weights, values: np.ndarray, dropout: float, seed: int, updates: Any) -> float:
        weights, n, gain = {name: state[0] for name, state in states.items()}, len(values), 1 / (1 - dropout)
        (logits, hidden), units = self._blank_layers(weights, n), self.units(values)
        parts = self.n_parts(n)
        drop(hidden, dropout, seed, DROPPED, 1.0)

        def forward(part: slice) -> float:
            self._advance(weights, (logits[part], hidden[part], units[part]), gain, 0, self.n_variables)
            return float(surprises(logits[part], units[part], self.offsets).sum())

        loss = sum(map_blocks(forward, n, -(-n // parts)))
        errors, to_hidden = np.multiply(logits[:, : self.n_units].T, gain, order="C"), np.zeros_like(hidden)
        problem = hidden, to_hidden, units, errors, states["incoming"], states["outgoing"], self.offsets, self.size
        map_blocks(
            lambda part: step_panel(*problem, part.start, part.stop, updates["incoming"], updates["outgoing"]),
            self.size,
            padded(-(-self.size // parts)),
        )
        self.step_bias(states, "hidden_bias", to_hidden, updates["hidden_bias"])
        self.step_bias(states, "bias", logits, updates["bias"])
        return loss

    def loss(self, weights: Any, values: np.ndarray, own: slice, drop: Any, seed: int, like: Any) -> Any:
        units = like(self.units(values[own])[:, : self.n_units])
        before = units.new_zeros((len(units), self.n_units + 1, self.size))
        before[:, 1:] = (units[:, :, None] * weights["incoming"]).cumsum(1)
        hidden = drop((before[:, like(self.offsets[self.owners])] + weights["hidden_bias"]).relu())
        return self.tensor_surprise((hidden * weights["outgoing"]).sum(2) + weights["bias"], units, like).sum()


@options
class NADE(GradientBasedDensity):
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
        check_count("hidden", self.hidden, most=MOST_UNITS)

    def _new_network(self, n_values: np.ndarray, usual: np.ndarray) -> NadeNetwork:
        return NadeNetwork(n_values, usual, int(self.hidden))

    def fill(self, values: np.ndarray, generator: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        network: Any = self._network
        if np.any(self.n_values_ != 2):
            return super().fill(values, generator, temperature)
        ordered = self._ordered(values)
        evidence = network.fill_bits(self._weights, ordered, generator, temperature)
        if ordered is not values:
            ordered.take(np.argsort(self.order_), axis=1, out=values, mode="clip")
        return evidence
