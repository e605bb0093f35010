"""Tables with known rules."""

import numpy as np
import pandas as pd

BOROUGHS = {"Harlem": "Manhattan", "SoHo": "Manhattan", "Astoria": "Queens", "Corona": "Queens", "Dumbo": "Brooklyn"}
SURCHARGES = [0.8, 3.3, 4.3]


def trips(n, seed):
    rng = np.random.default_rng(seed)
    distance = rng.lognormal(0.7, 0.6, n).round(2)
    seconds = rng.integers(60, size=n) + 60 * np.round(3 + 4 * distance * rng.lognormal(0, 0.15, n))
    weekdays = np.flatnonzero(np.arange(70) % 7 < 5)
    start = 86400 * rng.choice(weekdays, n) + rng.normal(14 * 3600, 2.5 * 3600, n).round()
    table = pd.DataFrame({"pickup": pd.Timestamp("2019-03-04") + pd.to_timedelta(start, "s")})
    table["dropoff"] = table.pickup + pd.to_timedelta(seconds, "s")
    table["distance"] = distance
    table["fare"] = np.round(2 * (3 + 3 * distance * rng.lognormal(0, 0.05, n))) / 2
    table["payment"] = rng.choice(["credit card", "cash"], n, p=[0.7, 0.3])
    table["tip"] = (table.fare * rng.uniform(0.1, 0.25, n) * (table.payment != "cash")).round(2)
    table["total"] = (table.fare + table.tip + rng.choice(SURCHARGES, n, p=[0.15, 0.7, 0.15])).round(2)
    table["zone"] = rng.choice(list(BOROUGHS), n)
    table["borough"] = table.zone.map(BOROUGHS)
    table["rating"] = pd.Series(rng.integers(1, 6, n)).where(table.payment != "cash")
    table["email"] = [f"rider{seed}.{i}@example.com" for i in range(n)]
    return table


def keeps_the_rules(table):
    surcharge = (table.total - table.fare - table.tip).round(2)
    in_borough = table.borough == table.zone.map(BOROUGHS)
    return (table.dropoff >= table.pickup) & surcharge.isin(SURCHARGES) & in_borough & (table.tip >= 0)


def spoiled(table):
    """The table with a mistake in each of its first rows, and the columns that it would be right to name for each."""
    table = table.copy()
    table.loc[0, "payment"] = "cerdit card"
    table.loc[1, "borough"] = "Queens" if table.borough[1] != "Queens" else "Brooklyn"
    table.loc[2, "total"] = round(table.total[2] + 10, 2)
    table.loc[3, ["pickup", "dropoff"]] = table.dropoff[3], table.pickup[3]
    table.loc[4, "fare"] *= 100
    table.loc[5, "distance"] *= 10
    table.loc[6, "dropoff"] += pd.Timedelta(days=1)
    return table, ["payment", "borough", "total", "dropoff", "fare", "distance", "dropoff"]
