"""Rows in one memory-mapped file, which is written and checked a shard at a time."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from xxhash import xxh3_64_hexdigest

from fewbits.runtime.threads import map_blocks

HALF_PEAK = 15  # in 16 bits, a row is scaled by a power of two to a peak just under 2**15
BLOCK_VALUES = 2**17  # they stay in cache while they are widened


def _widen(records: np.ndarray, out: np.ndarray) -> None:
    """out = values * scale, by moving bits: NumPy's own conversion from float16 takes five times as long."""
    out.view(np.int32)[:] = records["values"].view(np.int16)
    bits = out.view(np.uint32)
    bits <<= 13
    bits &= 0x8FFFE000
    out *= np.float32(2.0**112)
    out *= records["scale"][:, None]


@dataclass(frozen=True)
class RowFile:
    """rows.npy in a folder, and a checksum beside it for each shard that is finished.

    If `half`, a row is float16 values and their scale, so that it neither overflows nor loses a bit of a bfloat16.
    """

    folder: Path
    n_rows: int
    width: int
    half: bool

    @property
    def path(self) -> Path:
        return self.folder / "rows.npy"

    @property
    def record(self) -> np.dtype:
        values = "values", "<f2" if self.half else "<f4", (self.width,)
        return np.dtype([values, ("scale", "<f4")] if self.half else [values])

    @cached_property
    def _header(self) -> bytes:
        facts = {"descr": self.record.descr, "fortran_order": False, "shape": (self.n_rows,)}
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), facts)
        return header.getvalue()

    def _offset(self, row: int) -> int:
        return len(self._header) + row * self.record.itemsize

    def mapped(self, first: int, last: int) -> np.ndarray:
        if first == last:
            return np.empty(0, self.record)
        return np.asarray(np.memmap(self.path, self.record, "r", self._offset(first), (last - first,)))

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """The file at its full size, with whatever it held. Several processes may write their own shards at once."""
        self.path.touch()
        try:
            with self.path.open("r+b") as file:
                file.write(self._header)
                file.truncate(self._offset(self.n_rows))
                yield file
        except OSError as error:
            raise OSError(error.errno, error.strerror, error.filename or os.fspath(self.path)) from error

    def write(self, file: BinaryIO, rows: np.ndarray, values: np.ndarray, scales: np.ndarray | None) -> None:
        """The numbers in `rows` should come in runs."""
        records = np.empty(len(rows), self.record)
        records["values"] = values
        if self.half:
            records["scale"] = scales
        breaks = np.flatnonzero(np.diff(rows) != 1) + 1
        for first, last in zip([0, *breaks], [*breaks, len(rows)]):
            file.seek(self._offset(int(rows[first])))
            file.write(records[first:last].view(np.uint8).data)
        file.flush()

    def _checksum(self, first: int, last: int) -> bytes:
        return xxh3_64_hexdigest(self.mapped(first, last).view(np.uint8).data).encode()

    def _checksum_path(self, first: int, last: int) -> Path:
        return self.folder / f"{first}-{last}.xxh3"

    def seal(self, first: int, last: int) -> None:
        """Nothing is synced to the disk: whatever a crash loses fails its checksum."""
        self._checksum_path(first, last).write_bytes(self._checksum(first, last))

    def is_whole(self, first: int, last: int) -> bool:
        try:
            return self._checksum_path(first, last).read_bytes() == self._checksum(first, last)
        except (OSError, ValueError):  # absent, or cut short
            return False


class ShardedRows:
    """Rows `first` to `last` of a file, as a read-only float32 array. Indexing reads just the rows asked for.

    `digest` names the content, which is known to be finite.
    """

    ndim = 2
    dtype = np.dtype(np.float32)

    def __init__(self, file: RowFile, first: int, last: int, digest: str) -> None:
        self.file, self.digest, self._bounds = file, digest, (first, last)
        self.shape = last - first, file.width

    @cached_property
    def records(self) -> np.ndarray:
        return self.file.mapped(*self._bounds)

    def __reduce__(self) -> tuple[type, tuple[RowFile, int, int, str]]:
        return ShardedRows, (self.file, *self._bounds, self.digest)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{len(self):,} x {self.shape[1]} float32, kept in {16 if self.file.half else 32} bits>"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: ArrayLike | slice | tuple) -> np.ndarray:
        if isinstance(key, tuple):
            return self[key[0]][..., key[1]]
        places = np.arange(*key.indices(len(self))) if isinstance(key, slice) else np.asarray(key)
        if places.dtype == bool:
            places = np.arange(len(self))[places]
        return self._rows(places.ravel()).reshape(*places.shape, self.file.width)

    def _rows(self, places: np.ndarray) -> np.ndarray:
        rows = np.empty((len(places), self.file.width), np.float32)
        # As plain bytes, since NumPy gathers records a field at a time.
        stored = self.records.view(np.uint8).reshape(len(self), self.file.record.itemsize)

        def read(part: slice) -> None:
            records = stored[places[part]].view(self.file.record)[:, 0]
            if self.file.half:
                _widen(records, rows[part])
            else:
                rows[part] = records["values"]

        map_blocks(read, len(places), max(1, BLOCK_VALUES // self.file.width))
        return rows
