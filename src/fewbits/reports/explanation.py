"""The page of an explanation, which carries its features' examples with it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from fewbits.reports.catalogue import Catalogue, title_tokens
from fewbits.reports.page import render

ROWS, EXAMPLES = 20, 4


def explanation_page(
    facts: Mapping[str, object], table: pd.DataFrame, tokens: list[str], catalogues: Mapping[int, Catalogue]
) -> str:
    """`table` also has `without`, the target's probability once each feature is taken away."""
    shown, pages = table.head(ROWS), {}
    for layer, feature in zip(shown["layer"].tolist(), shown["feature"].tolist()):
        catalogue = catalogues[layer]
        if page := catalogue.find(feature):
            pages[f"{layer}/{feature}"] = {
                "title": title_tokens(page),
                "label": catalogue.labels.get(feature),
                "peak": page["peak"],
                "examples": page["strongest"][:EXAMPLES],
            }
    # The later tokens of a character have no text to shade, so their effects go to its first.
    owners = np.maximum.accumulate([position if token else 0 for position, token in enumerate(tokens)])
    effects = np.bincount(owners[table["position"].to_numpy(np.int64)], table["measured"].to_numpy(float), len(tokens))
    data = {
        "tokens": tokens,
        "owners": owners.tolist(),
        "effects": effects.tolist(),
        "rows": shown.to_dict("records"),
        "pages": pages,
    }
    name = Path(str(facts["model"])).name or "The model"
    return render("explanation.html", name=name, n_measured=len(table), data={**facts, **data})
