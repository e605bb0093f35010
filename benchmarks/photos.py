"""The photos that the dictionary benchmarks share."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image


def data_folder(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="holds images/bsd_*.png and the five test images")
    return parser.parse_args().data


def unit_patches(data, n, size=8, held_out=False):
    """Centred patches of length 1, shuffled, from six photos or from the two held out."""
    import fewbits as fb

    files = sorted((data / "images").glob("bsd_*.png"))
    files = files[6:] if held_out else files[:6]
    each = 2 * n // len(files)
    rows = np.vstack([fb.patches(np.asarray(Image.open(f)), size, n=each, centre=True, random_state=0) for f in files])
    rows = np.random.default_rng(0).permutation(rows[np.linalg.norm(rows, axis=1) > 1e-6])[:n]
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)
