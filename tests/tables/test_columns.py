"""What a column holds comes back as it was: its spelling, its codes and its precision."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import fewbits as fb
from fewbits.density.tables.data.categories import nearest_spellings
from fewbits.density.tables.data.cells import Spelling
from fewbits.density.tables.data.scales import find_spikes
from fewbits.density.tables.data.survey import Survey
from fewbits.density.tables.training import Settings

RNG = np.random.default_rng(0)
DAYS = pd.Series(pd.Timestamp("2021-01-01") + pd.to_timedelta(RNG.integers(900, size=300), "D"))
MASS = pd.Series(RNG.normal(4200, 600, 300).round(-1))


def fitted(table, epochs=2, **options):
    return fb.TableModel(width=16, max_epochs=epochs, random_state=0, **options).fit(pd.DataFrame(table))


def test_rare_values_from_a_list_are_spikes_and_chance_repeats_are_not():
    distinct = np.arange(60) * 137.0
    assert find_spikes(distinct, np.full(60, 5), 1).all()
    assert not find_spikes(distinct, np.where(np.arange(60) < 12, 5, 1), 1).any()


def test_the_decimal_mark_is_kept_from_training(tmp_path, command):
    fitted({"amount": ["1.234,5", "2.500", "3.100,25", "980"] * 20, "kind": "a"}).save(tmp_path / "model")
    model = fb.load(tmp_path / "model")
    scores = [model.score_samples(pd.DataFrame({"amount": [cell], "kind": "a"})) for cell in ("2.500", 2500, "2500.0")]
    assert scores[0] == scores[1] == scores[2]
    assert command("sample", tmp_path / "model", "--out", tmp_path / "rows.csv")[0] == 0
    assert model.sheet(tmp_path / "rows.csv").values[:, 0].min() >= 980


def test_na_is_a_region_beside_regions_and_a_gap_beside_words():
    table = pd.DataFrame({"x": ["NA", "EU", "APAC", ""] * 20, "sex": ["male", "female", "NA", "male", "male"] * 16})
    model = fitted(table)
    filled = model.impute(table)
    assert set(filled.x[::4]) == {"NA"} and "" not in set(filled.x) and "NA" not in set(filled.sex)
    assert "NA" in set(model.sample(100, 0).x) and set(model.sample(5, given={"x": "NA"}).x) == {"NA"}
    assert "NA" not in set(fitted(table, missing=["NA"]).impute(table).x)


def test_one_wild_cell_changes_nothing():
    table = pd.DataFrame({"mass": MASS.mask(MASS.index == 7, 999999999), "wing": (MASS / 20).round(-1)})
    model = fitted(table, epochs=60)
    assert np.mean(abs(model.impute(table.assign(mass=np.nan)).mass - MASS)) < 200
    heavy = model.explain(table[:5].assign(mass=38_000))
    assert heavy.p_value.max() < 0.05 and set(heavy.odd_column) == {"mass"}
    assert model.sample(500, 0).mass.max() <= MASS.max()


def test_a_marker_means_missing(tmp_path, command):
    table = pd.DataFrame({"mass": MASS.mask(MASS.index % 4 == 0, -200), "day": DAYS})
    assert fitted(table, missing=[-200]).transform(table).mass.min() > 2000
    table.to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",")
    fit = "fit", "table", tmp_path / "a.csv", "--max-epochs", 1, "--missing", -200, "--missing", "unknown"
    assert command(*fit, "--out", tmp_path / "model")[0] == 0
    assert command("impute", tmp_path / "model", tmp_path / "a.csv", "--out", tmp_path / "b.csv")[0] == 0
    assert pd.read_csv(tmp_path / "b.csv", sep=";", decimal=",").mass.min() > 2000
    with pytest.raises(fb.InputError, match="list of markers"):
        fitted(table, missing=-200)


@pytest.mark.parametrize("dtype", [int, str])
@pytest.mark.parametrize("kinds", [None, {"day": "date"}])
def test_compact_dates_stay_compact(dtype, kinds):
    table = pd.DataFrame({"day": DAYS.dt.strftime("%Y%m%d").astype(dtype), "mass": MASS})
    model = fitted(table, kinds=kinds)
    filled = model.impute(table.assign(day=table.day.mask(table.index < 9))).day
    days = pd.to_datetime(filled.astype(int).astype(str), format="%Y%m%d")
    assert model.kinds_["day"] == "date" and days.between(DAYS.min(), DAYS.max()).all()
    if dtype is int:
        assert pd.to_datetime(model.sample(50).day.astype(str), format="%Y%m%d").between(DAYS.min(), DAYS.max()).all()


def test_dates_keep_their_zone():
    table = pd.DataFrame({"at": DAYS.dt.strftime("%Y-%m-%dT09:00:00+05:30"), "mass": MASS})
    model = fitted(table, epochs=30)
    assert model.impute(table.assign(at=table["at"][9:]))["at"].str.endswith("T09:00:00+05:30").all()
    assert set(model.sample(20, 0, temperature=0.5)["at"].dt.strftime("%H:%M %z")) == {"09:00 +0530"}
    in_utc = table.assign(at=pd.to_datetime(table["at"], utc=True))
    np.testing.assert_allclose(model.score_samples(in_utc), model.score_samples(table))


@pytest.mark.parametrize("with_start", [False, True])
def test_a_date_for_no_end_is_kept_whole(with_start):
    ends = (DAYS + pd.to_timedelta(MASS // 100, "D")).dt.strftime("%Y-%m-%d").mask(MASS > 4400, "9999-12-31")
    table = pd.DataFrame({"mass": MASS, "start": DAYS if with_start else 1, "end": ends})
    model = fitted(table, epochs=60)
    for dates in model.impute(table.assign(end=ends[200:])).end[:200], model.sample(300, 0).end.astype(str):
        is_open = dates.str.startswith("9999-12-31")
        assert dates[~is_open].str[:4].between("2021", "2023").all() and 0.2 < is_open.mean() < 0.55


def test_a_price_index_is_modelled():
    assert fitted({"price_index": RNG.integers(80, 160, 300)}).kinds_ == {"price_index": "integer"}


@pytest.mark.parametrize("other", [9007199254740995, 7, -(2**62) - 1])
@pytest.mark.parametrize("dtype", [int, str])
def test_large_whole_numbers_are_exact(other, dtype):
    model = fitted({"n": pd.Series([9007199254740993, other] * 50).astype(dtype)}, epochs=30)
    assert set(map(int, model.sample(100, 0, temperature=0.5).n)) == {9007199254740993, other}


def test_calibration_rows_play_no_part_in_the_columns():
    table = pd.DataFrame({"mass": np.arange(100) * 1.37 + 0.01})
    n_held_out = 0
    for seed in range(12):
        model = fb.TableModel(width=2, depth=1, max_epochs=1, random_state=seed).fit(table)
        rest = table.drop(Survey(table, {}, Spelling()).split(model._seed()).calibration)
        assert (model.columns_[0]["low"], model.columns_[0]["high"]) == (rest.mass.min(), rest.mass.max())
        if n_held_out := n_held_out + (np.ptp(rest.mass) < np.ptp(table.mass)):
            break
    assert n_held_out


def test_the_network_is_sized_to_a_wide_table():
    settings = Settings.for_shape(70, 4000)
    assert settings.width * 4 * settings.components * 4000 < 3e6 and settings.tasks <= 70
    model = fb.TableModel(max_epochs=1).fit(RNG.normal(size=(20, 210)))
    assert model.n_parameters_ < 600 * 210 + 15_000


def test_an_imputer_in_a_pipeline():
    X = np.c_[MASS, MASS / 20 + RNG.normal(0, 3, 300)] / [600, 30]
    X[::5, 0], labels = np.nan, MASS > 4200
    for table in X, pd.DataFrame(X, columns=["mass", "wing"]):
        pipeline = make_pipeline(fb.TableModel(width=16, max_epochs=20, random_state=0), LogisticRegression())
        assert pipeline.fit(table, labels).score(table, labels) > 0.9
        assert type(pipeline[0].transform(table)) is type(table)
    assert pipeline[0].set_output(transform="pandas").transform(table).columns.tolist() == ["mass", "wing"]


def test_the_named_cell_is_not_one_that_looks_as_expected():
    """A large family explains its own size, so that only its distance from other rows shows it."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"siblings": rng.poisson(0.4, 400), "fare": rng.lognormal(3, 0.8, 400).round(2)})
    table.loc[:6] = [8, 69.55]
    assert set(fitted(table, epochs=150).explain(table[:7]).odd_column) == {"siblings"}


def test_a_binary_column_is_left_out():
    assert fitted({"blob": [b"\xff\xfe", b"\x80"] * 150, "mass": MASS}).kinds_["blob"] == "ignored"


@given(st.text("abcdef", min_size=5, max_size=9), st.data())
def test_one_slip_of_the_keyboard_is_recognised(word, data):
    i = data.draw(st.integers(0, len(word) - 2))
    head, tail = word[:i], word[i + 2 :]
    slips = [head + middle + tail for middle in (word[i], word[i + 1] + word[i], "x" + word[i + 1])]
    assert nearest_spellings([*slips, word + "x", "xy" + word[2:]], ["zzzzz", word]).tolist() == [1, 1, 1, 1, -1]
