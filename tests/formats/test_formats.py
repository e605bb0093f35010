import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import fewbits as fb
from fewbits.density.tables.rules import RULES
from fewbits.estimator import Model

HERE = Path(__file__).parent
MAKE = runpy.run_path(str(HERE / "make.py"))
answers = MAKE["answers"]
OLD_TABLE = "0.2.0/table.safetensors"
KEPT = {
    f"{own.stem}/{name}": found for own in HERE.glob("*.json") for name, found in json.loads(own.read_text()).items()
}


@pytest.mark.parametrize("name", sorted(KEPT))
def test_a_file_from_a_release_gives_the_same_answers(name):
    expected = KEPT[name][:5] if name == OLD_TABLE else KEPT[name]  # its log-probabilities, without its p-values
    np.testing.assert_allclose(answers(fb.load(HERE / name)), expected, rtol=1e-4, atol=1e-5)


def test_a_table_from_0_2_has_p_values_once_it_is_calibrated(tmp_path, command, caplog):
    model = fb.load(HERE / OLD_TABLE)
    (table := MAKE["data_for"](model)).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(fb.InputError, match=r"0\.2\.0.*calibrate"):
        model.p_values(table)
    assert command("score", HERE / OLD_TABLE, tmp_path / "a.csv", "--out", tmp_path / "b.csv")[0] == 0
    assert "p_value is left empty" in caplog.text
    assert "has no p-values" in fb.report(model, table, tmp_path).read_text("utf-8")
    assert model.impute(table.assign(size=np.nan))["size"].notna().all() and len(model.sample(3)) == 3
    model.calibrate(table).save(tmp_path / "model")
    assert fb.load(tmp_path / "model").p_values(table.assign(size=50.0)).max() < 0.02
    np.testing.assert_allclose(fb.load(tmp_path / "model").score_samples(table)[:5], KEPT[OLD_TABLE][:5], rtol=1e-4)


def test_a_run_opens_with_its_labels_titles_and_sources(page):
    run = fb.load(HERE / "0.3.0/labelled-run")
    assert run.labels == MAKE["LABELS"] == dict(run.titles)
    assert run.examples(0)[0].source.unit == "text" and " → " in run.page(0)["title"]
    page.goto(run.report.as_uri() + "#feature-0")
    expect(page.locator("#feature h1")).to_contain_text(MAKE["LABELS"][0])


def test_a_sweep_of_transcoders_opens_with_its_joint_metrics():
    sweep = fb.load(HERE / "0.3.0/transcoders")
    assert [row["layer"] for row in sweep.table] == sweep.metrics["layers"] == [0, 1]
    assert all(run.dictionary.skip_.shape == (32, 32) for run in sweep.runs)


def test_every_kind_of_rule_has_a_file():
    tables = [fb.load(HERE / name) for name in KEPT if "table" in name]
    assert {rule.kind for table in tables for rule in table._schema.rules} == set(RULES)


def test_every_class_has_a_file():
    classes = {own for name in dir(fb) if isinstance(own := getattr(fb, name), type) and issubclass(own, Model)}
    assert classes <= {type(fb.load(HERE / name)) for name in KEPT}
