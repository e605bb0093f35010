"""Arrays in files."""

import csv
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib.npyio import NpzFile
from scipy import sparse

from fewbits.io.outputs import replacing, require_space
from fewbits.io.rows import block_rows
from fewbits.io.suffixes import NUMPY, PARQUET
from fewbits.runtime.errors import InputError, first_line
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks

ARRAY_SUFFIXES = (".npy", ".csv")
TABLE_SUFFIXES = ".csv", ".tsv", *PARQUET
CODE_SUFFIXES = (".npz", *ARRAY_SUFFIXES)


@dataclass
class CsvOptions:
    """What a CSV file may leave in doubt.

    Parameters
    ----------
    header
        Whether a CSV file has a line of names, if that line could be values too.
    encoding
        The encoding of a text file that has no byte-order mark.
    decimal
        The decimal mark, if the numbers do not show it.
    """

    header: bool | None = None
    encoding: str | None = None
    decimal: str | None = None


def _member(path: Path, archive: NpzFile, key: str | None) -> np.ndarray:
    if not archive.files or {"format", "indptr", "indices"} <= set(archive.files):
        raise InputError(f"{path} holds no dense array. If it is a sparse one, save its .toarray() with numpy.save.")
    if key is None and len(archive.files) == 1:
        key = archive.files[0]
    if key is None or key not in archive.files:
        raise InputError(f"{path} holds the arrays {', '.join(archive.files)}. Choose one with --key.")
    members = archive.zip.infolist() if archive.zip else []
    size = max(member.file_size for member in members if member.filename in (key, f"{key}.npy"))
    require_memory(size, f"{path}'s values")
    return archive[key]


def read_array(path: Path, key: str | None = None) -> np.ndarray:
    return read_named(path, key)[0]


@contextmanager
def _numpy_file(path: Path) -> Iterator[np.ndarray | NpzFile]:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        with nullcontext() if isinstance(loaded, np.ndarray) else loaded:
            yield loaded
    except InputError:
        raise
    except (ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        reason = first_line(error)
        if "pickle" in reason:  # as NumPy takes any other kind of file to be
            reason = "it is of another format, or holds Python objects, which are never loaded"
        raise InputError(f"{path} is damaged, or is not an array of numbers ({reason}).") from error


def read_archive(path: Path) -> dict[str, np.ndarray]:
    with _numpy_file(path) as archive:
        return {} if isinstance(archive, np.ndarray) else {key: _member(path, archive, key) for key in archive.files}


def read_named(
    path: Path,
    key: str | None = None,
    allow_missing: bool = False,
    wanted: Sequence[str] = (),
    options: CsvOptions | None = None,
) -> tuple[np.ndarray, list[str]]:
    """A .npy file (memory-mapped), an array of a .npz file, or a table of numbers; and the columns' names, if any.

    With `allow_missing`, missing values are NaN. If a table has names, `wanted` chooses and orders its columns.
    """
    if path.suffix.lower() in NUMPY:
        with _numpy_file(path) as loaded:
            return loaded if isinstance(loaded, np.ndarray) else _member(path, loaded, key), []
    from fewbits.io.tabular.matrix import read_numbers, read_parquet_numbers  # these load pandas

    if path.suffix.lower() in PARQUET:
        return read_parquet_numbers(path, wanted)
    given = options or CsvOptions()
    return read_numbers(
        path, allow_missing, wanted, header=given.header, encoding=given.encoding, decimal=given.decimal
    )


def write_array(path: Path, array: np.ndarray, names: list[str] | None = None) -> None:
    """.npy, or .csv with a line for each item."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, array)
        else:
            form = "%d" if array.dtype.kind != "f" else f"%.{_digits(array.dtype)}g"
            if names:
                from fewbits.io.tabular.cells import inert  # loads Arrow

                header = io.StringIO()
                csv.writer(header, lineterminator="\n").writerow(map(inert, names))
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
