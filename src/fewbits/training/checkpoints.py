"""A checkpoint is one file. Arrays that are shared out across ranks lie beside it in pieces, which that file lists."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewbits.io.model_files import load_arrays, save_arrays
from fewbits.io.outputs import Location, remove_leftovers
from fewbits.runtime.errors import InputError
from fewbits.training import ranks

PIECE_BYTES = 2**27  # a rank that resumes reads this much at a time


class Piece(NamedTuple):
    """Rows start to stop of an array."""

    name: str
    start: int
    stop: int

    def path(self, checkpoint: Path, step: int) -> Path:
        return _folder(checkpoint) / f"{step}-{self.name}-{self.start}-{self.stop}.piece"


def _folder(checkpoint: Path) -> Path:
    return checkpoint.with_name(checkpoint.name + ".pieces")


def _remove_pieces(checkpoint: Path, kept: frozenset[Path] = frozenset()) -> None:
    folder = _folder(checkpoint)
    for path in set(folder.glob("*.piece")) - kept:
        path.unlink()
    with suppress(OSError):  # it is not there, or not empty
        folder.rmdir()


def remove_checkpoint(path: Location) -> None:
    Path(path).unlink(missing_ok=True)
    _remove_pieces(Path(path))


@dataclass
class Checkpoint:
    path: Path
    identity: str  # of the data and options
    sharded: Mapping[str, int]  # the whole length of each array of which a rank holds `ranks.part_of` the rows

    def is_due(self, by_this_clock: bool) -> bool:
        """Whether this rank is to save now. Shards must all come from one step."""
        return ranks.broadcast(by_this_clock) if self.sharded else by_this_clock and ranks.is_leader()

    def _pieces(self, arrays: Mapping[str, np.ndarray], owner: int) -> Iterator[Piece]:
        for name, total in self.sharded.items():
            part = ranks.part_of(total, owner)
            size = max(1, PIECE_BYTES // arrays[name][0].nbytes)
            for start in range(part.start, part.stop, size):
                yield Piece(name, start, min(start + size, part.stop))

    def save(self, step: int, position: Mapping[str, object], arrays: Mapping[str, np.ndarray]) -> None:
        """The last checkpoint stays whole until the leader has renamed the new file into place."""
        for piece in self._pieces(arrays, ranks.rank):
            first = ranks.part_of(self.sharded[piece.name]).start
            rows = arrays[piece.name][piece.start - first : piece.stop - first]
            save_arrays(piece.path(self.path, step), {"identity": self.identity}, {"rows": rows})
        if self.sharded:
            ranks.barrier()
        if ranks.is_leader():
            pieces = [piece for owner in range(ranks.size) for piece in self._pieces(arrays, owner)]
            facts = {"identity": self.identity, "position": position, "pieces": pieces}
            save_arrays(self.path, facts, {name: array for name, array in arrays.items() if name not in self.sharded})
            _remove_pieces(self.path, frozenset(piece.path(self.path, step) for piece in pieces))

    def load(self) -> tuple[dict, dict[str, np.ndarray]] | None:
        """The position and this rank's arrays, however many ranks saved them; or None, if nothing has been saved."""
        if ranks.is_leader():
            remove_leftovers(self.path.parent, self.path.name)
            remove_leftovers(_folder(self.path))
        if not self.path.exists():
            return None
        facts, arrays = load_arrays(self.path)
        if facts.get("identity") != self.identity:
            raise InputError(f"{self.path} is from training with other data or options. Delete it to start afresh.")
        for name in self.sharded.keys() & arrays.keys():
            arrays[name] = arrays[name][ranks.part_of(self.sharded[name])].copy()
        pieces = [Piece(*piece) for piece in facts.get("pieces", [])]
        for name in {piece.name for piece in pieces}:
            arrays[name] = self._joined([piece for piece in pieces if piece.name == name], facts["position"]["step"])
        return facts["position"], arrays

    def _joined(self, pieces: list[Piece], step: int) -> np.ndarray:
        total = pieces[-1].stop
        wanted = ranks.part_of(total) if pieces[0].name in self.sharded else slice(0, total)
        joined = None
        for piece in pieces:
            start, stop = max(piece.start, wanted.start), min(piece.stop, wanted.stop)
            if start >= stop:
                continue
            rows = load_arrays(piece.path(self.path, step))[1]["rows"]
            if joined is None:
                joined = np.empty((wanted.stop - wanted.start, *rows.shape[1:]), rows.dtype)
            joined[start - wanted.start : stop - wanted.start] = rows[start - piece.start : stop - piece.start]
        assert joined is not None  # every rank has some rows
        return joined
