"""Files that are whole or absent, and the one checksummed format for models and checkpoints."""

import errno
import glob
import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fewbits.errors import InputError, first_line
from fewbits.memory import require_memory

FORMAT_VERSION = 1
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
    write_text(path, json.dumps(value, indent=2, allow_nan=False, default=_plain) + "\n")


def require_space(folder: Path, size: int, purpose: str, advice: str) -> None:
    free = shutil.disk_usage(next(p for p in (folder.resolve(), *folder.resolve().parents) if p.exists())).free
    if size > free:
        raise InputError(f"{purpose} need {size / 2**20:,.0f} MiB in {folder}; {free / 2**20:,.0f} are free. {advice}")


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be stored")


def digest(facts: Any, arrays: Mapping[str, np.ndarray] | None = None) -> str:
    """SHA-256 of JSON facts and of named arrays, with their types and shapes."""
    total = hashlib.sha256(json.dumps(facts, sort_keys=True, default=_plain).encode())
    for name, array in sorted((arrays or {}).items()):
        total.update(f"{name} {array.dtype.str} {list(array.shape)}".encode())
        total.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def check_version(path: Location, version: object) -> None:
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; this fewbits reads {FORMAT_VERSION}. Upgrade fewbits.")


def save_arrays(path: Location, facts: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    # safetensors writes any other memory order wrongly, without a word.
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps({"format_version": FORMAT_VERSION, **facts}, default=_plain)
    with replacing(path) as temporary:
        try:
            save_file(ordered, temporary, {"fewbits": text, "sha256": digest(text, ordered)})
        except SafetensorError as error:
            raise OSError(errno.EIO, first_line(error)) from error


def load_arrays(path: Location) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file.")
    require_memory(Path(path).stat().st_size, f"the contents of {path}")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if "fewbits" not in metadata:
                raise InputError(f"{path} is a safetensors file, but fewbits did not write it.")
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (SafetensorError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not a fewbits file ({first_line(error)}).") from error
    if metadata.get("sha256") != digest(metadata["fewbits"], arrays):
        raise InputError(f"{path} is damaged: its checksum does not match. Restore it from a copy.")
    facts = json.loads(metadata["fewbits"])
    check_version(path, facts.get("format_version"))
    return facts, arrays
