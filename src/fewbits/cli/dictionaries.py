"""Commands that use a fitted dictionary."""

from pathlib import Path

import fewbits
from fewbits.cli.options import Key, Overwrite, check_output
from fewbits.data.files import CODE_SUFFIXES, read_rows, write_codes


def encode(model: Path, data: Path, /, *, out: Path, key: Key = None, overwrite: Overwrite = False) -> None:
    """Write the sparse codes of some rows.

    Parameters
    ----------
    model
        A model file, or a run's folder.
    data
        A .npy, .npz or CSV file with a sample in each row.
    out
        .npz for scipy.sparse.load_npz, .npy for a dense array, or .csv for lines of row,atom,value.
    """
    check_output(out, overwrite, model, data, suffixes=CODE_SUFFIXES)
    loaded = fewbits.load(model)
    write_codes(out, getattr(loaded, "dictionary", loaded).transform(read_rows(data, key)))
