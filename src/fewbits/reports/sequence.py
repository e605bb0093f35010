"""The page about a model of sequences: the text shaded by surprise, samples, and the learning curve."""

from typing import Any

import numpy as np

from fewbits.reports.density import learning_plot
from fewbits.reports.page import render

SHOWN_LENGTH, SHOWN_ITEMS, DARKEST = 12_000, 12, 8.0  # nats


def _spelled(item: Any) -> list[str]:
    return list(item) if isinstance(item, str) else [f"{value} " for value in item.tolist()]


def sequence_page(model: Any, X: Any) -> str:
    items = model.check_items(X)[0]
    surprises = model.surprise(items)
    length = sum(map(len, items))
    nats = sum(own.sum() for own in surprises) / max(1, length)
    oddest = np.argsort([-own.sum() / (len(own) + 1) for own in surprises], kind="stable")[:SHOWN_ITEMS].tolist()
    shown = SHOWN_LENGTH // len(oddest)
    passages = [
        {
            "number": n,
            "p_value": p,
            "cut": len(items[n]) > shown,
            "values": [(v, cost, min(1, cost / DARKEST)) for v, cost in zip(_spelled(items[n][:shown]), surprises[n])],
        }
        for n, p in zip(oddest, model.p_values([items[n] for n in oddest]))
    ]
    return render(
        "sequence.html",
        name=type(model).__name__,
        n_parameters=model.n_parameters_,
        n_items=len(items),
        length=length,
        unit="character" if model.vocabulary_ else "value",
        nats=nats,
        bits=nats / np.log(2),
        passages=passages,
        samples=[
            "".join(_spelled(own)) for own in model.sample(6 if model.items_ else 1, 0, length=min(400, model.length_))
        ],
        learning=learning_plot(model.history_, "nats a token"),
    )
