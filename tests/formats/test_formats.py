import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import fewbits as fb
from fewbits.estimator import Model

HERE = Path(__file__).parent
answers = runpy.run_path(str(HERE / "make.py"))["answers"]
KEPT = {
    f"{own.stem}/{name}": found for own in HERE.glob("*.json") for name, found in json.loads(own.read_text()).items()
}


@pytest.mark.parametrize("name", sorted(KEPT))
def test_a_file_from_a_release_gives_the_same_answers(name):
    np.testing.assert_allclose(answers(fb.load(HERE / name)), KEPT[name], rtol=1e-4, atol=1e-5)


def test_every_class_has_a_file():
    classes = {own for name in dir(fb) if isinstance(own := getattr(fb, name), type) and issubclass(own, Model)}
    assert classes <= {type(fb.load(HERE / name)) for name in KEPT}
