"""The files that a path stands for."""

import glob
import os
from pathlib import Path

from fewbits.runtime.errors import InputError


def matching(path: Path) -> list[Path]:
    """A path itself or, if there is none of that name, what it matches as a pattern: Windows' shells expand none."""
    if os.path.lexists(path):
        return [path]
    return sorted(map(Path, glob.glob(str(path), recursive=True))) or [path]  # noqa: PTH207  (it may be absolute)


def files_in(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """A file itself, or the visible files under a folder that have these suffixes, in the order of their names."""
    if (matches := matching(path)) != [path]:
        return [file for match in matches for file in files_in(match, suffixes)]
    if not path.exists():
        raise InputError(f"{path}: no such file or folder.")
    if not path.is_dir():
        return [path]
    visible = (p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts))
    files = sorted(p for p in visible if p.suffix.lower() in suffixes and p.is_file())
    if not files:
        raise InputError(f"{path} holds no file ending in {', '.join(suffixes)}.")
    return files
