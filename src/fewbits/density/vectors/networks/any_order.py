"""A network that is told which inputs are observed, and predicts all the others (Uria, Murray and Larochelle 2014).

`tables.network` is a second one, with the same masks, because this one takes no numbers. This one stays because it
needs no PyTorch and is quicker: on binary data it scores and samples 6 to 8 times as fast, and it learns more in a
short run. docs/benchmarks/densities.md has the figures.
"""

from collections.abc import Sequence

import numpy as np

from fewbits.density.vectors.networks.base import Weights, new_layer
from fewbits.density.vectors.networks.masked import MaskedNetwork, Task
from fewbits.density.walk import Stepper
from fewbits.kernels.heads import cross_entropy, value_logits
from fewbits.kernels.layers import sparse_forward

VALIDATION_MASKS = 4


def random_masks(
    generator: np.random.Generator, n_rows: int, n_variables: int, n_ordered: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """What each row has observed at a random place in a random order; the first `n_ordered` keep the natural one.

    Also each variable's weight in the loss, which makes the sum over the hidden ones an unbiased estimate of −log p.
    """
    n_observed = generator.integers(n_variables, size=(n_rows, 1))
    observed = np.arange(n_variables) < n_observed
    observed[n_ordered:] = generator.permuted(observed[n_ordered:], axis=1)
    loss_weights = ~observed * (n_variables / (n_variables - n_observed))
    return observed, loss_weights.astype(np.float32)


class AnyOrderNetwork(MaskedNetwork):
    """Here every value has an input, the reference too, so that a hidden variable is one with no input on."""

    def _degrees(self, hidden: Sequence[int]) -> list[np.ndarray]:
        self.input_offsets = self.offsets + np.arange(self.n_variables + 1)
        return [np.zeros(size, np.int64) for size in (self.input_offsets[-1], *hidden, self.n_units)]

    def inputs(self, values: np.ndarray, observed: np.ndarray) -> np.ndarray:
        inputs = new_layer(len(values), self.sizes[0])
        np.put_along_axis(inputs, self.input_offsets[:-1] + values * observed, observed, axis=1)
        return inputs

    def _task(self, values: np.ndarray, seed: int) -> Task:
        observed, loss_weights = random_masks(np.random.default_rng(seed), *values.shape)
        return Task(self.inputs(values, observed), self.one_hot(values), loss_weights)

    def valid_loss(self, weights: Weights, values: np.ndarray, seed: int) -> float:
        task = self._task(values.repeat(VALIDATION_MASKS, axis=0), seed)
        losses = cross_entropy(self.logits(weights, task.inputs), task.targets, self.offsets)
        return float(np.sum(losses * task.loss_weights)) / VALIDATION_MASKS

    def surprise(self, weights: Weights, values: np.ndarray) -> np.ndarray:
        """No single pass gives every conditional of one order, so this steps."""
        step = self.stepper(weights, len(values))
        columns = np.ascontiguousarray(values.T)
        logits = new_layer(len(values), self.n_units)
        for t in range(self.n_variables):
            by_value = step(t, columns[t - 1] if t else None)
            logits[:, self.offsets[t] : self.offsets[t + 1]] = np.delete(by_value, self.reference[t], axis=1)
        return cross_entropy(logits, self.one_hot(values), self.offsets)

    def stepper(self, weights: Weights, n_rows: int) -> Stepper:
        """The layers that the inputs feed are running sums. The other hidden ones are computed again at each step."""
        layers = self._new_layers(weights, np.empty((n_rows, 0), np.float32))
        last = len(layers) - 1

        def step(t: int, previous: np.ndarray | None) -> np.ndarray:
            for name, (source, target) in self.links.items():
                first, size = self.matrices[name].first, self.sizes[target]
                if source == 0 and previous is not None:
                    low, high = self.input_offsets[t - 1 : t + 1]
                    inputs = (previous[:, None] == np.arange(high - low)).astype(np.float32)
                    sparse_forward(layers[target], inputs, 0, weights[name][low:high], first, size)
                elif 0 < source < last - 1:
                    layers[target][:] = weights[self.biases[target]]
                    sparse_forward(layers[target], layers[source], 0, weights[name], first, size)
            low, high = self.offsets[t : t + 2]
            hidden = np.maximum(layers[-2][:, : self.sizes[-2]], 0)
            logits = layers[-1][:, low:high] + hidden @ np.array(weights[f"layer_{last}"][:, low:high])
            return value_logits(logits, 0, high - low, self.reference[t])

        return step
