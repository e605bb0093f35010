"""Outputs that are several files. They are written in a hidden folder, and moved into place once all are whole."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fewbits.io.folders import is_hidden
from fewbits.io.outputs import LOCK, PARTIAL, Inputs, Location, check_place, locked, refuse_inputs
from fewbits.runtime.errors import InputError, first_line

STAGING = f".staging{PARTIAL}-"


def check_folder(out: Location, inputs: Inputs) -> Path:
    """Resolves a folder to write into, which may not be an input itself."""
    folder = check_place(out)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{out} is a file, but a folder is needed. Choose another --out.")
    refuse_inputs([folder], inputs, inside_folders=False)
    return folder


def visible_files(folder: Path) -> list[str]:
    """Their names within the folder, with forward slashes."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(name.as_posix() for name in names if not is_hidden(name))


def obstacle(folder: Path, name: str, replaceable: Collection[str]) -> Path | None:
    """What would be lost, or would send the write elsewhere, if the file `name` were put into the folder."""
    for parent in Path(name).parents[:-1]:
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            return folder / parent
    path = folder / name
    return path if os.path.lexists(path) and (name not in replaceable or path.is_dir()) else None


def move_files(source: Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(folder / name)


@contextmanager
def claim_folder(
    out: Location, inputs: Inputs = (), *, overwrite: bool = False, names: Collection[str] = ()
) -> Iterator[Path]:
    """Reserves the folder `out`, and yields an empty one whose files move there if the block finishes.

    Nothing is deleted, and only `overwrite` lets a file replace one of the same name. `names` are the files to come, as
    far as they are known, so that a clash is refused before the work.
    """
    inputs = list(inputs)
    folder = check_folder(out, inputs)

    def check(files: Collection[str]) -> None:
        refuse_inputs([folder / name for name in files], inputs)
        for name in files:
            if path := obstacle(folder, name, [name]):
                raise InputError(f"{path} is in the way. Move it, or choose another --out.")
            if not overwrite and (path := obstacle(folder, name, [])):
                raise InputError(f"{path} exists. Choose another --out, or pass --overwrite.")

    with locked(folder / LOCK, out):
        check(names)
        for leftover in folder.glob(f"{STAGING}*"):
            shutil.rmtree(leftover)
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder) as staging:
            try:
                yield Path(staging)
            except OSError as error:
                if staging not in str(error.filename or staging):
                    raise
                raise OSError(error.errno, error.strerror or first_line(error), str(out)) from error
            written = visible_files(Path(staging))
            check(written)
            move_files(Path(staging), folder, written)
