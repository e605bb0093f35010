"""Plant four errors of each of eight kinds in a table, and count those among the first 100 rows of its audit."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from harness import header, row, timed

import fewbits as fb

EACH, FIRST_ROWS, N_ROWS = 4, 100, 6433


# An error changes a row in place, and returns the columns that it would be right to name.
def changed(column, change):
    def plant(record, table, generator):
        record[column] = change(record[column])
        return {column}

    return plant


def swapped(first, second):
    def plant(record, table, generator):
        record[first], record[second] = record[second], record[first]
        return {first, second}

    return plant


def misspelt(column):
    def plant(record, table, generator):
        text = record[column]
        i = generator.integers(len(text) - 1)
        record[column] = text[:i] + text[i + 1] + text[i] + text[i + 2 :]
        return {column}

    return plant


def replaced(column):
    def plant(record, table, generator):
        record[column] = generator.choice(sorted(set(table[column].dropna()) - {record[column]}))
        return {column}

    return plant


def taxis(data):
    return pd.read_csv(data / "tables/taxis.csv", parse_dates=["pickup", "dropoff"]), {
        "fare × 100": changed("fare", lambda fare: fare * 100),
        "distance × 10": changed("distance", lambda distance: round(distance * 10, 2)),
        "fare and tip swapped": swapped("fare", "tip"),
        "a typo": misspelt("payment"),
        "the wrong borough": replaced("pickup_borough"),
        "total + 10": changed("total", lambda total: round(total + 10, 2)),
        "times swapped": swapped("pickup", "dropoff"),
        "a day late": changed("dropoff", lambda time: time + pd.Timedelta(days=1)),
    }


def adult(data):
    return pd.read_csv(data / "tables/adult.csv", na_values="?", nrows=N_ROWS), {
        "age × 100": changed("age", lambda age: age * 100),
        "hours × 10": changed("hours-per-week", lambda hours: hours * 10),
        "age and years of education swapped": swapped("age", "education-num"),
        "a typo": misspelt("occupation"),
        "the wrong years of education": replaced("education-num"),
        "weight × 100": changed("fnlwgt", lambda weight: weight * 100),
        "occupation and class swapped": swapped("occupation", "workclass"),
        "a negative age": changed("age", lambda age: -age),
    }


def orders(data):
    """Made up: a shop's orders, with a product, a sum, two lookups and two dates."""
    generator = np.random.default_rng(0)
    products = pd.DataFrame({"product": ["kettle", "toaster", "blender", "lamp", "heater", "radio", "iron", "scale"]})
    products["unit_price"] = generator.integers(900, 9000, len(products)) / 100
    products["kilograms"] = generator.uniform(0.5, 5, len(products))
    cities = {"Lyon": "France", "Lille": "France", "Porto": "Portugal", "Graz": "Austria", "Turin": "Italy"}
    table = products.sample(N_ROWS, replace=True, random_state=0).reset_index(drop=True)
    table["city"] = generator.choice(list(cities), N_ROWS)
    table["country"] = table.city.map(cities)
    table["quantity"] = generator.geometric(0.4, N_ROWS)
    table["kilograms"] = (table.kilograms * table.quantity * generator.lognormal(0, 0.1, N_ROWS)).round(2)
    table["subtotal"] = (table.quantity * table.unit_price).round(2)
    table["discount"] = (table.subtotal * generator.choice([0, 0, 0.05, 0.1], N_ROWS)).round(2)
    table["total"] = (table.subtotal - table.discount + generator.choice([0, 4.9, 9.9], N_ROWS)).round(2)
    table["ordered"] = pd.Timestamp("2023-01-01") + pd.to_timedelta(generator.integers(365, size=N_ROWS), "D")
    table["shipped"] = table.ordered + pd.to_timedelta(1 + generator.poisson(2, N_ROWS), "D")
    return table, {
        "price × 100": changed("unit_price", lambda price: round(price * 100, 2)),
        "weight × 10": changed("kilograms", lambda weight: round(weight * 10, 2)),
        "subtotal and discount swapped": swapped("subtotal", "discount"),
        "a typo": misspelt("product"),
        "the wrong country": replaced("country"),
        "total + 10": changed("total", lambda total: round(total + 10, 2)),
        "dates swapped": swapped("ordered", "shipped"),
        "a month late": changed("shipped", lambda day: day + pd.Timedelta(days=30)),
    }


