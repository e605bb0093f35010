"""Arrays in files."""

import csv
import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from scipy import sparse

from fewbits.io.matrix import read_numbers
from fewbits.io.outputs import replacing, require_space
from fewbits.io.rows import block_rows
from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks

ARRAY_SUFFIXES = (".npy", ".csv")
PARQUET = ".parquet", ".pq"
TABLE_SUFFIXES = ".csv", ".tsv", *PARQUET
CODE_SUFFIXES = (".npz", *ARRAY_SUFFIXES)


def _member(path: Path, archive: Any, key: str | None) -> np.ndarray:
    if key is None and len(archive.files) == 1:
        key = archive.files[0]
    if key not in archive.files:
        raise InputError(f"{path} holds the arrays {', '.join(archive.files)}. Choose one with --key.")
    require_memory(
        max(i.file_size for i in archive.zip.infolist() if i.filename in (key, f"{key}.npy")), f"{path}'s values"
    )
    return archive[key]


def read_array(path: Path, key: str | None = None) -> np.ndarray:
    return read_named(path, key)[0]


@contextmanager
def _numpy_file(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        with nullcontext() if isinstance(loaded, np.ndarray) else loaded:
            yield loaded
    except InputError:
        raise
    except (ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        reason = "it holds Python objects, which are never loaded" if "pickle" in str(error) else first_line(error)
        raise InputError(f"{path} is damaged, or is not an array of numbers ({reason}).") from error


def read_archive(path: Path) -> dict[str, np.ndarray]:
    with _numpy_file(path) as archive:
        return {key: _member(path, archive, key) for key in getattr(archive, "files", ())}


def read_named(path: Path, key: str | None = None, holes: bool = False) -> tuple[np.ndarray, list[str]]:
    """A .npy file (memory-mapped), an array of a .npz file, or delimited text; and the columns' names, if any."""
    if path.is_file() and path.suffix.lower() not in (".npy", ".npz"):
        return read_numbers(path, holes)
    with _numpy_file(path) as loaded:
        return loaded if isinstance(loaded, np.ndarray) else _member(path, loaded, key), []


def write_array(path: Path, array: np.ndarray, names: list[str] | None = None) -> None:
    """.npy, or .csv with a line for each item."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, array)
        else:
            form = "%d" if array.dtype.kind != "f" else f"%.{_digits(array.dtype)}g"
            if names:  # a leading apostrophe keeps a spreadsheet from running a name as a formula
                header = io.StringIO()
                csv.writer(header, lineterminator="\n").writerow(
                    "'" * name.startswith(tuple("=+-@")) + name for name in names
                )
                file.write(header.getvalue().encode())
            np.savetxt(file, array.reshape(len(array), -1), form, ",")


def _digits(dtype: np.dtype) -> int:
    return 9 if dtype == np.float32 else 17


def write_codes(path: Path, codes: sparse.csr_array) -> None:
    """.npz for scipy.sparse.load_npz, .npy for a dense array, or .csv with a line for each entry."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        size = codes.shape[0] * codes.shape[1] * codes.dtype.itemsize
        require_space(path.parent, size, "dense codes", "Write .npz, which keeps them sparse.")
    with replacing(path) as temporary, temporary.open("wb") as file:
        if suffix == ".npz":
            sparse.save_npz(file, codes, compressed=False)
        elif suffix == ".npy":
            np.lib.format.write_array_header_1_0(
                file, {"descr": codes.dtype.str, "fortran_order": False, "shape": codes.shape}
            )
            for part in blocks(codes.shape[0], block_rows(codes)):
                file.write(codes[part].toarray().data)
        else:
            file.write(b"row,atom,value\n")
            digits = _digits(codes.dtype)
            for part in blocks(codes.shape[0], 4096):
                entries = codes[part].tocoo()
                triples = zip((entries.row + part.start).tolist(), entries.col.tolist(), entries.data.tolist())
                file.write("".join(f"{row},{atom},{value:.{digits}g}\n" for row, atom, value in triples).encode())
