"""A network that is told which inputs are observed, and predicts all the others (Uria, Murray and Larochelle 2014)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fewbits.density.vectors.networks.base import Weights, layer
from fewbits.density.vectors.networks.masked import MaskedNetwork
from fewbits.density.walk import Stepper
from fewbits.kernels.heads import by_value, surprises
from fewbits.kernels.layers import spread

VALIDATION_MASKS = 4


def random_masks(generator: np.random.Generator, n_rows: int, n: int, ordered: int = 0) -> tuple[Any, Any]:
    """What each row has seen at a random place in a random order; the first `ordered` rows keep the natural one.

    Also the weight of each other variable: n over their number, so that the weighted losses estimate −log p.
    """
    n_seen = generator.integers(n, size=(n_rows, 1))
    seen = np.arange(n) < n_seen
    seen[ordered:] = generator.permuted(seen[ordered:], axis=1)
    return seen, (~seen * (n / (n - n_seen))).astype(np.float32)


class AnyOrderNetwork(MaskedNetwork):
    """Here every value has an input, the usual one too, so that a hidden variable is one with no input on."""

    def _degrees(self, hidden: Sequence[int]) -> list[np.ndarray]:
        self.input_offsets = self.offsets + np.arange(self.n_variables + 1)
        return [np.zeros(size, np.int64) for size in (self.input_offsets[-1], *hidden, self.n_units)]

    def inputs(self, values: np.ndarray, seen: np.ndarray) -> np.ndarray:
        inputs = layer(len(values), self.sizes[0])
        np.put_along_axis(inputs, self.input_offsets[:-1] + values * seen, seen, axis=1)
        return inputs

    def _task(self, values: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        seen, shares = random_masks(np.random.default_rng(seed), *values.shape)
        return self.inputs(values, seen), self.units(values), shares

    def valid_loss(self, weights: Weights, values: np.ndarray, seed: int) -> float:
        inputs, units, shares = self._task(values.repeat(VALIDATION_MASKS, axis=0), seed)
        return float(np.sum(surprises(self.logits(weights, inputs), units, self.offsets) * shares)) / VALIDATION_MASKS

    def surprise(self, weights: Weights, values: np.ndarray) -> np.ndarray:
        """No single pass gives every conditional of one order, so this steps."""
        step, columns = self.stepper(weights, len(values)), np.ascontiguousarray(values.T)
        logits = layer(len(values), self.n_units)
        for t in range(self.n_variables):
            logits[:, self.offsets[t] : self.offsets[t + 1]] = np.delete(step(t, columns[t - 1]), self.usual[t], axis=1)
        return surprises(logits, self.units(values), self.offsets)

    def stepper(self, weights: Weights, n_rows: int) -> Stepper:
        layers, last = self._blank_layers(weights, n_rows), len(self.sizes) - 1

        def step(t: int, previous: Any) -> np.ndarray:
            low, high = self.input_offsets[max(t - 1, 0)], self.input_offsets[t]
            for name, (source, target) in self.links.items():
                if source == 0 and t:
                    on = (previous[:, None] == np.arange(high - low)).astype(np.float32)
                    spread(
                        layers[target], on, 0, weights[name][low:high], self.matrices[name].first, self.sizes[target]
                    )
                elif 0 < source < last - 1:
                    layers[target][:] = weights[self.biases[target]]
                    self._spread(weights, name, layers)
            own = slice(*self.offsets[t : t + 2])
            top = np.maximum(layers[-2][:, : self.sizes[-2]], 0) @ np.array(weights[f"layer_{last}"][:, own])
            return by_value(layers[-1][:, own] + top, 0, own.stop - own.start, self.usual[t])

        return step
