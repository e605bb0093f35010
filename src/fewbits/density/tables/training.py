"""The size of a table's network, and its task: predict the unseen variables from a random set of seen ones."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.network import TableNetwork
from fewbits.density.tables.rules import Equation
from fewbits.density.tables.schema import Schema, without_wild
from fewbits.density.vectors.networks.any_order import random_masks
from fewbits.io.model_files import digest
from fewbits.training import ranks
from fewbits.training.devices import to_device

ORDERED_SHARE = 0.3  # of the tasks follow the schema's order, which scoring and sampling use
FEW_ROWS, MANY_ROWS = 50, 20_000
STEP_CELLS = 2**18  # tasks times variables, at most
WIDE = 200  # variables


@dataclass
class Settings:
    width: int
    dropout: float
    noise: float  # on the positions of the seen numbers
    decay: float
    tasks: float  # in a step
    steps: float
    components: int = 6

    @classmethod
    def for_shape(cls, n_rows: int, n_variables: int) -> Self:
        def between(for_few: float, for_many: float) -> float:
            logs = np.log([FEW_ROWS, MANY_ROWS]), np.log([for_few, for_many])
            return float(np.exp(np.interp(np.log(n_rows), *logs)))

        width = max(between(128, 192), min(2 * n_variables, n_rows, 1024))
        too_wide = n_variables > max(WIDE, n_rows)  # so few rows can teach little about each column
        return cls(
            width=64 if too_wide else 32 * round(width / 32),
            dropout=between(0.4, 0.02),
            noise=between(0.15, 0.01),
            decay=between(1.0, 0.03),
            tasks=min(between(256, 768), STEP_CELLS / n_variables),
            steps=between(200, 1600),
            components=2 if too_wide else 16 if n_rows >= MANY_ROWS / 2 and n_variables <= 32 else 6,
        )


def _encoded(schema: Schema, values: np.ndarray) -> np.ndarray:
    """(rows, variables, 3). A remainder that is wild or breaks its rule is not learned from, nor is its target."""
    missing = np.isnan(values)
    values = without_wild(schema.columns, values)
    states = schema.expand(values)
    for t, variable in enumerate(schema.variables):
        equation = schema.equation_for(variable.column)
        if variable.role == "pattern" and schema.missing:
            states[:, t] = schema.missing.pattern_of(missing)
        elif variable.role == "remainder" and equation and isinstance(variable.codec, Numbers):
            wrong = variable.codec.is_wild(states[:, t]) | equation.broken(values.T)
            states[wrong, t] = states[wrong, schema.index["cell", variable.column]] = np.nan
    return np.stack([variable.codec.encode(states[:, t]).T for t, variable in enumerate(schema.variables)], axis=1)


def _masks(schema: Schema, known: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Which variables each row sees, and the weight of each other one's loss."""
    seen, weights = random_masks(generator, len(known), known.shape[1], int(ORDERED_SHARE * len(known)))
    if schema.missing:  # only sampling sees the pattern, and it asks for it when little else is known
        weights[:, 0] *= (seen.sum(axis=1) <= 2) & ~np.any(seen & ~known, axis=1)
        seen[:, 0] &= generator.random(len(seen)) < 0.5

    # What follows exactly from the seen variables is computed, and never asked of the network.
    given = seen & known
    for rule in schema.rules:
        if isinstance(rule, Equation):
            members = [schema.index["remainder", rule.target], *(schema.index["cell", c] for c in rule.members)]
            weights[:, members] *= given[:, members].sum(axis=1, keepdims=True) < len(members) - 1
    for t, variable in enumerate(schema.variables):
        if variable.role in ("weekday", "time"):
            weights[:, t] *= ~given[:, schema.index["cell", variable.column]]
    return seen, weights


def _loss(
    schema: Schema, network: TableNetwork, cells: np.ndarray, seed: int, part: slice = slice(None), noise: float = 0.0
) -> Tensor:
    """An estimate of the mean −log p of the encoded rows, or this `part` of its sum."""
    generator = np.random.default_rng(seed)
    cells = generator.permutation(cells)
    seen, weights = _masks(schema, cells[:, :, 0] >= 0, generator)
    jitter = np.zeros_like(cells)
    jitter[:, :, 1] = noise * generator.standard_normal(seen.shape, np.float32)

    def on_device(array: np.ndarray) -> Tensor:
        return to_device(np.ascontiguousarray(array[part].T), network.bias.device)

    return (network(on_device(cells), on_device(seen), on_device(jitter)) * on_device(weights)).sum() / len(cells)


class Tasks:
    """The encoded rows. In a small table each row is set several tasks a step, so that the gradient is as steady."""

    def __init__(self, schema: Schema, settings: Settings, train: np.ndarray, valid: np.ndarray) -> None:
        self.schema, self.noise = schema, settings.noise
        self.train, self.valid = _encoded(schema, train), _encoded(schema, valid)
        self.train_copies = max(1, round(settings.tasks / len(train)))
        self.valid_copies = int(np.ceil(settings.tasks / len(valid)))

    def loss(self, network: TableNetwork, batch: np.ndarray, seed: int) -> Tensor:
        part, weight = ranks.share_of(len(batch) * self.train_copies)
        cells = self.train[batch].repeat(self.train_copies, axis=0)
        return _loss(self.schema, network, cells, seed, part, self.noise) * weight

    @torch.no_grad()
    def validation_loss(self, network: TableNetwork) -> float:
        return float(_loss(self.schema, network, self.valid.repeat(self.valid_copies, axis=0), 0))

    def digest(self) -> str:
        return digest(None, {"train": self.train, "valid": self.valid})
