"""The any-order network for tables. Rows lie along the last axis, and cells are (3, columns, rows); see `columns`.

A column has a logit for each exact value. A column of numbers also has a mixture of logistic curves over their places.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, silu

from fewbits.density.tables.columns import Column, Numbers
from fewbits.training.muon import MuonModule
from fewbits.training.products import linear

CURVES = 6
LOGIT_LIMIT = 30  # so that a softmax needs no maximum


class Layout:
    """Where some columns are among the inputs and outputs. The outputs are the logits, then means, then sharpnesses."""

    def __init__(self, columns: Sequence[Column], device: torch.device) -> None:
        exact = np.array([len(column.values) for column in columns])
        numeric = np.flatnonzero([isinstance(column, Numbers) for column in columns])
        sizes = exact + 1
        sizes[numeric] += CURVES - 1
        self.bounds, self.n_units = np.r_[0, sizes.cumsum()], int(sizes.sum())
        self.n_outputs = self.n_units + 2 * CURVES * len(numeric)
        ends = np.reshape([column.ends for column in columns if isinstance(column, Numbers)], (-1, 2, 1))
        curves = (self.bounds[numeric + 1, None] + np.arange(-CURVES, 0)).ravel()
        owners, starts = np.arange(len(columns)).repeat(sizes), self.bounds[:-1, None]
        self.numeric, self.exact, self.starts, self.owners, self.curves, self.ends = (
            torch.tensor(own, device=device)
            for own in (numeric, exact[:, None], starts, owners, curves, np.float32(ends))
        )

    def inputs(self, cells: Tensor, seen: Tensor) -> Tensor:
        """One for each unit. Those of a number's curves tell its place, held to the range of the training rows."""
        units = cells[0].long()
        seen = (seen & (units >= 0)).float()
        found = cells.new_zeros(self.n_units, cells.shape[2])
        found.scatter_(0, self.starts + units.clamp(min=0), seen * (units < self.exact))
        x = cells[1, self.numeric].clamp(self.ends[:, 0], self.ends[:, 1])
        forms = torch.stack([torch.ones_like(x), x, x.abs() - 0.8, (2 * x).tanh(), (x - 1).relu(), (-x - 1).relu()], 1)
        return found.index_copy_(0, self.curves, (forms * seen[self.numeric, None]).flatten(0, 1))

    def parts(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits; and means and log sharpnesses, as (numbers, curves, rows)."""
        means, sharpness = outputs[self.n_units :].unflatten(0, (-1, 2, CURVES)).unbind(1)
        return outputs[: self.n_units].clamp(-LOGIT_LIMIT, LOGIT_LIMIT), means, sharpness.clamp(-3, 7)

    def surprise(self, outputs: Tensor, cells: Tensor) -> Tensor:
        """−log p of each cell, and 0 for a hole."""
        (logits, means, sharpness), units = self.parts(outputs), cells[0].long()
        own = logits.gather(0, self.starts + units.clamp(min=0))
        spikes = own[self.numeric].masked_fill((units == self.exact)[self.numeric], -1e30)
        places, shares = cells[1:, self.numeric, None]
        centre, log_width = (places - means) * sharpness.exp(), shares + sharpness
        width = log_width.clamp(min=-15).exp()
        # σ(b) − σ(a) = σ(b)·σ(−a)·(1 − e^(a − b)), which keeps its precision far out in the tails.
        bins = logsigmoid(width / 2 + centre) + logsigmoid(width / 2 - centre) + (-(-width).expm1()).log()
        curves = logits[self.curves].view_as(bins) + bins + (log_width + 15).clamp(max=0)
        own = (own + cells[2]).index_copy(0, self.numeric, torch.cat([curves, spikes[:, None]], 1).logsumexp(1))
        return (torch.zeros_like(own).index_add(0, self.owners, logits.exp()).log() - own) * (units >= 0)


class TableNetwork(MuonModule):
    adam_rates: ClassVar = {"read": 1, "write": 0.5}

    def __init__(self, columns: Sequence[Column], width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.columns, self.dropout, whole = columns, dropout, Layout(columns, torch.device("cpu"))
        self.read = nn.Parameter(torch.randn(width, whole.n_units) * 0.7 / len(columns) ** 0.5)
        self.layers = nn.ParameterList(torch.randn(width, width) * 0.5 / width**0.5 for _ in range(depth))
        self.biases = nn.Parameter(torch.zeros(depth * width + width))
        self.write, self.bias = (
            nn.Parameter(torch.zeros(whole.n_outputs, width)),
            nn.Parameter(torch.zeros(whole.n_outputs)),
        )
        spread = torch.stack([torch.linspace(-1.2, 1.2, CURVES), torch.full((CURVES,), 0.9)])
        self.bias.data[whole.n_units :].view(-1, 2, CURVES).copy_(spread)
        self._layouts: dict[Any, Layout] = {}

    def start_from(self, units: np.ndarray) -> None:
        """Give each unit its share of these (rows, columns)."""
        whole = self.layout()
        counts = np.bincount((units + whole.bounds[:-1])[units >= 0].astype(int), minlength=whole.n_units) + 0.2
        curves = whole.curves.view(-1, CURVES).numpy()
        counts[curves] = counts[curves[:, :1]] / CURVES
        self.bias.data[: whole.n_units] = torch.tensor(np.log(counts / len(units)))

    def layout(self, t: int | None = None) -> Layout:
        """Of column t alone, or of all."""
        if (key := (t, self.bias.device)) not in self._layouts:
            self._layouts[key] = Layout(self.columns if t is None else [self.columns[t]], self.bias.device)
        return self._layouts[key]

    def heard(self, cells: Tensor, seen: Tensor, t: int | None = None) -> Tensor:
        """What the seen cells add to the first layer, as (rows, width). With t, they are of that column alone."""
        weights = self.read if t is None else self.read[:, slice(*self.layout().bounds[t : t + 2])]
        return linear(self.layout(t).inputs(cells, seen).T, weights)

    def hidden(self, heard: Tensor) -> Tensor:
        first, *biases = self.biases.view(-1, heard.shape[1])
        x = heard + first
        for weights, bias in zip(self.layers, biases):
            change = silu(linear(x, weights, bias))
            if self.training:  # rand is several times quicker than PyTorch's own dropout
                change = change * torch.rand_like(change).ge_(self.dropout).div_(1 - self.dropout)
            x = x + change
        return x

    def outputs(self, hidden: Tensor, t: int | None = None) -> Tensor:
        rows: Any = slice(None)
        if t is not None:
            whole, before = self.layout(), sum(isinstance(column, Numbers) for column in self.columns[:t])
            shapes = whole.n_units + 2 * CURVES * before + np.arange(self.layout(t).n_outputs - self.layout(t).n_units)
            rows = np.r_[slice(*whole.bounds[t : t + 2]), shapes]
        return linear(self.write[rows] * (4 / hidden.shape[1] ** 0.5), hidden) + self.bias[rows, None]

    def forward(self, cells: Tensor, seen: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        """The surprise of every cell, given the seen ones."""
        return self.layout().surprise(self.outputs(self.hidden(self.heard(cells + noise, seen))), cells)
