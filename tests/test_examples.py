import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = {"star": [], "shops": [], "compressed_sensing": [], "photo_atoms": ["--patches", "1000"]}


@pytest.mark.parametrize("name", SMALL)
def test_example_draws_its_picture(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "picture.png"), *SMALL[name]])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert len(Image.open(tmp_path / "picture.png").convert("L").getcolors()) > 20
