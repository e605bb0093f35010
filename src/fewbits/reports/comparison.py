"""The page of a comparison of texts, which carries its examples with it."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fewbits.io.outputs import Json
from fewbits.reports.catalogue import Catalogue, title_tokens
from fewbits.reports.page import PAGE_SUFFIXES, render

SUFFIXES = (*PAGE_SUFFIXES, ".csv", ".tsv")
SHOWN, LEAST_PER_GROUP, MOST_PER_GROUP = 400, 3, 40


def shown_rows(table: pd.DataFrame, n_groups: int) -> pd.DataFrame:
    return table.groupby("group").head(int(np.clip(SHOWN // n_groups, LEAST_PER_GROUP, MOST_PER_GROUP)))


def comparison_page(
    facts: Json,
    groups: list[tuple[str, np.ndarray]],
    table: pd.DataFrame,
    examples: Mapping[int, list[Json]],
    peaks: np.ndarray,
    catalogue: Catalogue,
) -> str:
    """`groups` has each one's name and its documents' lengths. The rows of `table` that have `examples` are shown."""
    counts = np.bincount(table["group"], minlength=len(groups)).tolist()
    sections: list[Json] = [
        {"name": name, "documents": len(lengths), "length": int(np.median(lengths)), "count": count, "rows": []}
        for (name, lengths), count in zip(groups, counts)
    ]
    shown = table.loc[list(examples), ["feature", "group", "rate", "other_rate", "p_value", "words"]]
    for number, row in zip(shown.index, shown.to_dict("records")):
        page = catalogue.find(row["feature"])
        title = {"title": page and title_tokens(page), "label": catalogue.labels.get(row["feature"])}
        evidence = {"peak": float(peaks[row["feature"]]), "examples": examples[number]}
        sections[row["group"]]["rows"].append(row | title | evidence)
    # With many groups, the one with the surest difference leads.
    order = dict.fromkeys([*(table["group"] if len(groups) > 2 else []), *range(len(groups))])
    data = {"groups": [sections[group] for group in order]}
    return render("comparison.html", data=data, n_differences=len(table), **facts)
