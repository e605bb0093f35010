import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_tables import keeps_the_rules, spoiled, trips
from playwright.sync_api import expect

import fewbits as fb
from fewbits.density.tables.data.cells import Spelling
from fewbits.density.tables.data.survey import Survey
from fewbits.density.tables.findings import describe_cells
from fewbits.density.tables.schema import Schema

TRAIN, TEST = trips(1500, 0), trips(400, 1)


@pytest.fixture(scope="module")
def model():
    return fb.TableModel(width=64, max_epochs=100, random_state=0).fit(TRAIN)


def rules_of(table):
    schema, _ = Schema.of_survey(Survey(table, {}, Spelling()), np.arange(len(table)))
    return {words for _, _, words, _ in schema.describe()}


def test_rules_are_found_despite_mistakes_and_are_saved(model, tmp_path):
    assert set(model.rules_.rule) == rules_of(spoiled(TRAIN)[0])
    assert dict(zip(model.rules_.column, model.rules_.kind)) == {
        "dropoff": "order",
        "total": "formula",
        "borough": "lookup",
        "fare": "step",
    }
    assert model.rules_.rule[1].startswith("total = fare + tip + one of 3.30, ")
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(fb.load(tmp_path / "model").explain(TEST), model.explain(TEST))


def test_products_differences_and_chains_are_found_and_kept():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"profit": 0.0, "units": rng.integers(1, 30, 500), "price": rng.uniform(1, 9, 500).round(2)})
    table["revenue"] = (table.units * table.price).round(2)
    table["cost"] = (table.revenue * rng.uniform(0.9, 1.05, 500)).round(2)
    table["profit"] = (table.revenue - table.cost).round(2)
    model = fb.TableModel(max_epochs=5, random_state=0).fit(table)
    assert len(model.rules_) == 2
    for rows in model.sample(300, 0), model.impute(table.assign(units=np.nan, cost=np.nan)):
        assert np.mean(np.isclose(rows.revenue, rows.units * rows.price, atol=0.011)) > 0.99
        assert np.mean(np.isclose(rows.profit, rows.revenue - rows.cost)) > 0.99


@settings(max_examples=15)
@given(st.lists(st.sampled_from([-1, 0, 1]), min_size=5, max_size=5), st.integers(0, 99))
def test_any_signed_sum_is_found_and_nothing_else(signs, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.lognormal(3, 1, (300, 5)).round(2), columns=list("abcde"))
    assert not rules_of(table.assign(few=rng.integers(5, size=300), others=rng.integers(5, size=300)))
    if any(sign > 0 for sign in signs):
        (rule,) = rules_of(table.assign(z=(table @ signs).round(2)))
        assert {word for word in rule.split() if word.isalpha()} == {"z", *table.columns[np.flatnonzero(signs)]}


def test_a_lookup_may_leave_one_category_open():
    who = np.repeat(["man", "woman", "child"], [300, 200, 50])
    sex = np.where(who == "child", np.arange(550) % 2, who == "man")
    assert rules_of(pd.DataFrame({"who": who, "x": np.take(["female", "male"], sex)})) == {"who decides x"}


def timetable(n_rows):
    """Two towns decide a distance. A time is written as 1730, and also as an hour and a minute."""
    rng = np.random.default_rng(0)
    start, end = rng.integers(4, size=(2, n_rows))
    table = pd.DataFrame({"start": np.take(list("ABCD"), start), "end": np.take(list("WXYZ"), end)})
    table["miles"] = rng.permutation(np.arange(100, 260, 10)).reshape(4, 4)[start, end]
    table["hour"], table["minute"] = rng.integers(5, 23, n_rows), rng.integers(60, size=n_rows)
    table["due"] = 100 * table.hour + table.minute
    table["delay"] = rng.integers(40, size=n_rows)
    return table.assign(left=table.due + table.delay)


def test_units_and_pairs_of_keys_are_found_kept_and_blamed_rightly(tmp_path):
    table = timetable(600)
    fb.TableModel(width=32, max_epochs=10, random_state=0).fit(table).save(tmp_path / "model")
    model = fb.load(tmp_path / "model")
    assert {"start and end decide miles", "due = 100 × hour + minute"} <= set(model.rules_.rule)
    sampled = model.sample(200, 0)
    assert sampled.due.equals(100 * sampled.hour + sampled.minute)
    routes = table[["start", "end", "miles"]].drop_duplicates()
    assert len(sampled[routes.columns].astype(object).merge(routes)) == 200
    for columns in ["miles", "hour"], ["end", "minute"]:
        assert (model.impute(table[:50].assign(**dict.fromkeys(columns))) == table[:50]).all(axis=None)

    # `left` bears out `due`, so the slip must be in its parts.
    slipped = table[table.minute < 40][:20].assign(minute=lambda rows: rows.minute + 10)
    assert model.explain(slipped).odd_column.eq("minute").all()


