import gzip
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import TEXTS

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = {"star": [], "shops": [], "compressed_sensing": [], "photo_atoms": ["--patches", "1000"]}
SMALL |= {
    "parameters": [],
    "binary_images": ["--data", "images.npz"],
    "pixelcnn": ["--data", "images.npz", "--seconds", "0.3"],
}
SMALL |= {"pixel_defend": ["--data", ".", "--seconds", "0.3", "-n", "8", "--steps", "2"]}
SMALL |= {"monosemanticity": ["--text", "text", "--seconds", "1", "--neurons", "32", "--tokens", "15000"]}


@pytest.mark.parametrize("name", SMALL)
def test_example_draws_its_picture(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").mkdir()
    Path("text/a.txt").write_text("\n".join(TEXTS), "utf-8")
    grey = np.random.default_rng(0).integers(256, size=(120, 4, 4))
    np.savez("images.npz", train_images=grey, test_images=grey[:60])
    for part in "train", "t10k":
        header = np.array([2051, *grey.shape], ">i4").tobytes()
        Path(f"{part}-images.gz").write_bytes(gzip.compress(header + grey.astype("u1").tobytes()))
        Path(f"{part}-labels.gz").write_bytes(gzip.compress(bytes(8) + bytes(range(10)) * 12))
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "picture.png"), *SMALL[name]])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert len(Image.open(tmp_path / "picture.png").convert("L").getcolors()) > 20


def test_the_demo_has_text(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["python_text", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "python_text.py"))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) > 10**6
