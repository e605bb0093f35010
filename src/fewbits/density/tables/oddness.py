"""How odd a row is, which is what p-values rank.

Log p alone would favour rows that are easy to predict, and forgive numbers in a heavy tail. So a cell counts by its
surprise beyond the expected, and a number also by its squared error. A row's numbers count once more together, by their
distance from rows that the model drew.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fewbits.density.tables.columns import Column, Numbers

LEAST_SCALE = 0.1  # standard deviations
DISTANCE_WEIGHT = 2
GROUPS, GROUP_ROWS = 4, 384  # of drawn rows; the nearest of each group stand in for the four nearest of all


def standardised(columns: Sequence[Column], values: np.ndarray) -> np.ndarray:
    """The columns of numbers."""
    own = [(v - c.warp[0]) / c.deviation for c, v in zip(columns, values.T) if isinstance(c, Numbers)]
    return np.reshape(own, (-1, len(values))).T.clip(-1e6, 1e6).astype(np.float32)


@dataclass
class Oddness:
    """`judged` comes from `Block.judged`, and `points` from `standardised`."""

    scales: np.ndarray
    usual: np.ndarray
    drawn: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, judged: np.ndarray, points: np.ndarray, drawn: np.ndarray, numeric: np.ndarray) -> "Oddness":
        """Scaled to ordinary rows."""
        counts = np.isfinite(judged[:, :, 0]).sum(axis=0).clip(min=1)
        scales = np.sqrt(np.nansum(judged[:, :, 2] ** 2, axis=0) / counts + LEAST_SCALE**2)
        self = cls(scales, np.zeros(len(scales)), drawn, np.zeros(()))
        self.usual = self._of_cells(judged).sum(axis=0) / counts
        of_numbers = np.median(self._of_cells(judged)[:, numeric].sum(axis=1)) * numeric.mean()
        self.weight = np.asarray(DISTANCE_WEIGHT * of_numbers / (np.median(self._distances(points)) + LEAST_SCALE**2))
        return self

    def _of_cells(self, judged: np.ndarray) -> np.ndarray:
        """A hole counts as usual, so that it cannot hide an odd row."""
        found = judged[:, :, 1] + (judged[:, :, 2] / self.scales) ** 2
        return np.where(np.isnan(found), self.usual, found)

    def _distances(self, points: np.ndarray) -> np.ndarray:
        known, points = np.isfinite(points), np.nan_to_num(points)
        ours, theirs = torch.tensor(np.c_[known, -2 * points]), torch.tensor(np.c_[self.drawn**2, self.drawn])
        nearest = (ours @ theirs.T).unflatten(1, (GROUPS, -1)).amin(2).mean(1).numpy()
        return (nearest + np.sum(points**2, axis=1)).clip(min=0) * known.shape[1] / known.sum(axis=1).clip(min=1)

    def __call__(self, judged: np.ndarray, points: np.ndarray) -> np.ndarray:
        return self._of_cells(judged).sum(axis=1) + self.weight * self._distances(points)
