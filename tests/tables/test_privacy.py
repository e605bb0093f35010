import itertools
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fewbits as fb
from fewbits.density.tables.data.cells import Cells, Spelling
from fewbits.density.tables.data.kinds import kinds_of
from fewbits.density.tables.inference.centres import group_means, standardised

RNG = np.random.default_rng(0)
WORDS = ["".join(letters) for letters in itertools.product("bdkmr", "aeiou", "lnst", "aeo")]
SURNAMES = ["Whitlock", "Okafor", "Ferreira", "Lindqvist", "Achterberg", "Nakamura", "Kowalski", "Haddad"]
PEOPLE = {
    "names": [f"{first.title()} {last.title()}" for first, last in zip(WORDS, WORDS[::-1])],
    "logins": WORDS,
    "surnames": [word.title() for word in WORDS],
    "codes": [f"P-{number}" for number in RNG.permutation(9000)[:300] + 1000],
    "numbers": (RNG.permutation(120) + 1).tolist(),
}


def visits(style, n_people=120, n_rows=720):
    rng = np.random.default_rng(1)
    people = pd.DataFrame({"x": PEOPLE[style][:n_people]})
    people["born"] = pd.Timestamp("1940-01-01") + pd.to_timedelta(rng.integers(20_000, size=n_people), "D")
    people["salary"] = rng.integers(20_000, 90_000, n_people)
    people["diagnosis"] = ["kuru", *rng.choice(["asthma", "gout", "anaemia", "migraine"], n_people - 1)]
    table = people.iloc[np.r_[[0] * 12, rng.integers(n_people, size=n_rows - 12)]].reset_index(drop=True)
    return table.assign(pulse=rng.normal(70, 9, n_rows).round())


def kinds(table):
    return dict(zip(table, kinds_of([Cells(column) for _, column in table.items()], Spelling(), {})))


@pytest.mark.parametrize("style", PEOPLE)
@pytest.mark.parametrize("n_rows", [720, 12_000])
def test_people_are_identifiers_whatever_their_column_is_called(style, n_rows):
    assert kinds(visits(style, n_rows=n_rows)) == {
        "x": "identifier",
        "born": "date",
        "salary": "integer",
        "diagnosis": "category",
        "pulse": "integer",
    }
    if n_rows == 720:
        assert kinds(visits(style).drop(columns=["born", "salary"]))["x"] == "identifier"


@pytest.mark.parametrize(
    ("style", "fact"), [("surnames", "diagnosis"), ("logins", "age"), ("codes", "sex"), ("surnames", "salary")]
)
def test_a_few_people_are_known_by_what_they_decide(style, fact):
    table = visits(style, n_people=12)
    table = table.assign(age=2024 - table.born.dt.year, sex=np.where(table.salary % 2, "f", "m"))
    assert kinds(table[["x", fact, "pulse"]])["x"] == "identifier"


def test_a_few_numbered_people_are_known_by_their_ages():
    number = np.arange(600) % 15
    table = pd.DataFrame({"x": number + 1, "age": 20 + number * 37 % 60})
    assert kinds(table) == {"x": "identifier", "age": "integer"}
    assert kinds(table.rename(columns={"age": "score"}))["x"] == "integer"


@pytest.mark.parametrize("name", ["x", "ref", "group", "seen_by"])
@pytest.mark.parametrize("case", [str, str.upper, str.lower])
def test_bare_surnames_are_known_with_no_other_column(name, case):
    assert kinds(pd.DataFrame({name: list(map(case, SURNAMES)) * 60})) == {name: "identifier"}


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("product_id", PEOPLE["codes"]),
        ("StockCode", PEOPLE["codes"]),
        ("Product Name", PEOPLE["names"]),
        ("item_no", PEOPLE["numbers"]),
        ("PULocationID", PEOPLE["numbers"]),
        ("ean", [f"0{4006381333931 + 977 * n}" for n in range(120)]),
        ("x", [f"SKU-{n}" for n in range(120)]),
    ],
)
def test_codes_of_things_are_modelled(name, codes):
    assert kinds(pd.DataFrame({name: codes[:120] * 8})) == {name: "category"}


