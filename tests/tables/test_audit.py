import logging

import numpy as np
import pandas as pd
import pytest
from made_up_tables import spoiled, trips
from playwright.sync_api import expect

import fewbits as fb
from fewbits.density.tables.training import Settings


@pytest.fixture
def steps(monkeypatch):
    """Shortens the training of an audit's models, which have no option for that."""

    def shorten(n):
        monkeypatch.setattr("fewbits.density.torch_density.MIN_DEFAULT_STEPS", 1)
        monkeypatch.setattr(Settings, "for_shape", lambda *_: Settings(48, 0.1, 0.05, 0.2, 256, n))

    return shorten


def dirty_trips(n):
    table, columns = spoiled(trips(n, 0))
    table = table.astype({"distance": object, "pickup": object})
    table.loc[20, "distance"] = "3.7O"
    table.loc[21, "pickup"] = "=yesterday()"
    table.loc[n] = {"email": "Total", "fare": table.fare.sum(), "total": table.total.sum()}
    return table, columns


def test_mistakes_come_first_with_their_reasons(steps):
    steps(120)
    table, columns = dirty_trips(900)
    findings = fb.audit(table)
    assert findings.columns.tolist() == ["row", "column", "found", "expected", "reason", "p_value"]
    assert findings.p_value.is_monotonic_increasing and len(findings) < 90
    first = findings[:14].set_index("row")
    assert first.column[range(len(columns))].tolist() == columns
    assert first.loc[0, ["found", "expected", "reason"]].tolist() == [
        "cerdit card",
        "credit card",
        "did you mean credit card?",
    ]
    assert "more than its parts" in first.reason[2] and "before pickup" in first.reason[3]
    assert first.reason[20] == "not a number; did you mean 3.70?" and first.reason[21] == "not a date"
    assert first.found[900] == "Total" and "totals" in first.reason[900]


def test_no_row_is_judged_by_a_model_that_saw_it(steps, monkeypatch):
    steps(1)
    learn, judge, seen, judged = fb.TableModel.learn, fb.TableModel.judge, set(), []

    def learn_and_note(self, survey, parts, seed, **options):
        seen.clear()
        seen.update(parts.train[:, 0], parts.valid[:, 0])
        learn(self, survey, parts, seed, **options)

    def judge_and_check(self, sheet):
        assert seen.isdisjoint(sheet.values[:, 0])
        judged.extend(sheet.values[:, 0])
        return judge(self, sheet)

    monkeypatch.setattr(fb.TableModel, "learn", learn_and_note)
    monkeypatch.setattr(fb.TableModel, "judge", judge_and_check)
    fb.audit(table := np.random.default_rng(0).random((50, 2)))
    assert sorted(judged) == sorted(table[:, 0])


def test_the_command_writes_lines_and_a_page_without_people(steps, command, tmp_path, monkeypatch, page):
    steps(2)
    monkeypatch.chdir(tmp_path)
    table = dirty_trips(200)[0]
    table.loc[30:40, "tip"] = -200
    table.loc[22, "fare"] = 1e9
    (tmp_path / "a.csv").write_text("Trips of March\n" + table.to_csv(index=False))
    assert command("audit", "a.csv", "--missing", "-200", "--out", "findings.csv")[0] == 0
    findings = pd.read_csv("findings.csv")
    assert np.all(findings.line == findings.row + 3) and "-200.0" not in set(findings.found)
    assert "'=yesterday()" in set(findings.found)
    assert "is also an input" in command("audit", "a.csv", "--out", "a.csv", "--overwrite")[2]
    assert command("audit", "a.csv", "--out", "findings.html", "--quiet")[0] == 0
    assert "example.com" not in (tmp_path / "findings.html").read_text("utf-8")
    page.goto((tmp_path / "findings.html").as_uri())
    expect(page.locator(".finding", has_text="did you mean 3.70?")).to_contain_text("line 23")


def test_columns_with_no_name_do_not_bring_a_left_out_one_onto_the_page(steps, command, tmp_path):
    steps(1)
    table = trips(60, 0)[["tip", "rating", "email", "fare", "zone"]]
    table.to_csv(tmp_path / "a.csv", index=False, header=["", "", "email", "fare", "zone"])
    assert command("audit", tmp_path / "a.csv", "--out", tmp_path / "a.html", "--quiet")[0] == 0
    assert "example.com" not in (tmp_path / "a.html").read_text("utf-8")


@pytest.mark.parametrize("label", ["Total", None])
def test_fit_leaves_out_a_row_of_totals(label, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fewbits"), "disabled", False)  # a quiet command leaves it off
    table = trips(60, 0)[["zone", "fare", "tip"]]
    with_totals = pd.concat([table, pd.DataFrame([{"zone": label, **table[["fare", "tip"]].sum()}], [60])])
    scores = [fb.TableModel(max_epochs=1, random_state=0).fit(rows).score(table) for rows in (table, with_totals)]
    assert scores[0] == pytest.approx(scores[1]) and "row 60 is a row of totals" in caplog.text
