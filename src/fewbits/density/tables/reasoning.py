"""What a fitted network says of a block of rows. `values` is (rows, columns), with NaN for a hole."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit, softmax
from torch import Tensor

from fewbits.density.tables.columns import Numbers
from fewbits.density.tables.network import CURVES, TableNetwork
from fewbits.density.values import MISSING
from fewbits.density.walk import walk
from fewbits.kernels.heads import draw
from fewbits.training.devices import to_device

QUANTILES = (np.arange(16) + 0.5) / 16


class Conditional:
    """One column's distribution in each row. Rare categories, and numbers outside the known range, are left out."""

    def __init__(self, network: TableNetwork, t: int, outputs: Tensor) -> None:
        self.column, parts = network.columns[t], network.layout(t).parts(outputs)
        logits, means, sharpness = (own.flatten(0, -2).T.cpu().numpy().astype(float, order="C") for own in parts)
        self.means, self.scales = means[:, :, None], np.exp(-sharpness)[:, :, None]
        self.logits = logits if isinstance(self.column, Numbers) else np.ascontiguousarray(logits[:, :-1])

    def _quantiles(self, column: Numbers, shares: np.ndarray) -> np.ndarray:
        low, high = (expit((end - self.means) / self.scales) for end in column.ends)
        return column.at(self.means + self.scales * logit(low + (high - low) * shares))

    def drawn(self, generator: np.random.Generator, temperature: float) -> np.ndarray:
        units = np.full(n := len(self.logits), MISSING, np.int32)
        draw(self.logits, units, generator.random(n), float(temperature), np.zeros(n))
        if not isinstance(column := self.column, Numbers):
            return units
        curves = self._quantiles(column, expit(generator.logistic(size=(n, 1, 1)) * temperature))[:, :, 0]
        return np.c_[np.tile(column.values, (n, 1)), column.rounded(curves)][np.arange(n), units]

    def best(self, median: bool = False) -> np.ndarray:
        """The likeliest category; or the mean or median number."""
        if not isinstance(column := self.column, Numbers):
            return self.logits.argmax(axis=1)
        n, weights = len(self.logits), softmax(self.logits, axis=1)
        points = np.c_[np.tile(column.values, (n, 1)), self._quantiles(column, QUANTILES).reshape(n, -1)]
        weights = np.c_[weights[:, :-CURVES], weights[:, -CURVES:].repeat(len(QUANTILES), axis=1) / len(QUANTILES)]
        if median:
            return column.rounded(np.quantile(points, 0.5, axis=1, weights=weights, method="inverted_cdf"))
        return column.rounded(np.sum(points * weights, axis=1))