def test_a_code_with_a_price_of_its_own_is_a_product_and_one_with_a_plan_is_an_account():
    table = visits("codes").rename(columns={"born": "launched"})
    assert kinds(table.assign(unit_price=table.salary / 100))["x"] == "category"
    assert kinds(table.assign(unit_price=table.salary % 3 * 4.5))["x"] == "identifier"
    assert kinds(visits("codes").rename(columns={"x": "product", "salary": "price"}))["product"] == "identifier"


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("x", ["Anna Berg", "Omar Haddad", "Wei Zhang", "T. Okafor"], "identifier"),
        ("x", ["Иванов", "Петров", "Смирнова"], "identifier"),
        ("category", ["Smith", "Okafor", "Nguyen", "Rossi", "Kowalski"], "identifier"),
        ("x", ["Black", "White", "Green", "Brown"], "category"),
        ("x", ["April", "May", "June", "August"], "category"),
        ("x", ["France", "India", "Jordan", "Kenya", "Paris"], "category"),
        ("x", ["AL", "MA", "LA", "PA"], "category"),
        ("make", ["Ford", "Suzuki", "Ferrari", "Renault", "Audi", "Toyota"], "category"),
        ("x", ["J. Whitlock", "A. B. Okafor", "Ferreira, M."], "identifier"),
        ("x", ["Dr. Lindqvist", "Dr Achterberg"], "identifier"),
        ("x", ["王伟", "李秀英", "张敏", "欧阳娜"], "identifier"),
        ("owner", ["Whitlock", "Okafor", "Ferreira"], "identifier"),
        ("customer", ["new", "returning", "lapsed"], "category"),
        ("x", ["北京", "上海", "广州", "郑州"], "category"),
    ],
)
def test_a_few_people_are_known_by_their_names(name, values, kind):
    assert kinds(pd.DataFrame({name: values * 50})) == {name: kind}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", "12 Elm St|407 Harbour Road, Leeds|9b Mill Lane"),
        ("location", "Lindenstraße 4|Am Markt 17|Uferweg 2a"),
        ("x", "8 rue Pasteur|Calle Mayor 31|Via Roma, 6"),
        ("Ship To", "141 Hodges Mountains|7835 Erica Trace|86 Swanson Pines"),
        ("Straße", "Am Anger|Im Winkel|Zur Mühle|Hohe Bleichen|Alte Post|An der Kirche"),
        ("x", "10.0.0.7|192.168.1.20|8.8.4.4"),
        ("ip", "192.168.100.200|192.168.100.201|192.168.114.230"),
        ("x", "2001:db8::1|fe80::9c2e|3c:22:fb:01:9a:7e"),
        ("x", "(212) 555-0142|415.555.0199"),
        ("x", "AndreaAnderson|OmarHaddad|JohnMcDonald"),
        ("x", "andreaanderson|pwilliams|maria.rossi92"),
        ("x", "JanDeVries|PietVanDijk|ElsDeJong"),
        ("x", "jandevries|keesvandenberg|joopterhorst"),
        ("x", "JIRIDVORAK|LUKASZWOJCIK|ZSOFIAKOVACS"),
        ("x", "peterquizzlow|martinzorbick|sarahplunkwell|johnsmith"),
        ("city", "Anna Berg|Omar Haddad|Wei Zhang|John Smith|Maria Rossi"),
    ],
)
def test_addresses_and_names_in_any_form_are_identifiers(name, values):
    assert kinds(pd.DataFrame({name: values.split("|") * 50})) == {name: "identifier"}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("city", ["Denver", "Boston", "Dallas", "Milton", "Clayton", "Franklin"]),
        ("diagnosis", [f"{letter}{n}.{n % 9}" for letter in "EIJKM" for n in range(10, 19)]),
        ("nationality", [word.title() for word in WORDS[:60]]),
        ("Ship To", ["France", "Spain", "Italy", "Peru", "Chad", "Japan"]),
        ("x", ["Georgia", "Virginia", "Montana", "Washington", "Texas", "Ohio"]),
        ("x", ["Ford", "Toyota", "Honda", "Suzuki", "Kia", "Mazda"]),
        ("x", ["Basil", "Sage", "Rosemary", "Thyme", "Ginger", "Dill"]),
        ("x", ["Baker", "Cook", "Nurse", "Teacher", "Carpenter", "Mason"]),
        ("x", ["Beagle", "Poodle", "Boxer", "Collie", "Husky", "Terrier"]),
        ("x", ["CreditCard", "PayPal", "BankTransfer"]),
        ("x", ["marketing", "engineering", "accounting", "logistics", "management", "production"]),
        ("x", ["Rural", "Suburban", "Urban"]),
        ("x", ["1 Year", "6 Months", "30 Days", "2 Weeks"]),
        ("version", ["1.0.0.4", "1.2.0.1", "2.0.1.0"]),
        ("station", ["8 Ave & W 31 St", "1 Ave & E 15 St", "9 Ave & W 22 St"]),
    ],
)
def test_ordinary_categories_are_kept_even_if_they_decide_another(name, values):
    units = np.arange(300) % len(values)
    table = pd.DataFrame({name: np.take(values, units), "band": np.take(["a", "b"], units % 2)})
    assert kinds(table)[name] == "category"