def diamonds(data):
    table = pd.read_csv(data / "tables/diamonds.csv").sample(N_ROWS, random_state=0).reset_index(drop=True)
    return table, {
        "price × 100": changed("price", lambda price: price * 100),
        "carat × 10": changed("carat", lambda carat: round(carat * 10, 2)),
        "depth and table swapped": swapped("depth", "table"),
        "a typo": misspelt("cut"),
        "the wrong width": replaced("y"),
        "length + 10": changed("x", lambda length: round(length + 10, 2)),
        "length and height swapped": swapped("x", "z"),
        "price ÷ 10": changed("price", lambda price: price // 10),
    }


def flights(data):
    table = pd.read_csv(data / "tables/flights.csv").sample(N_ROWS, random_state=0).reset_index(drop=True)
    return table, {
        "distance × 100": changed("distance", lambda miles: miles * 100),
        "air time × 10": changed("air_time", lambda minutes: minutes * 10),
        "air time and delay swapped": swapped("air_time", "arr_delay"),
        "a typo": misspelt("origin"),
        "the wrong destination": replaced("dest"),
        "minute + 10": changed("minute", lambda minute: minute + 10),
        "times swapped": swapped("dep_time", "arr_time"),
        "the wrong hour": replaced("hour"),
    }


def weather(data):
    table = pd.read_csv(data / "tables/weather.csv").sample(N_ROWS, random_state=0).reset_index(drop=True)
    return table, {
        "pressure × 100": changed("pressure", lambda millibars: round(millibars * 100, 1)),
        "wind × 10": changed("wind_speed", lambda speed: speed * 10),
        "humidity and visibility swapped": swapped("humid", "visib"),
        "a typo": misspelt("origin"),
        "the wrong month": replaced("month"),
        "temperature + 10": changed("temp", lambda degrees: round(degrees + 10, 2)),
        "temperature and dew point swapped": swapped("temp", "dewp"),
        "wind and gust swapped": swapped("wind_speed", "wind_gust"),
    }


def loans(data):
    columns = "annual_income homeownership loan_purpose loan_amount term interest_rate installment grade sub_grade"
    columns += " balance paid_total paid_principal paid_interest paid_late_fees"
    table = pd.read_csv(data / "tables/loans.csv")[columns.split()].sample(3000, random_state=0)
    return table.reset_index(drop=True), {
        "instalment × 1.1": changed("installment", lambda amount: round(amount * 1.1, 2)),
        "interest + 5": changed("interest_rate", lambda rate: round(rate + 5, 2)),
        "the wrong term": replaced("term"),
        "the wrong grade": replaced("grade"),
        "balance and total swapped": swapped("balance", "paid_total"),
        "total + 100": changed("paid_total", lambda total: round(total + 100, 2)),
        "a typo": misspelt("loan_purpose"),
        "amount × 10": changed("loan_amount", lambda amount: amount * 10),
    }


def cities(data):
    return pd.read_csv(data / "tables/cities.csv", na_values="T"), {
        "the wrong month": replaced("month"),
        "the wrong day": replaced("day"),
        "the wrong year": replaced("year"),
        "temperature + 10": changed("avg_temp", lambda degrees: degrees + 10),
        "high and low swapped": swapped("high_temp", "low_temp"),
        "pressure ÷ 10": changed("avg_hg", lambda inches: round(inches / 10, 2)),
        "a typo": misspelt("city"),
        "dew point − 10": changed("avg_dewpt", lambda degrees: degrees - 10),
    }


def titanic(data):
    return pd.read_csv(data / "tables/titanic.csv"), {
        "fare × 100": changed("fare", lambda fare: fare * 100),
        "age × 10": changed("age", lambda age: age * 10),
        "sex and town swapped": swapped("sex", "embark_town"),
        "a typo": misspelt("embark_town"),
        "the wrong class": replaced("class"),
        "siblings + 10": changed("sibsp", lambda siblings: siblings + 10),
        "the wrong sex": replaced("sex"),
        "a negative fare": changed("fare", lambda fare: -fare),
    }


def plant(table, errors, seed):
    """The dirty table, and for each changed row the kind of error and the right columns."""
    generator, dirty, planted = np.random.default_rng(seed), table.copy(), {}
    rows = iter(generator.permutation(np.flatnonzero(table.notna().all(axis=1))))
    for kind, error in errors.items():
        while sum(other == kind for other, _ in planted.values()) < EACH:
            record = table.iloc[number := next(rows)].copy()
            columns = error(record, table, generator)
            if not record.equals(table.iloc[number]):
                dirty.iloc[number], planted[number] = record, (kind, columns)
    return dirty, planted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds tables/NAME.csv")
    tables = ["taxis", "adult", "orders", "titanic", "flights", "diamonds", "weather", "loans", "cities"]
    parser.add_argument("--tables", nargs="+", default=tables)
    parser.add_argument("--seed", type=int, default=10, help="for the errors")
    options = parser.parse_args()
    header("table", "found with a right cell", "row found", "seconds", "missed")
    for name in options.tables:
        dirty, planted = plant(*globals()[name](options.data), options.seed)
        seconds, findings = timed(lambda dirty=dirty: fb.audit(dirty))
        first = findings[:FIRST_ROWS]
        named = set(zip(first["row"], first["column"]))
        missed = [kind for r, (kind, columns) in planted.items() if not any((r, c) in named for c in columns)]
        n_rows = len(planted.keys() & set(first["row"]))
        row(name, f"{len(planted) - len(missed)} of {len(planted)}", n_rows, f"{seconds:.0f}", ", ".join(missed))
