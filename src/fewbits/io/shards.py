"""Many memory-mapped files read as one array."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

OPEN_FILES = 128  # each map holds a descriptor, and some systems allow a process only 256


class ShardedRows:
    """A read-only (rows, width) float32 array on disk. Indexing reads just the rows asked for."""

    ndim = 2
    dtype = np.dtype(np.float32)

    def __init__(self, paths: Sequence[Path], lengths: Sequence[int], width: int) -> None:
        self.paths, self.lengths = list(paths), list(lengths)
        self.offsets = np.cumsum([0, *lengths])
        self.shape = int(self.offsets[-1]), width
        self._shard = lru_cache(OPEN_FILES)(lambda number: np.asarray(np.load(self.paths[number], mmap_mode="r")))

    def __reduce__(self) -> tuple:
        return ShardedRows, (self.paths, self.lengths, self.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{len(self):,} x {self.shape[1]} float32 in {len(self.paths)} shards>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        if isinstance(key, tuple):
            return self[key[0]][..., key[1]]
        rows = np.arange(*key.indices(len(self))) if isinstance(key, slice) else np.asarray(key)
        if rows.dtype == bool:
            rows = np.arange(len(self))[rows]
        if rows.size and (rows.min() < -len(self) or rows.max() >= len(self)):
            raise IndexError(f"there are only {len(self)} rows")
        flat = rows.ravel() % max(len(self), 1)
        owners = np.searchsorted(self.offsets, flat, side="right") - 1
        found = np.empty((len(flat), self.shape[1]), self.dtype)
        for number in np.unique(owners).tolist():
            places = np.flatnonzero(owners == number)
            found[places] = self._shard(number)[flat[places] - self.offsets[number]]
        return found.reshape(*rows.shape, self.shape[1])
