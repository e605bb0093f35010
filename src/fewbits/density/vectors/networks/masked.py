"""A network in which each unit has a degree, and sees only inputs up to it (Germain et al. 2015).

Units are sorted by degree, so every mask is a staircase, and a unit is final as soon as its variable is drawn.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fewbits.density.vectors.networks.base import MOST_PARTS, Matrix, Network, Weights, layer
from fewbits.density.walk import Stepper
from fewbits.kernels.heads import surprises
from fewbits.kernels.layers import CHUNK_ROWS, drop, pull_back, spread, step_weights
from fewbits.runtime.threads import map_blocks


class MaskedNetwork(Network):
    """Layer 0 is the inputs and the last is the logits. `links` names the matrix between two layers."""

    def __init__(self, n_values: np.ndarray, usual: np.ndarray, hidden: Sequence[int], direct: bool) -> None:
        super().__init__(n_values, usual)
        self.degrees = self._degrees(hidden)
        self.sizes, last = list(map(len, self.degrees)), len(hidden) + 1
        self.links = {f"layer_{number}": (number - 1, number) for number in range(1, last + 1)}
        self.links |= {"direct": (0, last)} if direct and hidden else {}
        self.biases = {number: f"bias_{number}" for number in range(1, last)} | {last: "bias"}
        self.matrices = {name: Matrix.bias(self.sizes[number]) for number, name in self.biases.items()}
        for name, (source, target) in self.links.items():
            first = self.degrees[target].searchsorted(self.degrees[source])
            self.matrices[name] = Matrix(first, self.sizes[target], (target < last) / np.sqrt(max(len(first), 1)))
        self.row_size = sum(self.sizes)

    def _degrees(self, hidden: Sequence[int]) -> list[np.ndarray]:
        """A logit's degree is that of the variable before its own."""
        spread_out = [((np.arange(size) + 0.5) * (self.n_variables - 1) / size).astype(np.int64) for size in hidden]
        return [self.owners, *spread_out, self.owners - 1]

    def _task(self, values: np.ndarray, seed: int) -> tuple[Any, Any, Any]:
        """The inputs, the units to predict, and each variable's weight in the loss if that is not 1."""
        return (units := self.units(values)), units, None

    def _blank_layers(self, weights: Weights, n_rows: int) -> list[Any]:
        return [None, *(layer(n_rows, self.sizes[number], weights[name]) for number, name in self.biases.items())]

    def _spread(self, weights: Weights, name: str, layers: list[np.ndarray]) -> None:
        (source, target), matrix = self.links[name], self.matrices[name]
        spread(layers[target], layers[source], 0, weights[name], matrix.first, matrix.columns)

    def _forward(
        self, weights: Weights, layers: list[np.ndarray], dropout: float = 0.0, seed: int = 0, top: int = 0
    ) -> np.ndarray:
        for name, (_, target) in self.links.items():
            self._spread(weights, name, layers)
            if dropout and target < len(layers) - 1:
                drop(
                    layers[target],
                    dropout,
                    seed + target * 2**26 + top * layers[target].shape[1],
                    0.0,
                    1 / (1 - dropout),
                )
        return layers[-1]

    def logits(self, weights: Weights, units: np.ndarray) -> np.ndarray:
        return self._forward(weights, [units, *self._blank_layers(weights, len(units))[1:]])

    def learn(self, states: Weights, values: np.ndarray, dropout: float, seed: int, updates: Any) -> float:
        weights, n = {name: state[0] for name, state in states.items()}, len(values)
        layers = self._blank_layers(weights, n)
        layers[0], units, shares = self._task(values, seed)
        errors: list[Any] = [None, *map(np.empty_like, layers[1:-1]), layers[-1]]

        def forward_and_back(part: slice) -> float:
            own = [values[part] for values in layers]
            losses = surprises(self._forward(weights, own, dropout, seed, part.start), units[part], self.offsets)
            if shares is not None:
                losses *= shares[part]
                own[-1][:, : self.n_units] *= shares[part][:, self.owners]
            for number in range(len(layers) - 2, 0, -1):
                matrix = self.matrices[name := f"layer_{number + 1}"]
                reach = weights[name], matrix.first, matrix.columns, 1 / (1 - dropout)
                pull_back(errors[number][part], own[number], errors[number + 1][part], *reach)
            return float(losses.sum())

        def step(part: slice) -> None:
            for name, (source, target) in self.links.items():
                matrix = self.matrices[name]
                reach = matrix.first, matrix.columns, matrix.cuts[part.start], matrix.cuts[part.stop]
                step_weights(states[name], layers[source], errors[target], *reach, updates[name])

        loss = sum(map_blocks(forward_and_back, n, max(CHUNK_ROWS, -(-n // self.n_parts(n)))))
        map_blocks(step, MOST_PARTS, MOST_PARTS // self.n_parts(n))
        for number, name in self.biases.items():
            self.step_bias(states, name, errors[number], updates[name])
        return loss

    def loss(self, weights: Any, values: np.ndarray, own: slice, drop: Any, seed: int, like: Any) -> Any:
        inputs, units, shares = self._task(values, seed)
        layers = [like(inputs[own, : self.sizes[0]]), *(weights[name] for name in self.biases.values())]
        for name, (source, target) in self.links.items():
            seen = drop(layers[source].relu()) if source else layers[0]
            layers[target] = layers[target] + seen @ weights[name]
        losses = self.tensor_surprise(layers[-1], like(units[own, : self.n_units]), like)
        return (losses if shares is None else losses * like(shares[own])).sum()

    def stepper(self, weights: Weights, n_rows: int) -> Stepper:
        layers = self._blank_layers(weights, n_rows)
        ready = [degrees.searchsorted(np.arange(self.n_variables + 1)).tolist() for degrees in self.degrees]

        def step(t: int, previous: Any) -> np.ndarray:
            if t:
                layers[0] = self.own_units(t - 1, previous)
                for name, (source, target) in self.links.items():
                    low, high = ready[source][t - 1 : t + 1]
                    if low < high:
                        reach = weights[name][low:high], self.matrices[name].first[low:high], self.sizes[target]
                        spread(layers[target], layers[source], low if source else 0, *reach)
            return self.conditional(t, layers[-1])

        return step
