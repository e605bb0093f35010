"""The parts of a date that tables repeat in columns of their own."""

import numpy as np
import pandas as pd

# Each part, and its attribute in pandas.
PARTS = {
    "year": "year",
    "quarter": "quarter",
    "month": "month",
    "day": "day",
    "day of the year": "day_of_year",
    "week": "week",
    "weekday": "day_of_week",
    "hour": "hour",
    "minute": "minute",
}
CYCLES = {"weekday": 7, "month": 13, "hour": 24, "day": 32}  # parts that may be named; and a bound on their values
# A time in UTC often stands beside local parts. These are the common clocks, with summer time and without.
ZONES = (
    *(f"Etc/GMT{hours:+}" for hours in range(-13, 12) if hours),
    *(f"America/{city}" for city in ("New_York", "Chicago", "Denver", "Los_Angeles", "Anchorage", "Halifax")),
    *(f"Europe/{city}" for city in ("London", "Berlin", "Athens")),
    *("Asia/Kolkata", "Australia/Adelaide", "Australia/Sydney", "Pacific/Auckland"),
)
FIRST, LAST = np.array(["0001-01-02", "9999-12-30"], "datetime64[s]").astype(float)


def part_of(seconds: np.ndarray, part: str, zone: str = "") -> np.ndarray:
    """Of an array of any shape. With a `zone`, the seconds are in UTC and the part is on that zone's clock."""
    whole = np.floor(np.nan_to_num(seconds)).clip(FIRST, LAST).astype(np.int64)
    times = pd.DatetimeIndex(np.ravel(whole).astype("datetime64[s]"))
    if zone:
        times = times.tz_localize("UTC").tz_convert(zone)
    parts = getattr(times.isocalendar() if part == "week" else times, PARTS[part])
    return np.where(np.isnan(seconds), np.nan, parts.to_numpy(float).reshape(np.shape(seconds)))