class Block:
    def __init__(self, network: TableNetwork, values: np.ndarray) -> None:
        self.network, self.values = network, values
        self.cells = torch.stack([self._encoded(t) for t in range(values.shape[1])], 1)

    def _encoded(self, t: int) -> Tensor:
        return to_device(self.network.columns[t].encode(self.values[:, t]), self.network.bias.device)

    def _heard(self, t: int | None = None) -> Tensor:
        cells = self.cells if t is None else self.cells[:, t, None]
        return self.network.heard(cells, cells[0] >= 0, t)

    def _judged(self, t: int, outputs: Tensor) -> np.ndarray:
        """Each cell's surprise, how far that is above the expected one, and its distance from the expected number."""
        layout, column, (_, places, shares) = self.network.layout(t), self.network.columns[t], self.cells[:, t]
        surprise, (logits, means, sharpness) = (
            layout.surprise(outputs, self.cells[:, t, None])[0],
            layout.parts(outputs),
        )
        logs = logits.log_softmax(0)
        weights, distance = logs.exp(), torch.zeros_like(surprise)
        if isinstance(column, Numbers):
            means, curves, rest = means[0].clamp(*column.ends), logits[-CURVES:].softmax(0), weights[-CURVES:].sum(0)
            spread = (means - (curves * means).sum(0)).square() + np.pi**2 / 3 * (-2 * sharpness[0]).exp()
            # The curves count as one normal curve of their variance, cut into steps of this cell's size.
            of_curves = ((2 * np.pi * np.e * (curves * spread).sum(0)).log() / 2 - shares).clamp(min=0) - rest.log()
            entropy = rest * of_curves - (weights * logs)[:-CURVES].sum(0)
            spikes = column.straightened(means.new_tensor(column.place(np.array(column.values))))
            expected = spikes @ weights[:-CURVES] + (weights[-CURVES:] * column.straightened(means)).sum(0)
            distance = column.straightened(places) - expected
        else:
            entropy = -(weights * logs).sum(0)
        found = torch.stack([surprise, (surprise - entropy).clamp(min=0), distance], 1).cpu().numpy()
        return np.where(np.isnan(self.values[:, t, None]), np.nan, found.astype(float))

    def _walk(self, choose: Callable[[int, Any], Any], heard: Tensor, places: list[int]) -> None:
        """`choose` returns what its column adds to what has been heard."""

        def step(n: int, previous: Any) -> Any:
            return self.network.outputs(self.network.hidden(heard.add_(previous) if n else heard), places[n])

        walk(step, choose, places)

    def _silence(self) -> Tensor:
        return self.cells.new_zeros(len(self.values), len(self.network.read))

    def judged(self) -> np.ndarray:
        """(rows, columns, 3): each cell given those before it; see `_judged`. A hole has NaN."""
        found = np.empty((*self.values.shape, 3))

        def choose(t: int, outputs: Tensor) -> Tensor:
            found[:, t] = self._judged(t, outputs)
            return self._heard(t)

        self._walk(choose, self._silence(), list(range(found.shape[1])))
        return found

    def filled(self, generator: np.random.Generator, temperature: float = 1.0, ahead: bool = True) -> np.ndarray:
        """Each hole drawn given the cells to its left and, if `ahead`, the known ones to its right."""
        holes = np.isnan(self.values)

        def choose(t: int, outputs: Tensor) -> Tensor:
            before = self._heard(t) if ahead else 0
            self.values[holes[:, t], t] = Conditional(self.network, t, outputs).drawn(generator, temperature)[
                holes[:, t]
            ]
            self.cells[:, t] = self._encoded(t)
            return self._heard(t) - before

        places = np.flatnonzero(holes.any(axis=0) | (not ahead)).tolist()
        self._walk(choose, self._heard() if ahead else self._silence(), places)
        return self.values

    def _best(self, t: int, outputs: Tensor, rows: np.ndarray, median: bool = False) -> np.ndarray:
        return Conditional(self.network, t, outputs[:, torch.from_numpy(rows)]).best(median)

    def likeliest(self) -> np.ndarray:
        """Each hole's best value given the known cells."""
        hidden, holes = self.network.hidden(self._heard()), np.isnan(self.values)
        for t in np.flatnonzero(holes.any(axis=0)).tolist():
            self.values[holes[:, t], t] = self._best(t, self.network.outputs(hidden, t), holes[:, t])
        return self.values

    def oddest(self) -> np.ndarray:
        """For each row, the column that is most surprising given all the others, and the value expected there."""
        network, heard, found = self.network, self._heard(), np.full((len(self.values), 2), np.nan)
        outputs = [network.outputs(network.hidden(heard - self._heard(t)), t) for t in range(self.values.shape[1])]
        # Where nothing is amiss, a little of the surprise itself keeps a certain cell from being named.
        excess = np.nan_to_num([self._judged(t, own) @ [0.02, 1, 0] for t, own in enumerate(outputs)], nan=-1)
        worst = excess.argmax(axis=0)
        for t, own in enumerate(outputs):
            if (rows := (worst == t) & (excess[t] >= 0)).any():
                found[rows, 0], found[rows, 1] = t, self._best(t, own, rows, median=True)
        return found
