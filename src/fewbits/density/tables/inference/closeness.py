"""Whether sampled rows lie closer to the training rows than other real rows do."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fewbits.density.tables.data.frames import Column
from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.inference.block import Sampler
from fewbits.density.tables.inference.joint import Joint
from fewbits.runtime.threads import blocks

COMPARED_CELLS = 2**29  # pairs of rows, times columns
MAX_COMPARED_ROWS = 500


def closeness(joint: Joint, train: np.ndarray, held_out: np.ndarray, sampler: Sampler) -> dict[str, np.ndarray]:
    """The distances to the training rows, of some held-out rows and of as many samples."""
    held_out = held_out[: np.clip(COMPARED_CELLS // (2 * train.size), 20, MAX_COMPARED_ROWS)]
    sampled = joint.sample(len(held_out), sampler)
    of_sampled, of_held_out = np.split(_nearest_distances(joint.schema.columns, np.r_[sampled, held_out], train), 2)
    return {"drawn": of_sampled, "held_out": of_held_out}


def _nearest_distances(columns: Sequence[Column], rows: np.ndarray, train: np.ndarray) -> np.ndarray:
    """From each row to its nearest in `train`, as a mean over columns.

    Categories that differ are 1 apart, and so are numbers four deviations apart.
    """
    numeric = np.array([isinstance(column, Numbers) for column in columns])

    def points(values: np.ndarray) -> tuple[Tensor, Tensor]:
        scaled = [c.position(cells) / 4 if isinstance(c, Numbers) else cells for c, cells in zip(columns, values.T)]
        table = np.nan_to_num(np.stack(scaled, axis=1), nan=-1).astype(np.float32)
        return torch.tensor(table[:, numeric]).contiguous(), torch.tensor(table[:, ~numeric]).contiguous()

    numbers, categories = points(rows)
    nearest = torch.full((len(rows),), torch.inf)
    for part in blocks(len(train), 4096):
        train_numbers, train_categories = points(train[part])
        distances = torch.cdist(numbers, train_numbers, 1) + torch.cdist(categories, train_categories, 0)
        nearest = nearest.minimum(distances.amin(1))
    return nearest.numpy() / len(columns)
