"""An attribution graph's page. It holds the leading nodes, and its script prunes them further."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from fewbits.io.outputs import Json
from fewbits.reports.catalogue import title_tokens
from fewbits.reports.page import render

MOST_NODES, FIRST_SHOWN = 300, 18  # of the features and errors
MOST_LINKS, LISTED_EDGES, EXAMPLES = 4000, 8, 5
FeaturePage = Callable[[int, int], Json | None]  # of a layer and a feature


def _rounded(value: object) -> object:
    if not isinstance(value, float):
        return value
    return None if np.isnan(value) else float(f"{value:.4g}")


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    order = np.argsort(-values, kind="stable")[:count]
    return order[values[order] > 0]


def _links(flow: np.ndarray, n_ends: int) -> tuple[np.ndarray, np.ndarray]:
    """The targets and sources of the edges that may be drawn, the most influential first.

    Each node keeps its strongest edges to and from the nodes that appear before it, so that none appears alone.
    """
    chosen = np.zeros(flow.shape, bool)
    chosen.flat[_largest(flow.ravel(), MOST_LINKS)] = True
    for node in range(n_ends, len(flow)):
        chosen[node, flow[node, :node].argmax()] = chosen[flow[:node, node].argmax(), node] = True
    targets, sources = np.nonzero(chosen & (flow > 0))
    order = np.argsort(-flow[targets, sources], kind="stable")
    return targets[order], sources[order]


def _summary(page: Json | None) -> Json | None:
    if page is None:
        return None
    promotes = list(dict.fromkeys([*title_tokens(page)[1], *(token for token, _ in page["promotes"])]))[:6]
    return {"peak": page["peak"], "promotes": promotes, "examples": page["strongest"][:EXAMPLES]}


def graph_page(nodes: pd.DataFrame, edges: np.ndarray, feature_page: FeaturePage, facts: Mapping[str, object]) -> str:
    """`nodes` and `edges` are a Graph's."""
    kinds, influence = nodes["kind"].to_numpy(), nodes["influence"].to_numpy()
    is_end = np.isin(kinds, ["token", "logit"])
    ranked = _largest(np.where(is_end, 0, influence), MOST_NODES)
    listed = np.concatenate([np.flatnonzero(is_end), ranked])
    rows = edges[listed]
    shares = np.abs(rows) / np.maximum(np.abs(rows).sum(axis=1, keepdims=True), 1e-10)
    weights = np.where(kinds == "logit", nodes["activation"], influence)
    flow = shares[:, listed] * weights[listed, None]

    # A listed node's inputs may be any nodes. Those that are not listed come last, and only have names.
    inputs = [_largest(share, LISTED_EDGES) for share in shares]
    order = np.concatenate([listed, np.setdiff1d(np.concatenate(inputs), listed)])
    places = {node: place for place, node in enumerate(order.tolist())}
    table = nodes.iloc[order].assign(influence=influence[order] / weights[kinds == "logit"].sum())
    records: list[Json] = [{key: _rounded(value) for key, value in row.items()} for row in table.to_dict("records")]
    for place, (record, sources) in enumerate(zip(records, inputs)):
        record["inputs"] = [(places[source], _rounded(float(rows[place, source]))) for source in sources.tolist()]
        outputs = _largest(flow[:, place], LISTED_EDGES).tolist()
        record["outputs"] = [(target, _rounded(float(rows[target, listed[place]]))) for target in outputs]
        record["fromErrors"] = _rounded(float(shares[place, kinds == "error"].sum()))

    features = {
        (record["layer"], record["feature"]) for record in records[: len(listed)] if record["kind"] == "feature"
    }
    targets, sources = _links(flow, int(is_end.sum()))
    signed_flow = flow[targets, sources] * np.sign(rows[targets, listed[sources]])
    data = {
        "nodes": records,
        "links": list(zip(targets.tolist(), sources.tolist(), map(_rounded, signed_flow.tolist()))),
        "features": {f"{layer}-{number}": _summary(feature_page(layer, number)) for layer, number in sorted(features)},
        "covered": np.round(np.cumsum(influence[ranked]) / max(influence[~is_end].sum(), 1e-30), 3).tolist(),
        "firstShown": min(FIRST_SHOWN, len(ranked)),
    }
    likeliest = next(record for record in records if record["kind"] == "logit")
    counts = {"n_features": int((kinds == "feature").sum()), "n_measured": int(nodes["measured"].notna().sum())}
    return render("graph.html", data=data, likeliest=likeliest, **counts, **facts)