def test_samples_are_like_the_data(model):
    rows = model.sample(2000, 0)
    assert keeps_the_rules(rows).all() and np.all(rows.fare % 0.5 == 0)
    assert (rows.dropoff - rows.pickup).dt.total_seconds().corr(rows.distance) > 0.8
    assert np.mean(rows.pickup.dt.hour < 6) < 0.01 and np.mean(rows.pickup.dt.day_of_week > 4) < 0.02
    assert rows.pickup.between(TRAIN.pickup.min(), TRAIN.pickup.max()).all()
    assert np.mean(rows.rating.isna() == (rows.payment == "cash")) > 0.95
    assert model.sample(200, 0, gaps=False).drop(columns="email").notna().all(axis=None)


def test_samples_keep_the_rules_round_a_given_cell(model):
    rows = model.sample(300, 0, given={"total": 20.3, "borough": "Queens"})
    assert keeps_the_rules(rows).mean() > 0.98 and set(rows.total) == {20.3} and set(rows.zone) == {"Astoria", "Corona"}


@pytest.mark.parametrize("columns", [["dropoff"], ["pickup"], ["tip"], ["total", "zone"], ["fare", "tip", "borough"]])
def test_fills_keep_the_rules(model, columns):
    blanked = TEST.assign(**{name: TEST[name].mask(TEST.index >= 0) for name in columns})
    best, drawn = model.impute(blanked), model.impute(blanked, draws=1, random_state=0)[0]
    assert keeps_the_rules(best).mean() > 0.99 and keeps_the_rules(drawn).mean() > 0.99
    assert (best.dropoff - best.pickup - (TEST.dropoff - TEST.pickup)).abs().mean() < pd.Timedelta(minutes=2.5)
    if columns == ["tip"]:
        assert np.mean(best.tip[TEST.payment == "cash"] == 0) > 0.9


def test_cells_that_cannot_go_together_are_refused_or_get_no_negative_fill():
    model = fb.TableModel(width=8, max_epochs=1, random_state=0).fit(TRAIN[:300].drop(columns="rating"))
    for cells in {"total": 10.3, "fare": 20}, {"pickup": "2019-04-02 12:00:00", "dropoff": "2019-04-01 12:00:00"}:
        with pytest.raises(fb.InputError, match="no way to keep the rule"):
            model.sample(30, 0, given=cells)
    assert keeps_the_rules(model.sample(30, 0, given={"total": 20.3})).all()
    assert set(model.impute(TEST[:5].assign(total=10.3, fare=20.0, tip=np.nan)).tip) == {0}


@pytest.fixture(scope="module")
def shop():
    """Its model is barely trained, so that only the rules can find the fills."""
    rng = np.random.default_rng(0)
    prices = {"pen": 2.5, "mug": 7.95, "lamp": 17.25, "iron": 32.0, "fan": 45.99, "chair": 129.0, "desk": 249.0}
    table = pd.DataFrame({"product": rng.choice(list(prices), 600), "qty": rng.integers(1, 13, 600)})
    table["price"] = table["product"].map(prices)
    table["delivery"] = rng.choice([0, 4.95, 9.9], 600)
    table["total"] = (table.qty * table.price + table.delivery).round(2)
    return table, fb.TableModel(width=8, max_epochs=1, random_state=0).fit(table)


@pytest.mark.parametrize(
    "columns", [["product", "price"], ["qty", "delivery"], ["product", "price", "qty", "delivery"]]
)
def test_the_few_fills_that_add_up_are_found(shop, columns):
    table, model = shop
    blanked = table[:60].assign(**dict.fromkeys(columns, np.nan))
    for rows in model.impute(blanked), model.impute(blanked, draws=1, random_state=0)[0]:
        np.testing.assert_allclose(rows.qty * rows.price + rows.delivery, rows.total, atol=0.011)
        assert rows.delivery.isin(table.delivery).all()
        assert len(rows.merge(table[["product", "price"]].drop_duplicates())) == 60


def test_a_total_that_one_order_makes_is_never_refused(shop):
    rows = shop[1].sample(100, 0, given={"total": 502.95})
    assert rows.drop_duplicates().to_numpy().tolist() == [["desk", 2, 249, 4.95, 502.95]]


