import csv
import io
import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect
from scipy import stats
from sklearn.base import clone

import fewbits as fb
from fewbits.density.tables.data.cells import Cells, Spelling
from fewbits.density.tables.data.kinds import kind_of
from fewbits.io.tabular.tables import TableFile, write_table

PLANS = {"=basic()": 10, "<b>plus</b>": 30, "größer": 90}


def customers(n, seed):
    rng = np.random.default_rng(seed)
    plan = rng.choice(list(PLANS), n)
    return pd.DataFrame(
        {
            "id": [f"{seed}{i:04}" for i in range(n)],
            "plan": plan,
            "price": np.round([PLANS[name] for name in plan] * rng.lognormal(0, 0.05, n), 2),
            "refund": np.round(rng.lognormal(3, 1, n) * (rng.random(n) < 0.2), 1),
            "seats": rng.poisson(2, n) + (plan == "größer") * 5,
            "active": rng.random(n) < 0.7,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=n), "D"),
            "note": [f'=said; that, "it"\nwas {word} enough' for word in rng.integers(10**6, size=n)],
        }
    )


TRAIN, TEST = customers(1200, 0), customers(1000, 1)


@pytest.fixture(scope="module")
def model():
    return fb.TableModel(width=64, random_state=0).fit(TRAIN.assign(price=TRAIN.price.mask(TRAIN.index % 9 == 0)))


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model"


def records(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_kinds_are_inferred_and_can_be_overridden(model):
    kinds = "identifier", "category", "real", "real", "integer", "boolean", "date", "text"
    assert tuple(model.kinds_.values()) == kinds
    other = fb.TableModel({"Seats": "category", "price": "ignored"}, max_epochs=1).fit(TRAIN)
    assert (other.kinds_["seats"], other.kinds_["price"]) == ("category", "ignored")
    with pytest.raises(fb.InputError, match="no column 'sets'"):
        fb.TableModel({"sets": "real"}).fit(TRAIN)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("n", [str(i) for i in range(100)], "identifier"),
        ("customerId", [str(i * 37 % 991) for i in range(50)] * 4, "identifier"),
        ("contact", [f"a{i}@example.com" for i in range(5)] * 20, "identifier"),
        ("agent", ["007", "008", "12"] * 30, "category"),
        ("zip", ["10115", "80331", "20095"] * 30, "category"),
        ("cost", ["$1,200.50", "$3.25", "NA"] * 30, "real"),
        ("rooms", ["1", "2", "3+"] * 30, "category"),
        ("weight", [str(i * 7919 % 10007) for i in range(100)], "integer"),
        ("day", ["3 Feb 2021", "14 Mar 2021"] * 30, "date"),
        ("day", ["25/12/21", "01/02/22"] * 30, "date"),
        ("time", ["3/14/2021 2:30 PM", "3/2/2021 12:05 AM"] * 30, "date"),
        ("mass", [f"1.{i}e30" for i in range(60)], "real"),
        ("empty", ["", "?"] * 30, "ignored"),
    ],
)
def test_kinds_of_typed_cells(name, cells, kind):
    assert kind_of(Cells(pd.Series(cells, name=name)), Spelling()) == kind


def test_probabilities_sum_to_one_and_samples_follow_them():
    rng = np.random.default_rng(0)
    count = rng.binomial(5, 0.5, 400)
    table = pd.DataFrame({"count": count, "side": np.where(rng.random(400) < count / 5, "left", "right")})
    model = fb.TableModel(width=16, max_epochs=60, random_state=0).fit(table)
    every = pd.DataFrame(itertools.product(range(-200, 200), ["left", "right", "unseen"]), columns=table.columns)
    every["p"] = np.exp(model.score_samples(every))
    assert every.p.sum() == pytest.approx(1, abs=1e-3)
    seen = every.merge(model.sample(5000, 0).value_counts(normalize=True).reset_index())
    np.testing.assert_allclose(seen.proportion, seen.p, atol=0.025)
    np.testing.assert_allclose(model.surprise(table).sum(axis=1), -model.score_samples(table), rtol=1e-6)


