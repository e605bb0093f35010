"""Influence, scores and pruning, from the table of nodes and the edges [target, source]."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fewbits.runtime.threads import blocks

ROWS = 128  # at a time, so that no copy of the edges is made


class Scores(NamedTuple):
    replacement: float  # the tokens' influence ÷ that of tokens and errors
    completeness: float  # the share of a node's inputs that is not error, averaged by influence


def shares(rows: np.ndarray) -> np.ndarray:
    """The sizes of each target's incoming edges, scaled to sum to 1."""
    sizes = np.abs(rows)
    sizes /= np.maximum(sizes.sum(axis=1, keepdims=True), 1e-10)
    return sizes


def _targets(nodes: pd.DataFrame) -> list[np.ndarray]:
    """The nodes that have incoming edges, in groups within a layer, from the top down."""
    layers = np.where(nodes["kind"].isin(["feature", "logit"]), nodes["layer"], -1)
    by_layer = [np.flatnonzero(layers == layer) for layer in range(layers.max(), -1, -1)]
    return [members[part] for members in by_layer for part in blocks(len(members), ROWS)]


def logit_weights(nodes: pd.DataFrame) -> np.ndarray:
    return np.where(nodes["kind"] == "logit", nodes["activation"], 0).astype(np.float32)


def influence(nodes: pd.DataFrame, edges: np.ndarray) -> np.ndarray:
    """p·(A + A² + …), for the edges' shares A and the logits' probabilities p. Edges only go up, so one sweep does."""
    weights, total = logit_weights(nodes), np.zeros(len(nodes))
    for rows in _targets(nodes):
        total += np.float32(total[rows] + weights[rows]) @ shares(edges[rows])
    return total


def scores(nodes: pd.DataFrame, total: np.ndarray) -> Scores:
    """An error's influence is its share of each target's inputs, times the target's weight: both scores follow."""
    errors, tokens = (total[nodes["kind"] == kind].sum() for kind in ("error", "token"))
    everything = total.sum() + logit_weights(nodes).sum()
    return Scores(float(tokens / max(tokens + errors, 1e-30)), float(1 - errors / everything))


def scores_without_features(nodes: pd.DataFrame, edges: np.ndarray) -> Scores:
    """The scores of attention and the skips alone: every feature is counted with the error of its place."""
    is_feature, is_logit = (nodes["kind"].to_numpy() == kind for kind in ("feature", "logit"))
    rest, features = nodes[~is_feature], nodes[is_feature]
    rows = edges[is_logit][:, ~is_feature]
    n_tokens = int((nodes["kind"] == "token").sum())
    places = (features["layer"] * n_tokens + features["position"]).to_numpy()
    np.add.at(rows.T, places, edges[is_logit][:, is_feature].T)
    return scores(rest, logit_weights(nodes)[is_logit] @ shares(rows))


def _leading(values: np.ndarray, share: float) -> np.ndarray:
    """A mask of the fewest values that make up this share of the sum."""
    ordered = np.sort(values, axis=None)[::-1]
    sums = np.cumsum(ordered, dtype=float)
    last = min(int(sums.searchsorted(share * sums[-1])), len(ordered) - 1)
    return (values >= ordered[last]) & (values > 0)


def edge_influence(nodes: pd.DataFrame, edges: np.ndarray) -> np.ndarray:
    return shares(edges) * (influence(nodes, edges) + logit_weights(nodes)).astype(np.float32)[:, None]


def prune(
    nodes: pd.DataFrame, edges: np.ndarray, node_share: float, edge_share: float
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the nodes that are kept, and the edges among them, with those that are dropped set to 0."""
    is_end = nodes["kind"].isin(["token", "logit"]).to_numpy()
    kept = np.flatnonzero(_leading(nodes["influence"].to_numpy(), node_share) | is_end)
    edges, is_end = edges[np.ix_(kept, kept)], is_end[kept]
    linked = _leading(edge_influence(nodes.iloc[kept], edges), edge_share)
    is_error, connected = nodes["kind"].to_numpy()[kept] == "error", np.ones(len(kept), bool)
    while True:
        still = is_end | (linked[connected].any(axis=0) & (is_error | linked[:, connected].any(axis=1)))
        if (still & connected).sum() == connected.sum():
            return kept[connected], (edges * linked)[np.ix_(connected, connected)]
        connected &= still
