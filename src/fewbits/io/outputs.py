"""Files that are whole or absent."""

import glob
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fewbits.runtime.errors import InputError, first_line

PARTIAL = ".partial"
Location = str | os.PathLike[str]


@contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yields a temporary name, which becomes `path` only if the block finishes."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is not a regular file. Give the name of a file to write.")
    # A folder, since a library may write a temporary file of its own beside the one that it is given.
    temporary = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}{PARTIAL}") / "file"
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
    for leftover in folder.glob(f".{glob.escape(name[:100]) if name else '*'}.{'?' * 8}{PARTIAL}"):
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


def write_text(path: Location, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is missing or damaged ({first_line(error)}).") from error


def write_json(path: Location, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False, default=to_json) + "\n")


def require_space(folder: Path, size: int, purpose: str, advice: str) -> None:
    free = shutil.disk_usage(next(p for p in (folder.resolve(), *folder.resolve().parents) if p.exists())).free
    if size > free:
        raise InputError(f"{purpose} need {size / 2**20:,.0f} MiB in {folder}; {free / 2**20:,.0f} are free. {advice}")


def to_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be stored")