def test_no_finding_expects_what_it_found(model):
    sheet = model.sheet(TEST[:20])
    rows, columns = np.nonzero(np.isfinite(sheet.values))
    findings = describe_cells(model.joint, sheet, rows, columns)
    assert not findings.found.eq(findings.expected).any()
    assert findings.expected[findings.column == "borough"].eq("").all()


def test_a_later_month_still_gets_its_durations(model):
    later = TEST.assign(pickup=TEST.pickup + pd.Timedelta(weeks=30), dropoff=pd.NaT)
    assert (model.impute(later).dropoff - later.pickup).between(pd.Timedelta(0), pd.Timedelta(hours=2)).all()


def test_probabilities_sum_to_one_over_a_total_and_over_a_date(model):
    row = TEST.iloc[[0]].assign(dropoff=pd.NaT, zone=None, borough=None, rating=np.nan)
    totals = row.loc[[0] * 6000].assign(total=np.arange(-2000, 4000) / 100)
    assert np.exp(-model.surprise(totals).total).sum() == pytest.approx(1, abs=0.02)

    days = pd.DataFrame({"day": TRAIN.pickup.dt.normalize() + pd.to_timedelta(TRAIN.index % 9 * 70, "D")})
    every_day = pd.DataFrame({"day": pd.date_range("2012-01-01", "2028-01-01")})
    of_days = fb.TableModel(width=8, max_epochs=3, random_state=0).fit(days)
    assert np.exp(of_days.score_samples(every_day)).sum() == pytest.approx(1, abs=0.02)


def test_typos_and_broken_rules_rank_first_with_the_right_cell(model):
    table, columns = spoiled(TEST)
    explained = model.explain(table)
    assert explained.odd_column[: len(columns)].tolist() == columns
    assert set(range(len(columns))) <= set(explained.p_value.nsmallest(len(columns) + 2).index)
    assert explained.p_value[: len(columns)].max() < 0.02 and np.mean(explained.p_value <= 0.05) < 0.12
    assert explained.expected[:2].tolist() == ["credit card", TEST.borough[1]]


def test_swapped_categories_and_a_moved_space_are_named(model):
    table = TEST[:2].copy()
    table.loc[0, ["payment", "zone"]] = table.zone[0], table.payment[0]
    table.loc[1, "payment"] = "creditc ard"
    findings = describe_cells(model.joint, model.sheet(table), np.arange(2), np.array([4, 4]))
    assert findings.reason.tolist() == ["swapped with zone?", "did you mean credit card?"]


def test_a_source_that_mends_nothing_is_not_blamed(shop):
    table, model = shop
    assert set(model.explain(table[:30].assign(total=table.total + 0.37)).odd_column) == {"total"}


def test_many_rows_score_as_a_few_do(shop):
    table, model = shop
    n_threads, many = torch.get_num_threads(), pd.concat([table] * 8)
    np.testing.assert_allclose(model.score_samples(many), np.tile(model.score_samples(table), 8), rtol=1e-5)
    assert torch.get_num_threads() == n_threads


def test_any_column_is_predicted(model):
    assert np.mean(model.predict(TEST.drop(columns="payment"), "payment") == TEST.payment) > 0.97
    assert np.mean(abs(model.predict(TEST, "Distance") / TEST.distance - 1)) < 0.15
    boroughs = model.predict_proba(TEST, "borough")
    assert boroughs.idxmax(axis=1).tolist() == TEST.borough.tolist() and boroughs.max(axis=1).min() > 0.99
    assert model.predict_proba(TEST, "rating").columns.tolist() == [1, 2, 3, 4, 5]
    totals = model.predict_proba(TEST, "total")
    np.testing.assert_allclose(totals.sum(axis=1), 1)
    assert np.mean([total in interval for total, interval in zip(TEST.total, totals.idxmax(axis=1))]) > 0.65
    with pytest.raises(fb.InputError, match="left out as identifier"):
        model.predict(TEST, "email")


