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


def is_hidden(name: Path) -> bool:
    """For a name within a folder. Office keeps a file that starts with ~$ beside each one that it has open."""
    return any(part.startswith((".", "~$")) for part in name.parts)


def files_in(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """A file itself, or the visible files under a folder that have these suffixes, in the order of their names."""
    if (matches := matching(path)) != [path]:
        files = [file for match in matches for file in files_in(match, suffixes)]
        return list(dict.fromkeys(files))  # ** matches both a folder and its files
    if not path.exists():
        raise InputError(f"{path}: no such file or folder.")
    if not path.is_dir():
        return [path]
    visible = (file for file in path.rglob("*") if not is_hidden(file.relative_to(path)))
    files = sorted(file for file in visible if file.suffix.lower() in suffixes and file.is_file())
    if not files:
        raise InputError(f"{path} holds no file ending in {', '.join(suffixes)}.")
    return files
