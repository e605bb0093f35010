"""A graph in the JSON of Neuronpedia's viewer, with the ids that circuit-tracer gives its nodes."""

import re

import numpy as np
import pandas as pd

from fewbits import __version__
from fewbits.io.outputs import Json

NODE_SHARE, EDGE_SHARE = 0.8, 0.98  # of the influence: the viewer's own pruning
MARK = b'"generator":{"name":"fewbits"'


def _node(row: Json, is_likeliest: bool) -> Json:
    layer, position, feature = row["layer"], row["position"], row["feature"]
    node = {"ctx_idx": position, "layer": str(layer), "clerp": "", "influence": row["cumulative"], "activation": None}
    if row["kind"] == "feature":
        return node | {
            "node_id": f"{layer}_{feature}_{position}",
            "jsNodeId": f"{layer}_{feature}-0",
            "feature": (layer + feature) * (layer + feature + 1) // 2 + feature,  # Cantor's pairing
            "feature_type": "cross layer transcoder",  # the viewer's name for any transcoder's feature
            "clerp": row["label"],
            "activation": row["activation"],
        }
    if row["kind"] == "error":
        # circuit-tracer's 0_layer_position is also the id of a feature of layer 0.
        ids = {"node_id": f"error_{layer}_{position}", "jsNodeId": f"error_{layer}_{position}-0"}
        return node | ids | {"feature": -1, "feature_type": "mlp reconstruction error"}
    if row["kind"] == "token":
        ids = {"node_id": f"E_{feature}_{position}", "jsNodeId": f"E_{feature}-{position}"}
        return node | ids | {"layer": "E", "feature": position, "feature_type": "embedding"}
    return node | {
        "node_id": f"{layer + 1}_{feature}_{position}",
        "jsNodeId": f"L_{feature}-{position}",
        "layer": str(layer + 1),
        "feature": feature,
        "feature_type": "logit",
        "clerp": f'Output "{row["label"]}" (p={row["activation"]:.3f})',
        "token_prob": row["activation"],
        "is_target_logit": is_likeliest,
        "influence": None,
    }


def graph_json(
    name: str, model: str, tokens: list[str], nodes: pd.DataFrame, kept: pd.DataFrame, edges: np.ndarray
) -> Json:
    """`edges` are among the nodes that are `kept`. The viewer prunes further by each node's cumulative influence."""
    ordered = nodes["influence"].sort_values(ascending=False)
    kept = kept.assign(cumulative=ordered.cumsum() / max(ordered.sum(), 1e-30))
    likeliest = nodes.index[nodes["kind"] == "logit"][0]
    listed = [_node(row, bool(number == likeliest)) for number, row in zip(kept.index, kept.to_dict("records"))]
    targets, sources = edges.nonzero()
    return {
        "metadata": {
            "info": {"generator": {"name": "fewbits", "version": __version__}},
            "slug": re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-") or "graph",
            "scan": model.rpartition("/")[2].lower(),
            "prompt_tokens": tokens,
            "prompt": "".join(tokens),
            "node_threshold": NODE_SHARE,
            "schema_version": 1,
        },
        "qParams": {"pinnedIds": [], "supernodes": [], "linkType": "both", "clickedId": "", "sg_pos": ""},
        "nodes": listed,
        "links": [
            {"source": listed[source]["node_id"], "target": listed[target]["node_id"], "weight": weight}
            for target, source, weight in zip(targets.tolist(), sources.tolist(), edges[targets, sources].tolist())
        ],
    }
