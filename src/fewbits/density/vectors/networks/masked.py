"""A network in which each unit has a degree, and sees only inputs up to it (Germain et al. 2015).

Units are sorted by degree, so every mask is a staircase, and a unit is final as soon as its variable is drawn.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fewbits.density.vectors.networks.base import (
    MAX_PARTS,
    Network,
    Staircase,
    Step,
    TorchContext,
    Weights,
    empty_layer,
    new_layer,
)
from fewbits.density.walk import Stepper
from fewbits.kernels.heads import cross_entropy
from fewbits.kernels.layers import dense_backward, dense_forward, dense_step, dropout, sparse_forward, sparse_step
from fewbits.runtime.threads import map_blocks

if TYPE_CHECKING:
    from torch import Tensor

MIN_PART_ROWS = 32
LAYER_SEED_GAP = 2**26  # dropout hashes consecutive numbers, so each layer needs a range of its own


class Task(NamedTuple):
    """A batch as the network sees it. `loss_weights` is (rows, variables), or None for all ones."""

    inputs: np.ndarray
    targets: np.ndarray
    loss_weights: np.ndarray | None = None


class MaskedNetwork(Network):
    """Layer 0 is the inputs and the last is the logits. `links` gives the two layers that each matrix joins."""

    def __init__(self, n_values: np.ndarray, reference: np.ndarray, hidden: Sequence[int], direct: bool) -> None:
        super().__init__(n_values, reference)
        self.degrees = self._degrees(hidden)
        self.sizes = [len(degrees) for degrees in self.degrees]
        self.row_size = sum(self.sizes)
        last = len(hidden) + 1
        self.links = {f"layer_{number}": (number - 1, number) for number in range(1, last + 1)}
        if direct and hidden:
            self.links["direct"] = 0, last
        self.biases = {number: f"bias_{number}" for number in range(1, last)} | {last: "bias"}
        self.matrices = {name: Staircase.bias(self.sizes[number]) for number, name in self.biases.items()}
        for name, (source, target) in self.links.items():
            first = self.degrees[target].searchsorted(self.degrees[source])
            init_scale = max(len(first), 1) ** -0.5 if target < last else 0.0
            self.matrices[name] = Staircase(first, self.sizes[target], init_scale)

    def _degrees(self, hidden: Sequence[int]) -> list[np.ndarray]:
        """Hidden degrees are evenly spread. A logit's degree is that of the variable before its own."""
        spread = [((np.arange(size) + 0.5) * (self.n_variables - 1) / size).astype(np.int64) for size in hidden]
        return [self.unit_variables, *spread, self.unit_variables - 1]

    def _task(self, values: np.ndarray, seed: int) -> Task:
        units = self.one_hot(values)
        return Task(units, units)

    def _new_layers(self, weights: Weights, inputs: np.ndarray) -> list[np.ndarray]:
        """The inputs, and then each layer at its bias."""
        later = [new_layer(len(inputs), self.sizes[number], weights[name]) for number, name in self.biases.items()]
        return [inputs, *later]

    def _forward(
        self, weights: Weights, layers: list[np.ndarray], drop_share: float = 0.0, seed: int = 0, first_row: int = 0
    ) -> np.ndarray:
        """Fill the layers in, and return the logits."""
        for name, (source, target) in self.links.items():
            first, out = self.matrices[name].first, layers[target]
            if source:
                dense_forward(out, layers[source], weights[name], first, self.sizes[target])
            else:
                sparse_forward(out, layers[source], 0, weights[name], first, self.sizes[target])
            if target < len(layers) - 1:
                np.maximum(out, 0, out=out)
                if drop_share:
                    layer_seed = seed + target * LAYER_SEED_GAP + first_row * out.shape[1]
                    dropout(out, drop_share, layer_seed, 0.0, 1 / (1 - drop_share))
        return layers[-1]

    def logits(self, weights: Weights, units: np.ndarray) -> np.ndarray:
        return self._forward(weights, self._new_layers(weights, units))

    def train_step(self, states: Weights, step: Step) -> float:
        weights = {name: state[0] for name, state in states.items()}
        task = self._task(step.values, step.seed)
        n_rows, last = len(step.values), len(self.sizes) - 1
        layers = [task.inputs, *(empty_layer(n_rows, size) for size in self.sizes[1:])]
        # cross_entropy turns the logits into their gradient.
        gradients = {number: empty_layer(n_rows, self.sizes[number]) for number in range(1, last)} | {
            last: layers[last]
        }

        def forward_and_backward(rows: slice) -> float:
            for number, name in self.biases.items():  # here, so that the rows start in this thread's cache
                layers[number][rows] = weights[name]
            logits = self._forward(weights, [layer[rows] for layer in layers], step.dropout, step.seed, rows.start)
            losses = cross_entropy(logits, task.targets[rows], self.offsets)
            if task.loss_weights is not None:
                losses *= task.loss_weights[rows]
                logits[:, : self.n_units] *= task.loss_weights[rows][:, self.unit_variables]
            for number in range(last - 1, 0, -1):
                name = f"layer_{number + 1}"
                first, size = self.matrices[name].first, self.sizes[number + 1]
                below, above = gradients[number][rows], gradients[number + 1][rows]
                below[:] = 0
                dense_backward(below, layers[number][rows], above, weights[name], first, size, 1 / (1 - step.dropout))
            return float(losses.sum())

        def update(parts: slice) -> None:
            if parts.start == 0:
                for number, name in self.biases.items():
                    self.step_bias(states, name, gradients[number], step.bias_update)
            for name, (source, target) in self.links.items():
                matrix = self.matrices[name]
                extent = matrix.first, matrix.n_columns, matrix.part_bounds[parts.start], matrix.part_bounds[parts.stop]
                step_matrix = dense_step if source else sparse_step
                step_matrix(states[name], layers[source], gradients[target], *extent, step.weight_update)

        n_parts = self.n_parts(n_rows)
        loss = sum(map_blocks(forward_and_backward, n_rows, max(MIN_PART_ROWS, math.ceil(n_rows / n_parts))))
        # The work of a part depends on which inputs are active, so each thread takes several small ones.
        map_blocks(update, MAX_PARTS, MAX_PARTS if n_parts == 1 else max(1, MAX_PARTS // n_parts // 4))
        return loss

    def torch_loss(self, weights: Mapping[str, "Tensor"], step: Step, context: TorchContext) -> "Tensor":
        task, rows = self._task(step.values, step.seed), context.rows
        layers = [context.tensor(task.inputs[rows, : self.sizes[0]])]
        layers += [weights[name] for name in self.biases.values()]
        for name, (source, target) in self.links.items():
            activations = context.dropout(layers[source].relu()) if source else layers[0]
            layers[target] = layers[target] + activations @ weights[name]
        losses = self.torch_cross_entropy(layers[-1], context.tensor(task.targets[rows, : self.n_units]), context)
        if task.loss_weights is not None:
            losses = losses * context.tensor(task.loss_weights[rows])
        return losses.sum()

    def stepper(self, weights: Weights, n_rows: int) -> Stepper:
        layers = self._new_layers(weights, np.empty((n_rows, 0), np.float32))
        # In each layer, the units before n_final[layer][t] depend only on the variables before t.
        n_final = [degrees.searchsorted(np.arange(self.n_variables + 1)).tolist() for degrees in self.degrees]

        def step(t: int, previous: np.ndarray | None) -> np.ndarray:
            if previous is not None:
                layers[0] = self.variable_one_hot(t - 1, previous)
                for name, (source, target) in self.links.items():
                    low, high = n_final[source][t - 1 : t + 1]
                    if low < high:
                        rows = weights[name][low:high], self.matrices[name].first[low:high], self.sizes[target]
                        sparse_forward(layers[target], layers[source], low if source else 0, *rows)
            return self.value_logits(t, layers[-1])

        return step