def test_the_page(model, page, tmp_path):
    table = spoiled(TEST)[0]
    table.loc[10:29, "zone"] = "Harlme"
    path = fb.report(model, table, tmp_path / "page.html")
    assert "example.com" not in path.read_text("utf-8")
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(path.as_uri())
    expect(page.locator(".finding", has_text="did you mean Harlem?")).to_have_count(1)
    expect(page.locator(".finding", has_text="did you mean Harlem?")).to_contain_text("and 19 more")
    n_listed = sum(
        1 + int(text.split()[3]) if "more" in text else 1 for text in page.locator(".place").all_text_contents()
    )
    assert n_listed == np.sum(model.p_values(table) <= 0.05)
    found, expected = (page.locator(name).first.bounding_box() for name in (".found", ".expected"))
    assert found["y"] == expected["y"] and expected["x"] + expected["width"] <= 320
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    expect(page.locator("#rules")).to_contain_text("zone decides borough")
    expect(page.locator("#samples tr")).to_have_count(7)
    real, sampled = page.locator(".bars small").last.inner_text().split(" / ")  # of missing ratings
    assert abs(int(real) - 30) < 6 and abs(int(sampled) - 30) < 6


def checkups(n, seed):
    rng = np.random.default_rng(seed)
    seen = pd.Timestamp("2021-01-01", tz="UTC") + pd.to_timedelta(rng.integers(2 * 365 * 1440, size=n), "min")
    local = seen.tz_convert("Europe/Berlin")
    table = pd.DataFrame({"seen": seen, "year": local.year, "month": local.month, "hour": local.hour})
    table["weekday"] = local.day_name()
    table["metres"] = rng.normal(1.72, 0.09, n).round(2)
    table["kilos"] = (table.metres**2 * rng.lognormal(3.2, 0.15, n)).round(1)
    return table.assign(bmi=(table.kilos / table.metres**2).round(1))


def test_parts_of_dates_and_curves_are_found_kept_and_explained(tmp_path):
    train, test = checkups(600, 0), checkups(60, 1)
    train.loc[:2, "kilos"] *= 10
    fb.TableModel(width=32, max_epochs=3, random_state=0).fit(train).save(tmp_path / "model")
    model = fb.load(tmp_path / "model")
    assert sorted(model.rules_.kind) == ["calendar"] * 4 + ["curve"]
    assert "hour is the hour of seen in Europe/Berlin" in set(model.rules_.rule)

    given = model.sample(60, 0, given={"month": 2, "hour": 7, "bmi": 24})
    fills = [model.impute(test.assign(**{name: np.nan})) for name in ("seen", "month", "metres", "kilos", "bmi")]
    for rows in model.sample(200, 0), given, *fills:
        local = pd.to_datetime(rows.seen, utc=True).dt.tz_convert("Europe/Berlin").dt
        assert np.array_equal(np.c_[local.year, local.month, local.hour], rows[["year", "month", "hour"]])
        assert np.array_equal(local.day_name(), rows.weekday)
        assert np.mean(np.isclose(rows.bmi, rows.kilos / rows.metres**2, rtol=0.02)) > 0.95

    right = test.loc[0].copy()
    test.loc[0, "month"] = right.month % 12 + 1
    test.loc[1, "bmi"] += 2
    assert set(model.explain(test).p_value.nsmallest(2).index) == {0, 1}
    finding = describe_cells(model.joint, model.sheet(test), np.array([0]), np.array([2])).iloc[0]
    assert finding.reason == f"going by the month of seen in Europe/Berlin, month would be {right.month}"


def test_loose_relations_and_chance_parts_of_dates_are_no_rules():
    table, rng = checkups(600, 0), np.random.default_rng(1)
    table["bmi"] = (table.bmi * rng.lognormal(0, 0.03, 600)).round(1)
    table["seen"] = rng.permutation(table.seen)
    assert not rules_of(table)


def test_a_fee_that_is_nearly_always_zero_is_a_term_only_where_it_adds_up():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.lognormal(5, 1, (1000, 3)).round(2), columns=["due", "principal", "interest"])
    for name in "fee", "refund":
        table[name] = np.where(rng.random(1000) < 0.008, rng.uniform(15, 40, 1000).round(2), 0)
    table["paid"] = (table.principal + table.interest + table.fee).round(2)
    assert rules_of(table) == {"paid = principal + interest + fee"}


def test_a_round_amount_that_is_split_into_cents_stays_round_in_samples():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"loan": 100 * rng.integers(10, 400, 300)})
    table["repaid"] = (table.loan * rng.uniform(0.05, 0.5, 300)).round(2)
    table["balance"] = (table.loan - table.repaid).round(2)
    rows = fb.TableModel(width=32, max_epochs=2, random_state=0).fit(table).sample(100, 0)
    assert np.all(rows.loan % 100 == 0)
    np.testing.assert_allclose(rows.balance + rows.repaid, rows.loan)