def test_p_values_are_calibrated_and_the_odd_cell_is_named(model):
    assert 0.01 < np.mean(clone_calibrated(model).p_values(TEST) <= 0.05) < 0.075
    odd = TEST[TEST.plan == "größer"][:20].assign(price=55.0)
    result = model.explain(odd)
    assert result.p_value.max() < 0.05 and set(result.odd_column) == {"price"}
    np.testing.assert_allclose(result.expected.astype(float), 90, rtol=0.1)


def clone_calibrated(model):
    return pickle.loads(pickle.dumps(model)).calibrate(customers(2000, 2))


@pytest.mark.parametrize("column", ["price", "refund", "seats"])
def test_a_far_number_scores_worse_the_farther_it_is(model, column):
    for sign in 1, -1:
        result = model.explain(TEST.iloc[[0] * 6].assign(**{column: sign * 10.0 ** np.array([4, 5, 7, 12, 30, 100])}))
        assert np.isfinite(result.log_probability).all() and np.all(np.diff(result.log_probability) < 0)
        assert np.all(np.diff(result.p_value) <= 0) and set(result.odd_column) == {column}


def test_missing_cells_are_filled_from_later_columns_too(model):
    with_gaps = TEST.assign(plan=TEST.plan.mask(TEST.index % 2 == 0), price=TEST.price.mask(TEST.index % 2 == 1))
    filled = model.impute(with_gaps)
    assert np.mean(filled.plan == TEST.plan) > 0.99 and np.median(abs(filled.price / TEST.price - 1)[1::2]) < 0.06
    pd.testing.assert_frame_equal(filled.mask(with_gaps.isna()), with_gaps)
    first, second = model.impute(with_gaps, draws=2, random_state=0)
    assert np.mean(first.plan == TEST.plan) > 0.97 and np.mean(first.price != second.price) > 0.4
    assert np.mean(model.complete(with_gaps, 0).plan[::2] == TEST.plan[::2]) < 0.5


def test_samples_have_the_types_and_shapes_of_the_data(model, saved):
    assert model.sample(1000, 0).price.isna().mean() == pytest.approx(1 / 9, abs=0.04)
    sampled = model.sample(1000, 0, gaps=False)
    assert sampled[["id", "note"]].isna().all(axis=None) and b"enough" not in saved.read_bytes()
    assert sampled.dtypes[1:-1].equals(TRAIN.dtypes[1:-1]) and sampled.price.equals(sampled.price.round(2))
    assert np.mean(sampled.refund == 0) == pytest.approx(0.8, abs=0.06) and sampled.refund.min() == 0
    assert all(stats.ks_2samp(sampled[name], TEST[name]).statistic < 0.1 for name in ("price", "seats", "joined"))
    assert np.mean(model.sample(200, 0, given={"price": 90}).plan == "größer") > 0.95
    pd.testing.assert_frame_equal(fb.load(saved).sample(1000, 0, gaps=False), sampled)
    with pytest.raises(fb.InputError, match="'gold' is not a value"):
        model.sample(given={"plan": "gold"})


def test_other_types_of_column_come_back(tmp_path):
    table = pd.DataFrame(
        {
            "when": pd.date_range("2021-03-01", periods=60, freq="7h", tz="Europe/Oslo"),
            "grade": pd.Categorical([1, 2, 3] * 20),
            "count": pd.array([1, None, 5] * 20, "Int64"),
            "ratio": np.float32([0.1, 0.25, np.nan] * 20),
            "same": 4.5,
            "lists": [[i] for i in range(60)],
        }
    )
    model = clone(fb.TableModel(max_epochs=2)).fit(table)
    assert list(map(str, model.sample(5, gaps=False).dtypes[:5])) == list(map(str, table.dtypes[:5]))
    assert model.impute(table).dtypes.equals(table.dtypes) and model.impute(table).notna().all(axis=None)
    table.to_parquet(tmp_path / "a.parquet")
    np.testing.assert_allclose(model.score_samples(tmp_path / "a.parquet"), model.score_samples(table), rtol=1e-5)


