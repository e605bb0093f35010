"""fewbits export"""

from pathlib import Path

import fewbits
from fewbits.cli.options import Overwrite
from fewbits.io.output_folders import check_folder
from fewbits.lm.runs.folder import files_of
from fewbits.sae.formats.exchange import Tool


def export(model: Path, /, *, to: Tool, out: Path, overwrite: Overwrite = False) -> None:
    """Write an autoencoder or a transcoder, or one for each layer, as a folder that another tool loads.

    Parameters
    ----------
    model
        A model file, the folder of a run or of a sweep over layers, or another tool's dictionaries.
    to
        The tool.
    out
        The folder to write.
    """
    check_folder(out, [model])
    fewbits.export(fewbits.load(model), out, to, overwrite=overwrite, inputs=files_of(model))
    print(f"Wrote {out}")
