"""The one checksummed format for models and checkpoints."""

import errno
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fewbits.io.outputs import Json, Location, begins_with, replacing, to_json
from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.memory import require_memory

FORMAT_VERSION = 1


def digest(facts: object, arrays: Mapping[str, np.ndarray] | None = None) -> str:
    """SHA-256 of JSON facts and of named arrays, with their types and shapes."""
    total = hashlib.sha256(json.dumps(facts, sort_keys=True, default=to_json).encode())
    for name, array in sorted((arrays or {}).items()):
        total.update(f"{name} {array.dtype.str} {list(array.shape)}".encode())
        total.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def check_version(path: Location, version: object) -> None:
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; this fewbits reads {FORMAT_VERSION}. Upgrade fewbits.")


def is_model_file(path: Path) -> bool:
    return begins_with(path, b'"fewbits":"')


def save_arrays(path: Location, facts: Mapping[str, object], arrays: Mapping[str, np.ndarray]) -> None:
    # safetensors writes any other memory order wrongly, without a word.
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps({"format_version": FORMAT_VERSION, **facts}, default=to_json)
    with replacing(path) as temporary:
        try:
            save_file(ordered, temporary, {"fewbits": text, "sha256": digest(text, ordered)})
        except SafetensorError as error:
            raise OSError(errno.EIO, first_line(error)) from error


def load_arrays(path: Location) -> tuple[Json, dict[str, np.ndarray]]:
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
