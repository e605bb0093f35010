"""fewbits defend"""

from pathlib import Path

import numpy as np

import fewbits
from fewbits.cli.inputs import density_items, image_names, load_model
from fewbits.cli.options import CsvReading, Key, Overwrite
from fewbits.io.outputs import claim, replacing
from fewbits.runtime.errors import check_amount


def defend(
    model: Path,
    data: Path,
    /,
    *,
    out: Path,
    epsilon: int | None = None,
    level: float = 0.05,
    clean: Path | None = None,
    key: Key = None,
    reading: CsvReading | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Flag unusual images, and purify them all. This is no guarantee against an attacker who knows of it.

    Parameters
    ----------
    model
        A model of clean images.
    data
        A .npy or .npz file, or a folder of images.
    out
        A .npz file, for the arrays purified, p_value and flagged; and for a folder, files.
    epsilon
        How far a value may move. By default an eighth of the levels, 32 of 256, and twice that where p ≤ 0.05.
    level
        The share of clean images that may be flagged.
    clean
        Clean images that the model never saw. They allow a sharper test.
    """
    check_amount("level", level)
    with claim(out, [model, data, clean], overwrite=overwrite, suffixes=[".npz"]) as out:
        density = load_model(model, "fill")
        defence, (images, _) = fewbits.PixelDefend(density), density_items(data, key, density, reading=reading)
        if clean:
            defence.fit(density_items(clean, key, density, reading=reading)[0])
        defence.check_level(level)
        p_values = defence.p_values(images)
        purified = defence.purify(images, epsilon, p_values=p_values)
        arrays = {"purified": purified, "p_value": p_values, "flagged": p_values <= level}
        if names := image_names(data):
            arrays["files"] = np.array(names)
        with replacing(out) as temporary, temporary.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    print(f"{np.sum(p_values <= level):,} of {len(images):,} images are flagged at level {level:g}")
