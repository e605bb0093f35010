"""Commands that use a fitted dictionary."""

from pathlib import Path

from fewbits.cli.inputs import dictionary_rows, load_model
from fewbits.cli.options import CsvReading, Key, Overwrite
from fewbits.io.arrays import CODE_SUFFIXES, write_codes
from fewbits.io.outputs import claim
from fewbits.lm.runs.folder import files_of


def encode(
    model: Path,
    data: Path,
    /,
    *,
    out: Path,
    key: Key = None,
    reading: CsvReading | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the sparse codes of some rows.

    Parameters
    ----------
    model
        A model file, or a run's folder.
    data
        A .npy, .npz, CSV, Excel or Parquet file with a sample in each row; or images, coded a patch at a time.
    out
        .npz for scipy.sparse.load_npz, .npy for a dense array, or .csv for lines of row,atom,value.
    """
    with claim(out, [*files_of(model), data], overwrite=overwrite, suffixes=CODE_SUFFIXES) as out:
        dictionary = load_model(model, "inverse_transform")
        rows, _ = dictionary_rows(data, key, dictionary, reading=reading)
        write_codes(out, dictionary.transform(rows))
