"""How far a row's numbers are from those of other rows, measured without storing any row.

The rows are gathered into groups of near neighbours, and only each group's mean is kept. This is microaggregation.
"""

import numpy as np
import torch

from fewbits.density.tables.data.numbers import Numbers
from fewbits.density.tables.schema import Schema

GROUP_SIZE = 10
MIN_SQUARED_DISTANCE = 0.01


def numeric_columns(schema: Schema) -> dict[int, Numbers]:
    return {c: column for c, column in enumerate(schema.columns) if isinstance(column, Numbers)}


def standardised(schema: Schema, values: np.ndarray) -> np.ndarray:
    """The numeric columns, in standard deviations. Codes such as 9999 are missing."""
    numeric = numeric_columns(schema)
    points = np.empty((len(values), len(numeric)), np.float32)
    for i, (c, column) in enumerate(numeric.items()):
        amounts = np.where(np.isin(values[:, c], column.codes_apart), np.nan, values[:, c])
        points[:, i] = ((amounts - column.warp[0]) / column.deviation).clip(-1e6, 1e6)
    return points


def group_means(points: np.ndarray) -> np.ndarray:
    """The outermost point that is left takes its nearest, again and again. Copies of a point count once."""
    if not points.shape[1]:
        return points[:1]
    points = np.unique(np.nan_to_num(points), axis=0)
    means = []
    while len(points) >= 2 * GROUP_SIZE:
        outermost = np.square(points - points.mean(axis=0)).sum(axis=1).argmax()
        distances = np.square(points - points[outermost]).sum(axis=1)
        group = distances.argpartition(GROUP_SIZE)[:GROUP_SIZE]
        means.append(points[group].mean(axis=0))
        points = np.delete(points, group, axis=0)
    return np.array([*means, points.mean(axis=0)])


def log_distances(points: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of each point's squared distance to its nearest centre, and each column's share of that.

    The known columns stand in for the missing ones.
    """
    known, points = np.isfinite(points), np.nan_to_num(points)
    queries = torch.tensor(np.c_[known, -2 * points])
    keys = torch.tensor(np.c_[centres**2, centres])
    nearest = (queries @ keys.T).numpy().argmin(axis=1)
    squares = np.square(points - centres[nearest], dtype=float) * known
    totals = squares.sum(axis=1)
    scaled_up = totals * known.shape[1] / known.sum(axis=1).clip(min=1)
    return np.log(scaled_up + MIN_SQUARED_DISTANCE), squares / (totals[:, None] + 1e-30)
