"""An attribution graph: its nodes, edges and scores, and its files."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fewbits.io.outputs import Location, begins_with, claim, write_text
from fewbits.lm.analysis.trace import neuronpedia
from fewbits.lm.analysis.trace.influence import Scores, prune
from fewbits.lm.analysis.trace.neuronpedia import EDGE_SHARE, NODE_SHARE
from fewbits.reports.graph import FeaturePage, graph_page
from fewbits.reports.page import framed, written_by
from fewbits.runtime.errors import InputError

SUFFIXES = ".html", ".json"


def _is_graph(path: Path) -> bool:
    return written_by("trace")(path) or begins_with(path, neuronpedia.MARK)


@dataclass(repr=False, eq=False)
class Graph:
    """How a model gets from a prompt to its likeliest next tokens.

    `nodes` has kind (feature, error, token or logit), layer, position, feature, label, activation and influence. For a
    token or a logit, feature is the token's id, and a logit's activation is its probability. The leading nodes were
    taken away in the real model: measured is the fall in the likeliest token's log-probability, and divergence is KL.
    `edges` is [target, source], in the order of the nodes, before pruning.
    """

    model: str
    tokens: list[str]
    nodes: pd.DataFrame
    edges: np.ndarray
    replacement: float
    completeness: float
    skip_alone: Scores  # with every feature counted as error
    left_out: int  # active features beyond max_features, which are counted as error
    has_skip: bool
    feature_page: FeaturePage

    def __repr__(self) -> str:
        n_features = int((self.nodes["kind"] == "feature").sum())
        of_all = f" (the most influential of {n_features + self.left_out:,})" if self.left_out else ""
        return (
            f"<graph of {len(self.tokens)} tokens and {n_features:,} features{of_all}: "
            f"replacement {self.replacement:.2f}, completeness {self.completeness:.2f}>"
        )

    @property
    def agreement(self) -> float | None:
        """Spearman's correlation between the measured nodes' influence and their divergence in the real model."""
        ranks = self.nodes[["influence", "divergence"]].dropna().rank()
        return float(ranks.corr().to_numpy()[0, 1]) if len(ranks) > 2 and ranks.nunique().min() > 1 else None

    def pruned(self, nodes: float = NODE_SHARE, edges: float = EDGE_SHARE) -> tuple[pd.DataFrame, np.ndarray]:
        """The nodes, and then the edges, that carry these shares of the influence, less what is left unconnected."""
        if not (0 <= nodes <= 1 and 0 <= edges <= 1):
            raise InputError(f"nodes and edges are shares of the influence, from 0 to 1, not {nodes} and {edges}.")
        kept, among = prune(self.nodes, self.edges, nodes, edges)
        return self.nodes.iloc[kept], among

    def _page(self) -> str:
        facts = {
            "model": self.model,
            "tokens": self.tokens,
            "scores": Scores(self.replacement, self.completeness),
            "skip_alone": self.skip_alone,
            "has_skip": self.has_skip,
            "agreement": self.agreement,
            "left_out": self.left_out,
        }
        return graph_page(self.nodes, self.edges, self.feature_page, facts)

    def _repr_html_(self) -> str:
        return framed(self._page(), 860)

    def save(self, path: Location, *, overwrite: bool = False) -> None:
        """Write one self-contained .html page, or the pruned graph as Neuronpedia's .json.

        An earlier graph is replaced; any other file only with `overwrite`.
        """
        with claim(path, overwrite=overwrite or _is_graph, suffixes=SUFFIXES) as target:
            if target.suffix.lower() == ".html":
                write_text(target, self._page())
            else:
                kept, edges = self.pruned()
                content = neuronpedia.graph_json(target.stem, self.model, self.tokens, self.nodes, kept, edges)
                write_text(target, json.dumps(content, separators=(",", ":"), allow_nan=False))
