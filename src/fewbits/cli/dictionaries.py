"""Commands that use a fitted dictionary."""

from pathlib import Path

from fewbits.cli.inputs import dictionary_rows, load_model
from fewbits.cli.options import Key, Overwrite, check_output
from fewbits.io.arrays import CODE_SUFFIXES, write_codes


def encode(model: Path, data: Path, /, *, out: Path, key: Key = None, overwrite: Overwrite = False) -> None:
    """Write the sparse codes of some rows.

    Parameters
    ----------
    model
        A model file, or a run's folder.
    data
        A .npy, .npz or CSV file with a sample in each row; or images, which are coded a patch at a time.
    out
        .npz for scipy.sparse.load_npz, .npy for a dense array, or .csv for lines of row,atom,value.
    """
    check_output(out, overwrite, model, data, suffixes=CODE_SUFFIXES)
    dictionary = load_model(model, "transform")
    rows, _ = dictionary_rows(data, key, dictionary)
    write_codes(out, dictionary.transform(rows))
