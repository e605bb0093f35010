"""Whether drawn rows lie closer to the training rows than other real rows do."""

from collections.abc import Sequence

import numpy as np
import torch

from fewbits.density.tables.columns import Column, Numbers
from fewbits.runtime.threads import blocks

COMPARED_CELLS = 2**29  # pairs of rows, times columns


def nearest_distances(columns: Sequence[Column], rows: np.ndarray, train: np.ndarray) -> np.ndarray:
    """From each row to its nearest in `train`, as a mean over columns. Categories that differ are 1 apart, and so are
    numbers four deviations apart. A hole differs from everything but a hole.
    """
    numeric = np.array([isinstance(column, Numbers) for column in columns])

    def points(values: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        places = np.stack([c.place(v) / 4 if isinstance(c, Numbers) else v for c, v in zip(columns, values.T)], axis=1)
        found = np.nan_to_num(places, nan=-1).astype(np.float32)
        return torch.tensor(found[:, numeric]).contiguous(), torch.tensor(found[:, ~numeric]).contiguous()

    own, nearest = points(rows), torch.full((len(rows),), torch.inf)
    for part in blocks(len(train), 4096):
        numbers, categories = (torch.cdist(a, b, p) for a, b, p in zip(own, points(train[part]), (1, 0)))
        nearest = nearest.minimum((numbers + categories).amin(1))
    return nearest.numpy() / len(columns)
