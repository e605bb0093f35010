"""Bayesian networks."""

import graphlib
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csgraph, csr_array
from scipy.special import xlogy

from fewbits.density.arrays import Training
from fewbits.density.values import coded
from fewbits.density.vectors.count_based import CountBasedDensity
from fewbits.estimator import options
from fewbits.runtime.errors import InputError, check_choice
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks, map_blocks


def _products(marks: np.ndarray) -> np.ndarray:
    return np.vstack(map_blocks(lambda some: marks[:, some].T @ marks, marks.shape[1], 256))


def mutual_information(data: Training, n_values: np.ndarray) -> np.ndarray:
    """Between every two columns, from the joint counts of all their values."""
    starts, total, n = np.r_[0, n_values.cumsum()[:-1]], int(n_values.sum()), len(data.train)
    require_memory(24 * total**2, f"the joint counts of {total:,} values")
    joint = np.zeros((total, total))
    is_sparse = total > 12 * len(n_values)  # below that, a dense product is the quicker
    for part in blocks(n, max(256, 2**24 // total)):
        places = coded(data.rows[data.train[part]]) + starts
        ones, bounds = np.ones(places.size, np.float32), np.arange(len(places) + 1) * len(n_values)
        marks = csr_array((ones, places.ravel(), bounds), (len(places), total))
        if is_sparse:
            counts = (marks.T @ marks).tocoo()
            joint[counts.coords] += counts.data
        else:
            joint += _products(marks.toarray())
    joint /= n
    entropies = -np.add.reduceat(np.add.reduceat(xlogy(joint, joint, out=joint), starts, axis=0), starts, axis=1)
    return np.add.outer(entropies.diagonal(), entropies.diagonal()) - entropies


def _listed(parents: Any, width: int, names: Any = ()) -> list[list[int]]:
    """A graph as each column's parents. Columns are given by number, or by name if X has names."""
    numbers = {name: number for known in (range(width), names) for number, name in enumerate(known)}
    try:
        pairs = parents.items() if isinstance(parents, Mapping) else zip(range(width), parents, strict=True)
        found = {numbers[child]: [numbers[parent] for parent in dict.fromkeys(own)] for child, own in pairs}
    except KeyError as error:
        raise InputError(f"parents names the column {error}, which X does not have.") from None
    except (TypeError, ValueError):
        raise InputError(f"parents must map columns to lists of columns, or be {width} such lists.") from None
    return [found.get(column, []) for column in range(width)]


@options
class BayesNet(CountBasedDensity):
    """Each variable depends on a few parents. `parents_` lists them, and `table(column)` gives the probabilities.

    Parameters
    ----------
    parents
        chain: the one before, with 2n − 1 parameters for n bits. tree: the likeliest tree (Chow and Liu 1968), from
        the first column of the order. Or a graph without cycles, as {column: [parents]} or a list for each column.
    """

    parents: Any = "chain"

    def check_options(self) -> None:
        super().check_options()
        if isinstance(self.parents, str):
            check_choice("parents", self.parents, ("chain", "tree"))

    def _parents(self, column: int) -> list[int]:
        return self.parents_[column]

    def _graph(self, data: Training) -> Any:
        order = self.order_.tolist()
        if not isinstance(self.parents, str):
            return self.parents
        if self.parents == "chain":
            return {column: [before] for before, column in pairwise(order)}
        information = mutual_information(data, self.n_values_)
        tree = csgraph.minimum_spanning_tree(information.max() + 1 - information)  # a weight of 0 would be no edge
        sources = csgraph.breadth_first_order(tree, order[0], directed=False)[1]
        return {column: [int(sources[column])] for column in order[1:]}

    def _learn(self, data: Training) -> None:
        self.parents_ = _listed(self._graph(data), len(self.order_), getattr(self, "feature_names_in_", ()))
        if not self._parents_come_first():
            try:
                self.order_ = np.array(list(graphlib.TopologicalSorter(dict(enumerate(self.parents_))).static_order()))
            except graphlib.CycleError as error:
                raise InputError(f"parents has a cycle: {' → '.join(map(str, error.args[1]))}.") from None
        super()._learn(data)

    def _parents_come_first(self) -> bool:
        places = np.argsort(self.order_)
        return all(places[parent] < places[child] for child, own in enumerate(self.parents_) for parent in own)

    def stored_options(self) -> dict[str, Any]:
        return super().stored_options() | ({} if isinstance(self.parents, str) else {"parents": self.parents_})

    def _check_restored(self) -> None:
        self.parents_ = _listed(self.parents_, len(self.order_))
        super()._check_restored()
        if not self._parents_come_first():
            raise InputError("order_ puts a child before its parent")