@pytest.mark.parametrize(
    "form",
    [
        {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"sep": "\t", "encoding": "utf-16", "date_format": "%m/%d/%Y", "na_rep": "NA"},
        {"na_rep": "?", "date_format": "%d %b %Y", "quoting": csv.QUOTE_ALL, "index": True},
    ],
)
@pytest.mark.parametrize("title", ["", "Customers, 2024\n\n", "Exported{0}today{0}{0}\n"])
def test_a_file_as_people_save_it(model, tmp_path, form, title):
    table, form = TEST[:60].assign(price=TEST.price[:60].mask(TEST.seats[:60] < 2)), {"index": False} | form
    shouted = table.assign(plan=table.plan.str.upper()).rename(columns=str.upper).iloc[:, ::-1]
    text = title.format(form.get("sep", ",")) + shouted.to_csv(**form) + "\n" + form.get("sep", ",") * 7 + "\n"
    (tmp_path / "a.csv").write_bytes(text.encode(form.get("encoding", "utf-8")))
    np.testing.assert_allclose(model.score_samples(tmp_path / "a.csv"), model.score_samples(table), rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text.partition("\n")[0], "has no rows"),
        (lambda text: text.replace("seats", "chairs"), "no column 'seats'"),
        (lambda text: text + "1,2\n", "line 5, has 2 cells"),
        (lambda text: text + '"1,2\n', "line 5, is not CSV"),
        (lambda text: text.replace("1.5", "l.5"), "line 2, column 'price': 'l.5' is not a number"),
        (lambda text: text.replace("1.5", '"1,500"').replace(".5", ""), "decimals or for thousands"),
        (lambda text: text.replace("2020-01-02", "01/02/2020"), "--day-first"),
        (lambda text: text.partition("\n")[2], "values, not names"),
    ],
)
def test_bad_files_are_named_and_nothing_is_written(saved, tmp_path, command, change, message):
    text = "plan,price,refund,seats,active,joined\n" + "größer,1.5,2.5,3,True,2020-01-02\n" * 3
    (tmp_path / "a.csv").write_text(change(text), "utf-8")
    status, _, errors = command("score", saved, tmp_path / "a.csv", "--out", tmp_path / "out.csv")
    assert status == 1 and message in errors
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "model"]


def test_the_commands_keep_cells_and_write_no_formula(tmp_path, command, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fewbits.io.tabular.tables.BLOCK_CELLS", 800)
    TRAIN[:300].assign(plan=TRAIN.plan[:300].mask(TRAIN.seats < 1)).to_csv("a.csv", index=False, float_format="%.3f")
    status, _, errors = command("fit", "table", "a.csv", "--kinds", "seats=category", "--seed", 0, "--out", "m")
    assert status == 0 and "text (left out): 'note'" in errors
    for words in ("score", "m", "a.csv"), ("impute", "m", "a.csv"), ("sample", "m", "--given", "plan==basic()"):
        for suffix in "csv", "parquet":
            assert command(*words, "--out", f"{words[0]}.{suffix}")[0] == 0
    typed, scored, filled, sampled = (records(tmp_path / f"{name}.csv") for name in ("a", "score", "impute", "sample"))
    assert [row[:8] for row in scored] == typed and scored[0][8:] == list(pd.read_parquet("score.parquet"))[8:]
    changes = {(old, new) for pair in zip(typed, filled, strict=True) for old, new in zip(*pair) if old != new}
    assert {old for old, _ in changes} == {""} and ("", "'=basic()") in changes
    assert {row[1] for row in sampled[1:]} == {"'=basic()"} and not any(row[-1].startswith("=") for row in scored)
    assert command("impute", "m", "score.parquet", "--draws", 2, "--out", "draws.tsv")[0] == 0
    assert pd.read_csv("draws.tsv", sep="\t").draw.value_counts().tolist() == [300, 300]
    assert command("report", "m", "a.csv", "--out", "page.html")[0] == 0
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator(".columns")).to_contain_text("<b>plus</b>")


@given(st.lists(st.lists(st.text('ab0 ,;"\n\r=é', max_size=5), min_size=2, max_size=2), min_size=1, max_size=5))
def test_any_cells_pass_through(tmp_path_factory, rows):
    rows, text, folder = [["k", *row] for row in rows], io.StringIO(), tmp_path_factory.mktemp("cells")
    csv.writer(text).writerows(table := [["key", "x", "y"], *rows])
    (folder / "a.csv").write_bytes(text.getvalue().encode())
    write_table(folder / "b.csv", TableFile(folder / "a.csv"))
    assert records(folder / "b.csv") == table
