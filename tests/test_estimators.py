"""What every estimator promises, beyond scikit-learn's checks."""

import os
import subprocess
import sys
from pathlib import Path
from shutil import copytree

import numpy as np
import pandas as pd
import pytest
from support import planted

import fewbits as fb

ROWS = planted(300, 6, 9)[0]
BITS = (ROWS > 0).astype(int)
TEXT = "the cat sat on the mat. " * 40
TABLE = pd.DataFrame({"x": ROWS[:, 0], "sign": np.where(BITS[:, 1], "plus", "minus")})


@pytest.mark.parametrize(
    ("name", "options", "good", "bad"),
    [
        ("KSVD", {"init": ROWS[:4], "n_components": 4, "k": 2}, ROWS, ROWS[:, :3]),
        ("LassoDictionary", {"n_components": 4, "max_iter": 2}, ROWS, ROWS * np.nan),
        ("SparseAutoencoder", {"n_components": 8, "k": 2, "max_epochs": 1}, ROWS, ROWS * np.nan),
        ("BayesNet", {}, BITS, BITS - 0.5),
        ("RNN", {"width": 8, "depth": 1, "max_epochs": 1}, TEXT, ""),
        ("TableModel", {"max_epochs": 1}, TABLE, TABLE[:0]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_refused_fit_leaves_the_model_as_it_was(name, options, good, bad):
    model = getattr(fb, name)(random_state=0, **options).fit(good)
    before = model.score(good), repr(model.contents())
    with pytest.raises(fb.InputError):
        model.fit(bad)
    assert (model.score(good), repr(model.contents())) == before


@pytest.mark.parametrize("model", [fb.KSVD(9, 3, random_state=0), fb.KMeans(9, random_state=0)], ids=str)
def test_any_scale_gives_the_same_model_or_is_refused(model):
    wide = ROWS.astype(float)
    for rows, scales in (wide, (2.0**-400, 2.0**400)), (ROWS, (2.0**-100, 2.0**100)):
        expected = model.fit(rows).score(rows)
        for scale in scales:
            assert model.fit(rows * scale).score(rows * scale) == pytest.approx(expected, abs=0.02)
    for scale in 1e200, 1e-200:
        with pytest.raises(fb.InputError, match="Rescale"):
            model.fit(wide * scale)


def test_partial_fit_obeys_new_options_or_refuses_them():
    model = fb.LassoDictionary(9, alpha=0.01, random_state=0).partial_fit(ROWS)
    model.set_params(alpha=0.8).partial_fit(ROWS)
    assert model.history_[1]["l0"] < model.history_[0]["l0"] / 2
    with pytest.raises(fb.InputError, match="n_components"):
        model.set_params(n_components=5).partial_fit(ROWS)


def test_a_report_on_weights_from_elsewhere(tmp_path):
    identity, zeros = np.eye(6), np.zeros(6)
    imported = fb.SparseAutoencoder.from_weights(identity, zeros, identity, zeros, kind="relu")
    assert "variance unexplained" in fb.report(imported, ROWS, tmp_path).read_text()
    with pytest.raises(fb.InputError, match="targets"):
        fb.report(fb.Transcoder.from_weights(identity, zeros, identity, zeros, kind="relu"), ROWS, tmp_path)


def test_cached_kernels_follow_a_change_to_a_helper(tmp_path):
    package = copytree(Path(fb.__file__).parent, tmp_path / "fewbits", ignore=lambda *_: ["__pycache__"])
    (package / "kernels/outer.py").write_text(
        "from fewbits.kernels.inner import value\nfrom fewbits.kernels.jit import kernel\n"
        "@kernel\ndef outer():\n    return value()\n"
    )
    program = "from fewbits.kernels.outer import outer; print(outer(), len(outer.stats.cache_hits))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for value, expected in (1, "1 0"), (1, "1 1"), (22, "22 0"):
        helper = f"from fewbits.kernels.jit import helper\n@helper\ndef value():\n    return {value}\n"
        (package / "kernels/inner.py").write_text(helper)
        assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip() == expected


def test_a_penalty_that_leaves_no_code_is_refused():
    with pytest.raises(fb.InputError, match="every code zero") as refusal:
        fb.LassoDictionary(9, random_state=0).fit(ROWS / 1000)
    advised = float(str(refusal.value).split()[-1].rstrip("."))
    assert fb.LassoDictionary(9, advised, max_iter=5, random_state=0).fit(ROWS / 1000).score(ROWS / 1000) > 0.8


@pytest.mark.parametrize("column", [pd.Timestamp("2024"), "word", pd.array([None] * len(ROWS), "Float64")])
def test_a_column_that_is_not_numbers_is_refused(column):
    with pytest.raises(fb.InputError):
        fb.KMeans().fit(TABLE[["x"]].assign(other=column))
