"""Safe writing. `claim` an output before the work, and write it with `replacing`: it is then whole or absent."""

import errno
import glob
import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from fewbits.io.folders import matching
from fewbits.runtime.errors import InputError, first_line

PARTIAL, LOCK = ".partial", ".fewbits-lock"
LONGEST_NAME = 255  # bytes, on every common file system
Location = str | os.PathLike[str]
Inputs = Iterable[Location | None]
Json = dict[str, Any]

_claimed: ContextVar[frozenset[Path]] = ContextVar("claimed", default=frozenset())


def resolved(path: Location) -> Path:
    """Where a write to `path` would land, after links and detours such as `missing/..`."""
    return Path(os.path.realpath(path))


def paths_among(*values: object) -> list[Location]:
    """The files and folders that a function's arguments name, alone, in a list, or as a memory map."""
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    items = [item.filename if isinstance(item, np.memmap) else item for item in items]
    names = [item for item in items if isinstance(item, str | os.PathLike)]
    return [name for name in names if os.path.exists(name) or isinstance(name, os.PathLike)]  # noqa: PTH110


def _identity(path: Path) -> tuple[int, int] | None:
    """What every name of one file shares."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def refuse_inputs(targets: Iterable[Path], inputs: Inputs, inside_folders: bool = True) -> None:
    """Raise if a target is an input under any name, or a file that an input folder already holds."""
    existing = {identity: target for target in targets if (identity := _identity(target))}
    if not existing:
        return
    for source in (match for name in inputs if name is not None for match in matching(Path(name))):
        if (identity := _identity(resolved(source))) in existing:
            raise InputError(f"{existing[identity]} is also an input. Choose another --out.")
        for member in source.rglob("*") if inside_folders else ():
            if (identity := _identity(member)) in existing:
                raise InputError(f"{existing[identity]} belongs to the input folder {source}. Choose another --out.")


def check_place(out: Location) -> Path:
    """Resolves `out`, and refuses a place where nothing could be created."""
    try:
        target = resolved(out)
        if max(len(os.fsencode(part)) for part in target.parts) > LONGEST_NAME:
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        with suppress(FileNotFoundError):
            target.stat()
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else first_line(error)
        raise InputError(f"{out} cannot be written ({reason}). Choose another --out.") from error
    folder = next(folder for folder in (target, *target.parents) if folder.is_dir())
    if not os.access(folder, os.W_OK):
        raise InputError(f"{out} cannot be written: {folder} is not a folder that you can write to.")
    return target


@contextmanager
def locked(lock: Path, out: Location) -> Iterator[None]:
    """Holds the file `lock`. Afterwards it is gone, and so are the folders made for it, if they are empty."""
    if lock in _claimed.get():  # as when a command has claimed what `save` then claims
        yield
        return
    created = [folder for folder in lock.parents if not folder.exists()]
    guard = FileLock(lock, blocking=False)
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        guard.acquire()
    except Timeout as error:
        raise InputError(f"another process is writing to {out}. Wait for it, or choose another --out.") from error
    token = _claimed.set(_claimed.get() | {lock})
    try:
        yield
    finally:
        _claimed.reset(token)
        with suppress(OSError):  # while it is held, so that nobody can lock a file that is about to go
            lock.unlink()
        guard.release()
        with suppress(OSError):
            for folder in created:
                folder.rmdir()


@contextmanager
def claim(
    out: Location,
    inputs: Inputs = (),
    *,
    overwrite: bool | Callable[[Path], bool] = False,
    suffixes: Collection[str] = (),
    lock: bool = True,
) -> Iterator[Path]:
    """Reserves the file `out` for the block, refusing now whatever would fail or lose something later.

    Yields the path to write. `overwrite` may be a test of whether an existing file can go. Processes that share a job
    but do not write pass `lock=False`.
    """
    if suffixes and Path(out).suffix.lower() not in suffixes:
        raise InputError(f"--out must end in {' or '.join(suffixes)}, but is {out}.")
    target = check_place(out)
    if target.is_dir():
        raise InputError(f"{out} is a folder. Give --out the name of a file.")
    if target.exists() and not target.is_file():
        raise InputError(f"{out} is not a regular file. Give the name of a file to write.")
    refuse_inputs([target], inputs)
    with locked(target.with_name(f".{_short(target.name)}{LOCK}"), out) if lock else nullcontext():
        if target.exists() and not (overwrite(target) if callable(overwrite) else overwrite):
            raise InputError(f"{out} exists. Choose another --out, or pass --overwrite (in Python, overwrite=True).")
        if lock:
            remove_leftovers(target.parent, target.name)
        yield resolved(Path(out).parent) / Path(out).name  # a link keeps its name, whose suffix chooses the format


def _short(name: str) -> str:
    """Stands for a file's name in the names of its lock and its temporary copies."""
    encoded = os.fsencode(name)
    return name if len(encoded) <= 100 else hashlib.sha256(encoded).hexdigest()


@contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yields a temporary name, which becomes `path` only if the block finishes."""
    target = resolved(path)
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is not a regular file. Give the name of a file to write.")
    # A folder, since a library may write a temporary file of its own beside the one that it is given.
    temporary = target.with_name(f".{_short(target.name)}.{uuid.uuid4().hex[:8]}{PARTIAL}") / "file"
    try:
        temporary.parent.mkdir(parents=True)
        temporary.touch()
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        temporary.parent.chmod(0o700)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)  # safetensors would leave 0600
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or first_line(error), str(path)) from error
    finally:
        shutil.rmtree(temporary.parent, ignore_errors=True)


def remove_leftovers(folder: Path, name: str | None = None) -> None:
    """What a process that was killed in `replacing` left of this file, or of any."""
    stem = glob.escape(_short(name)) if name else "*"
    for leftover in folder.glob(f".{stem}.{'[0-9a-f]' * 8}{PARTIAL}"):
        shutil.rmtree(leftover, ignore_errors=True)


def write_bytes(path: Location, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Location, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "replace"))


def read_json(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is missing or damaged ({first_line(error)}).") from error


def write_json(path: Location, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False, default=to_json) + "\n")


def begins_with(path: Path, mark: bytes) -> bool:
    """Whether a file is empty, or has `mark` near its start, as those that fewbits writes do."""
    with path.open("rb") as file:
        head = file.read(1024)
    return not head or mark in head


def require_space(folder: Path, size: int, purpose: str, advice: str) -> None:
    place = resolved(folder)
    free = shutil.disk_usage(next(parent for parent in (place, *place.parents) if parent.exists())).free
    if size > free:
        raise InputError(f"{purpose} need {size / 2**20:,.0f} MiB in {folder}; {free / 2**20:,.0f} are free. {advice}")


def to_json(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be stored")
