"""The any-order network for tables: told which variables are seen, it predicts all the others.

Rows lie along the last axis, and `cells` is (3, variables, rows). A cell is its *unit*: one of the variable's exact
values, one past them for any other, or −1 if it is missing; a number's *position*, on a scale where the variable is
roughly normal; and the log of its bin's width on that scale or, for a rare category, of its share of their one unit.

A variable has a logit for each exact value. A number also has a mixture of logistics over its positions.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from fewbits.density.heads import log_logistic_bin
from fewbits.density.tables.data.frames import Column
from fewbits.density.tables.data.numbers import Numbers
from fewbits.training.muon import MuonModule
from fewbits.training.products import linear

LOGIT_LIMIT = 30  # so that a softmax needs no maximum


def _basis(x: Tensor, n: int) -> Tensor:
    """n functions of the positions x, as (numbers, n, rows). Those past the sixth are soft steps."""
    forms = [torch.ones_like(x), x]
    if n > 2:
        forms += [x.abs() - 0.8, (2 * x).tanh(), (x - 1).relu(), (-x - 1).relu()]
    if n > 6:
        forms += [(n / 3 * (x - edge)).tanh() / 2 for edge in np.linspace(-1.8, 1.8, n - 6).tolist()]
    return torch.stack(forms[:n], 1)


class Layout:
    """Where some variables are among the inputs and outputs. The outputs are logits, then means and log precisions."""

    def __init__(self, codecs: Sequence[Column], n_components: int, device: torch.device) -> None:
        n_exact = np.array([len(codec.values) for codec in codecs])
        numeric = np.flatnonzero([isinstance(codec, Numbers) for codec in codecs])
        sizes = n_exact + 1
        sizes[numeric] += n_components - 1
        self.n_components = n_components
        self.bounds = np.r_[0, sizes.cumsum()]
        self.n_units = int(sizes.sum())
        self.n_outputs = self.n_units + 2 * n_components * len(numeric)
        self.shape_starts = self.n_units + 2 * n_components * numeric.searchsorted(np.arange(len(codecs) + 1))

        ends = np.reshape([codec.ends for codec in codecs if isinstance(codec, Numbers)], (-1, 2, 1))
        components = self.bounds[numeric + 1, None] + np.arange(-n_components, 0)
        self.numeric = torch.tensor(numeric, device=device)
        self.n_exact = torch.tensor(n_exact[:, None], device=device)
        self.starts = torch.tensor(self.bounds[:-1, None], device=device)
        self.owners = torch.tensor(np.arange(len(codecs)).repeat(sizes), device=device)
        self.components = torch.tensor(components.ravel(), device=device)
        self.ends = torch.tensor(ends.astype(np.float32), device=device)

    def inputs(self, cells: Tensor, seen: Tensor) -> Tensor:
        """One for each unit. Those of a number's components tell its position, clamped to the training range."""
        units = cells[0].long()
        seen = (seen & (units >= 0)).float()
        inputs = cells.new_zeros(self.n_units, cells.shape[2])
        inputs.scatter_(0, self.starts + units.clamp(min=0), seen * (units < self.n_exact))
        if not len(self.numeric):
            return inputs
        positions = cells[1, self.numeric].clamp(self.ends[:, 0], self.ends[:, 1])
        basis = _basis(positions, self.n_components) * seen[self.numeric, None]
        return inputs.index_copy_(0, self.components, basis.flatten(0, 1))

    def parts(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits; and means and log precisions, as (numbers, components, rows)."""
        means, log_precisions = outputs[self.n_units :].unflatten(0, (-1, 2, self.n_components)).unbind(1)
        return outputs[: self.n_units].clamp(-LOGIT_LIMIT, LOGIT_LIMIT), means, log_precisions.clamp(-3, 7)

    def surprise(self, outputs: Tensor, cells: Tensor) -> Tensor:
        """−log p of each cell, and 0 for a missing one."""
        logits, means, log_precisions = self.parts(outputs)
        units = cells[0].long()
        unit_logits = logits.gather(0, self.starts + units.clamp(min=0))
        log_masses = unit_logits + cells[2]
        if len(self.numeric):
            spikes = unit_logits[self.numeric].masked_fill((units == self.n_exact)[self.numeric], -1e30)
            positions, log_widths = cells[1:, self.numeric, None]
            bins = log_logistic_bin((positions - means) * log_precisions.exp(), log_widths + log_precisions)
            mixture = logits[self.components].view_as(bins) + bins
            log_masses = log_masses.index_copy(0, self.numeric, torch.cat([mixture, spikes[:, None]], 1).logsumexp(1))
        log_totals = torch.zeros_like(log_masses).index_add(0, self.owners, logits.exp()).log()
        return (log_totals - log_masses) * (units >= 0)


class TableNetwork(MuonModule):
    adam_rates: ClassVar = {"read": 1, "write": 0.5}

    def __init__(self, codecs: Sequence[Column], width: int, depth: int, n_components: int, dropout: float) -> None:
        super().__init__()
        self.codecs, self.n_components, self.dropout = codecs, n_components, dropout
        whole = Layout(codecs, n_components, torch.device("cpu"))
        self.read = nn.Parameter(torch.randn(width, whole.n_units) * 0.7 / len(codecs) ** 0.5)
        self.layers = nn.ParameterList(torch.randn(width, width) * 0.5 / width**0.5 for _ in range(depth))
        self.biases = nn.Parameter(torch.zeros(depth * width + width))
        self.write = nn.Parameter(torch.zeros(whole.n_outputs, width))
        self.bias = nn.Parameter(torch.zeros(whole.n_outputs))
        reach = min(n_components / 5, 1.8)
        log_precision = 0.9 + np.log(max(1, n_components / 6))
        shapes = torch.stack([torch.linspace(-reach, reach, n_components), torch.full((n_components,), log_precision)])
        self.bias.data[whole.n_units :].view(-1, 2, n_components).copy_(shapes)
        self._layouts: dict[tuple[int | None, torch.device], Layout] = {}

    def start_from(self, units: np.ndarray) -> None:
        """Give each unit its share of these (rows, variables)."""
        whole = self.layout()
        counts = np.bincount((units + whole.bounds[:-1])[units >= 0].astype(int), minlength=whole.n_units) + 0.2
        components = whole.components.view(-1, self.n_components).numpy()
        counts[components] = counts[components[:, :1]] / self.n_components
        self.bias.data[: whole.n_units] = torch.tensor(np.log(counts / len(units)))

    def layout(self, t: int | None = None) -> Layout:
        """Of variable t alone, or of all."""
        key = t, self.bias.device
        if key not in self._layouts:
            codecs = self.codecs if t is None else [self.codecs[t]]
            self._layouts[key] = Layout(codecs, self.n_components, self.bias.device)
        return self._layouts[key]

    def pre_activation(self, cells: Tensor, seen: Tensor, t: int | None = None) -> Tensor:
        """What the seen cells add to the first layer, as (rows, width). With t, they are of that variable alone."""
        weights = self.read if t is None else self.read[:, slice(*self.layout().bounds[t : t + 2])]
        return linear(self.layout(t).inputs(cells, seen).T, weights)

    def hidden(self, pre_activation: Tensor) -> Tensor:
        first, *biases = self.biases.view(-1, pre_activation.shape[1])
        x = pre_activation + first
        for weights, bias in zip(self.layers, biases):
            if not torch.is_grad_enabled():
                x += silu(linear(x, weights, bias), inplace=True)
                continue
            change = silu(linear(x, weights, bias))
            if self.training:  # rand is several times quicker than PyTorch's own dropout
                change = change * torch.rand_like(change).ge_(self.dropout).div_(1 - self.dropout)
            x = x + change
        return x

    def outputs(self, hidden: Tensor, t: int | None = None) -> Tensor:
        """As (outputs, rows), for variable t alone or for all."""
        weights: Tensor = self.write
        bias: Tensor = self.bias
        if t is not None:
            whole = self.layout()
            rows = np.r_[slice(*whole.bounds[t : t + 2]), slice(*whole.shape_starts[t : t + 2])]
            weights, bias = weights[rows], bias[rows]
        return linear(weights * (4 / hidden.shape[1] ** 0.5), hidden) + bias[:, None]

    def forward(self, cells: Tensor, seen: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        """The surprise of every cell, given the seen ones."""
        return self.layout().surprise(self.outputs(self.hidden(self.pre_activation(cells + noise, seen))), cells)