@pytest.mark.parametrize("n_rows", [1500, 6000])
def test_zones_are_not_people(n_rows):
    shares = 1 / (np.arange(200) + 8) ** 1.5
    zones = np.random.default_rng(0).choice(200, n_rows, p=shares / shares.sum())
    table = pd.DataFrame({"x": np.take(WORDS, zones), "y": np.take(list("abcde"), zones % 5)})
    assert kinds(table) == {"x": "category", "y": "category"}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", [f"{hour:02}:{minute}" for hour in range(24) for minute in ("00", "30")]),
        ("x", [f"{year}-Q{quarter}" for year in range(2010, 2022) for quarter in range(1, 5)]),
        ("zip", [f"0{number}" for number in range(1100, 1150)]),
        ("country_name", WORDS[:20]),
    ],
)
def test_times_and_places_are_not_people(name, values):
    assert kinds(pd.DataFrame({name: values * 10})) == {name: "category"}


def test_neither_samples_nor_the_file_hold_a_persons_values(tmp_path):
    table = visits("names")
    model = fb.TableModel(width=64, random_state=0).fit(table)
    rows = model.sample(2000, 0)
    assert rows.x.isna().all() and "kuru" not in set(rows.diagnosis)
    assert rows.born.isin(table.born).mean() < 0.03 and rows.salary.isin(table.salary).mean() < 0.02
    model.save(tmp_path / "model")
    assert not any(name.encode() in (tmp_path / "model").read_bytes() for name in [*table.x, "kuru"])
    stored = json.dumps([model.columns_, model.schema_])
    seconds = (table.born - pd.Timestamp(0)).dt.total_seconds()
    assert not any(f" {float(value)}" in stored or f"[{float(value)}" in stored for value in {*seconds, *table.salary})


def test_distinct_codes_taken_as_a_category_are_not_stored(tmp_path):
    table = pd.DataFrame({"code": [f"voucher{n}x" for n in range(500)], "size": np.arange(500) % 7})
    model = fb.TableModel({"code": "category"}, max_epochs=1).fit(table)
    model.save(tmp_path / "model")
    assert b"voucher" not in (tmp_path / "model").read_bytes() and model.sample(50).code.isna().all()
    assert model.impute(table.assign(code=table.code[:400])).code[400:].isna().all()
    assert len(model.explain(table)) == 500


@settings(max_examples=25)
@given(st.integers(1, 80), st.integers(1, 30), st.integers(0, 99))
def test_every_stored_centre_is_a_mean_of_ten_different_rows(n_rows, n_copies, seed):
    """Each row has a column to itself, which shows its weight in each centre."""
    points = np.eye(n_rows) * np.random.default_rng(seed).uniform(1, 9, n_rows)
    weights = group_means(np.r_[points, points[[0] * n_copies]]) / points.diagonal()
    assert weights.max() <= 1.001 / min(10, n_rows) and np.all(np.count_nonzero(weights, axis=0) == 1)


def test_no_stored_centre_is_one_persons_mean():
    table = visits("names", n_people=20, n_rows=600)[["x", "born", "salary"]]
    table["pulse"] = np.random.default_rng(0).normal(70, 9, 600).round(1)
    model = fb.TableModel(width=8, max_epochs=1, random_state=0).fit(table)
    people = standardised(model.joint.schema, model.sheet(table).values)[:, None, :2]
    assert np.abs(model.ranking_["centres"][:, :2] - people).max(axis=2).min() > 1e-4
