"""The files that a path stands for."""

from pathlib import Path

from fewbits.runtime.errors import InputError


def files_in(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """A file itself, or the visible files under a folder that have these suffixes, in the order of their names."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder.")
    if not path.is_dir():
        return [path]
    visible = (p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts))
    found = sorted(p for p in visible if p.suffix.lower() in suffixes and p.is_file())
    if not found:
        raise InputError(f"{path} holds no file ending in {', '.join(suffixes)}.")
    return found
