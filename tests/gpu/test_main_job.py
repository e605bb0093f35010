"""The main job, and the questions put to its run, on a GPU beside the CPU."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from support import TEXTS

import fewbits as fb

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
OPTIONS = {"n_components": 200, "k": 6, "context": 32, "verbose": False}
PROMPT = "The value of the expression is"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stream": True, "kind": "jumprelu", "max_epochs": 8},
        {"site": "transcoder", "kind": "batchtopk"},
        {"site": "mlp", "dtype": "bfloat16"},
        {"kind": "ksvd"},
    ],
    ids=["cached", "streamed", "transcoder", "bfloat16", "ksvd"],
)
def test_a_run_is_as_good_as_the_cpus(options, tiny_model, tmp_path):
    actual, expected = (
        fb.features(
            tiny_model, TEXTS, tmp_path / name, cache=tmp_path / f"{name}-cache", device=device, **OPTIONS, **options
        )
        for name, device in (("gpu", DEVICE), ("cpu", "cpu"))
    )
    assert actual.metrics["fvu"] == pytest.approx(expected.metrics["fvu"], rel=0.15, abs=0.005)
    assert actual.metrics["cross_entropy"] == pytest.approx(expected.metrics["cross_entropy"], abs=0.02)
    assert actual.metrics["delta_cross_entropy"] == pytest.approx(expected.metrics["delta_cross_entropy"], abs=0.05)


def test_one_dictionary_gets_the_same_figures_and_pages(run, tiny_model, tmp_path):
    options = {"dictionary": run.dictionary, "context": 32, "cache": tmp_path / "cache", "verbose": False}
    other = fb.features(tiny_model, TEXTS, tmp_path / "run", device=DEVICE, **options)
    for name in "fvu", "fvu_without_outliers", "l0", "dead_fraction", "loss_recovered":
        assert other.metrics[name] == pytest.approx(run.metrics[name], abs=1e-3)
    assert other.metrics["baselines"]["pca"] == pytest.approx(run.metrics["baselines"]["pca"], abs=1e-3)
    for feature in range(10):
        actual, expected = other.page(feature), run.page(feature)
        assert actual["count"] == pytest.approx(expected["count"], abs=2)
        assert actual["peak"] == pytest.approx(expected["peak"], rel=1e-2)


def test_every_mlp_is_replaced_alike(layers, tiny_model, tmp_path):
    dictionaries = [run.dictionary for run in layers.runs]
    options = {"dictionary": dictionaries, "context": 32, "cache": tmp_path / "cache", "verbose": False}
    other = fb.features(tiny_model, TEXTS, tmp_path / "run", device=DEVICE, **options)
    assert other.metrics["delta_cross_entropy"] == pytest.approx(layers.metrics["delta_cross_entropy"], abs=1e-3)


def on_both(folder, model, tmp_path):
    moved, original = fb.load(shutil.copytree(folder, tmp_path / "copy")), fb.load(folder)
    moved.attach(model, device=DEVICE)
    assert moved.model.device.type == DEVICE
    return moved, original


def assert_same_table(actual, expected):
    pd.testing.assert_frame_equal(actual.head(5), expected.head(5), atol=1e-2, rtol=1e-2)


def test_questions_get_the_same_answers(run, tiny_model, tmp_path):
    runs = on_both(run.folder, tiny_model, tmp_path)
    assert_same_table(*(each.explain(PROMPT).table for each in runs))
    assert_same_table(*(each.search("the value of an expression") for each in runs))
    actual, expected = ([list(token.features) for token in each.active(PROMPT)] for each in runs)
    assert actual == expected
    feature = next(iter(expected[-1]))
    for options in {"strength": 2}, {"remove": True}:
        actual, expected = (each.steer(PROMPT, feature, temperature=0, length=5, **options) for each in runs)
        assert actual.steered == expected.steered
    assert runs[0].steer(PROMPT, feature).steered == runs[0].steer(PROMPT, feature).steered


def test_a_sweep_traces_and_explains_alike(layers, tiny_model, tmp_path):
    sweeps = on_both(layers.folder, tiny_model, tmp_path)
    actual, expected = (sweep.trace(PROMPT) for sweep in sweeps)
    np.testing.assert_allclose(actual.nodes["influence"], expected.nodes["influence"], atol=1e-3)
    assert_same_table(*(sweep.explain(PROMPT).table for sweep in sweeps))
