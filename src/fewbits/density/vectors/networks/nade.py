"""NADE's network: one hidden layer, which takes in each variable in turn."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fewbits.density.values import MISSING
from fewbits.density.vectors.networks.base import Network, Staircase, Step, TorchContext, Weights, new_layer
from fewbits.density.walk import Stepper
from fewbits.kernels.heads import cross_entropy, logistic_noise, one_hot
from fewbits.kernels.lanes import padded
from fewbits.kernels.layers import dropout
from fewbits.kernels.nade import TILE_ROWS, backward_and_step, draw_bits, forward
from fewbits.runtime.threads import map_blocks

if TYPE_CHECKING:
    from torch import Tensor

ZERO_WEIGHT = 1e-10  # an average of weights only nears zero; what these add to a logit is lost in its rounding
DROPPED = -1e30  # no sum of weights brings a hidden unit back from here


class Layers(NamedTuple):
    logits: np.ndarray
    hidden: np.ndarray
    inputs: np.ndarray


class NadeNetwork(Network):
    def __init__(self, n_values: np.ndarray, reference: np.ndarray, size: int) -> None:
        super().__init__(n_values, reference)
        self.size = size
        self.row_size = size + 2 * self.n_units
        is_last = self.unit_variables == self.n_variables - 1  # nothing depends on the last variable
        self.matrices = {
            "hidden_bias": Staircase.bias(size),
            "incoming": Staircase(np.where(is_last, size, 0), size, max(self.n_units, 1) ** -0.5),
            "outgoing": Staircase(np.zeros(self.n_units, np.int64), size),
            "bias": Staircase.bias(self.n_units),
        }

    def _new_layers(self, weights: Weights, inputs: np.ndarray) -> Layers:
        logits = new_layer(len(inputs), self.n_units, weights["bias"])
        hidden = new_layer(len(inputs), self.size, weights["hidden_bias"])
        return Layers(logits, hidden, inputs)

    def _forward(self, weights: Weights, layers: Layers, variable: int | None = None, gain: float = 1.0) -> np.ndarray:
        """Compute the logits of the next variable, or of them all."""
        start, stop = (0, self.n_variables) if variable is None else (variable, variable + 1)
        forward(*layers, weights["incoming"], weights["outgoing"], self.offsets, self.size, gain, start, stop)
        return layers.logits

    def logits(self, weights: Weights, units: np.ndarray) -> np.ndarray:
        return self._forward(weights, self._new_layers(weights, units))

    def stepper(self, weights: Weights, n_rows: int) -> Stepper:
        layers = self._new_layers(weights, new_layer(n_rows, self.n_units))

        def step(t: int, previous: np.ndarray | None) -> np.ndarray:
            if previous is not None:
                one_hot(layers.inputs, previous.reshape(-1, 1), self.offsets[t - 1 :], self.reference[t - 1 :])
            return self.value_logits(t, self._forward(weights, layers, t))

        return step

    def fill_bits(
        self, weights: Weights, values: np.ndarray, generator: np.random.Generator, temperature: float
    ) -> np.ndarray:
        """A bit is 1 where its logit passes logistic noise. So one pass draws them all, with its rows in cache."""
        n_tiles = math.ceil(len(values) / TILE_ROWS)
        thresholds = np.empty((n_tiles, self.n_variables, TILE_ROWS), np.float32)
        logistic_noise(thresholds.ravel(), generator.integers(2**64, dtype=np.uint64), float(temperature))
        bias, reference = weights["bias"][0, : self.n_units], self.reference.astype(np.int32)
        any_given = values.max() != MISSING
        if any_given:
            rows, columns = np.nonzero(values != MISSING)
            places = rows // TILE_ROWS, columns, rows % TILE_ROWS
            signs = np.where(values[rows, columns] == reference[columns], np.float32(1), np.float32(-1))
            thresholds[places] = signs * np.inf
        # A given bit's logit is always wanted. Otherwise one with no positive weight cannot pass its bias.
        ceilings = np.where(any_given | (weights["outgoing"].max(axis=1) > ZERO_WEIGHT), np.float32(np.inf), bias)
        hidden = new_layer(n_tiles * TILE_ROWS, self.size, weights["hidden_bias"])
        matrices = weights["incoming"], weights["outgoing"]
        draw_bits(values, reference, hidden, thresholds, *matrices, bias, ceilings, self.size)
        if not any_given:
            return np.zeros(len(values))
        return -np.bincount(rows, np.logaddexp(0, signs * thresholds[places]), len(values))

    def train_step(self, states: Weights, step: Step) -> float:
        weights = {name: state[0] for name, state in states.items()}
        logits, hidden, inputs = self._new_layers(weights, self.one_hot(step.values))
        gain = 1 / (1 - step.dropout)
        n_parts = self.n_parts(len(inputs))
        dropout(hidden, step.dropout, step.seed, DROPPED, 1.0)

        def forward_rows(rows: slice) -> float:
            self._forward(weights, Layers(logits[rows], hidden[rows], inputs[rows]), gain=gain)
            return float(cross_entropy(logits[rows], inputs[rows], self.offsets).sum())

        loss = sum(map_blocks(forward_rows, len(inputs), math.ceil(len(inputs) / n_parts)))
        logit_gradients = np.multiply(logits[:, : self.n_units].T, gain, order="C")
        hidden_gradients = np.zeros_like(hidden)

        def backward_units(units: slice) -> None:
            layers = hidden, hidden_gradients, inputs, logit_gradients
            matrices = states["incoming"], states["outgoing"]
            backward_and_step(*layers, *matrices, self.offsets, self.size, units.start, units.stop, step.weight_update)

        map_blocks(backward_units, self.size, padded(math.ceil(self.size / n_parts)))
        self.step_bias(states, "hidden_bias", hidden_gradients, step.bias_update)
        self.step_bias(states, "bias", logits, step.bias_update)
        return loss

    def torch_loss(self, weights: Mapping[str, "Tensor"], step: Step, context: TorchContext) -> "Tensor":
        units = context.tensor(self.one_hot(step.values[context.rows])[:, : self.n_units])
        running_sums = units.new_zeros((len(units), self.n_units + 1, self.size))
        running_sums[:, 1:] = (units[:, :, None] * weights["incoming"]).cumsum(1)
        pre_activations = running_sums[:, context.tensor(self.offsets[self.unit_variables])] + weights["hidden_bias"]
        hidden = context.dropout(pre_activations.relu())
        logits = (hidden * weights["outgoing"]).sum(2) + weights["bias"]
        return self.torch_cross_entropy(logits, units, context).sum()
