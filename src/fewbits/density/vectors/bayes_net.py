"""Bayesian networks."""

import graphlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np
from scipy.sparse import csgraph, csr_array
from scipy.special import xlogy

from fewbits.density.arrays import TrainingData
from fewbits.density.values import as_int32
from fewbits.density.vectors.count_based import CountBasedDensity
from fewbits.estimator import options
from fewbits.runtime.errors import InputError, check_choice
from fewbits.runtime.memory import require_memory
from fewbits.runtime.threads import blocks, map_blocks

Column = int | str
Graph = Mapping[Column, Sequence[Column]] | Sequence[Sequence[Column]]


def _gram(one_hot: np.ndarray) -> np.ndarray:
    return np.vstack(map_blocks(lambda block: one_hot[:, block].T @ one_hot, one_hot.shape[1], 256))


def mutual_information(data: TrainingData, n_values: np.ndarray) -> np.ndarray:
    """Between every two columns, from the joint counts of all their values."""
    starts = np.r_[0, n_values.cumsum()[:-1]]
    total = int(n_values.sum())
    require_memory(24 * total**2, f"the joint counts of {total:,} values")
    joint = np.zeros((total, total))
    is_sparse = total > 12 * len(n_values)  # below that, a dense product is the quicker
    for block in blocks(len(data.train), max(256, 2**24 // total)):
        places = as_int32(data.rows[data.train[block]]) + starts
        row_bounds = np.arange(len(places) + 1) * len(n_values)
        one_hot = csr_array((np.ones(places.size, np.float32), places.ravel(), row_bounds), (len(places), total))
        if is_sparse:
            counts = (one_hot.T @ one_hot).tocoo()
            joint[counts.coords] += counts.data
        else:
            joint += _gram(one_hot.toarray())
    joint /= len(data.train)
    terms = xlogy(joint, joint, out=joint)
    entropies = -np.add.reduceat(np.add.reduceat(terms, starts, axis=0), starts, axis=1)
    return np.add.outer(entropies.diagonal(), entropies.diagonal()) - entropies


def _parent_lists(parents: Graph, width: int, names: Iterable[Column] = ()) -> list[list[int]]:
    """A graph as each column's parents. Columns are given by number, or by name if X has names."""
    numbers = {name: number for known in (range(width), names) for number, name in enumerate(known)}
    try:
        pairs = parents.items() if isinstance(parents, Mapping) else zip(range(width), parents, strict=True)
        graph = {numbers[child]: [numbers[name] for name in dict.fromkeys(listed)] for child, listed in pairs}
    except KeyError as error:
        raise InputError(f"parents names the column {error}, which X does not have.") from None
    except (TypeError, ValueError):
        raise InputError(f"parents must map columns to lists of columns, or be {width} such lists.") from None
    return [graph.get(column, []) for column in range(width)]


@options
class BayesNet(CountBasedDensity):
    """Each variable depends on a few parents. `parents_` lists them, and `table(column)` gives the probabilities.

    Parameters
    ----------
    parents
        chain: the one before, with 2n − 1 parameters for n bits. tree: the likeliest tree (Chow and Liu 1968), from
        the first column of the order. Or a graph without cycles, as {column: [parents]} or a list for each column.
    """

    parents: str | Graph = "chain"

    def check_options(self) -> None:
        super().check_options()
        if isinstance(self.parents, str):
            check_choice("parents", self.parents, ("chain", "tree"))

    def _parents(self, column: int) -> list[int]:
        return self.parents_[column]

    def _graph(self, data: TrainingData) -> Graph:
        order = self.order_.tolist()
        if not isinstance(self.parents, str):
            return self.parents
        if self.parents == "chain":
            return {column: [before] for before, column in pairwise(order)}
        information = mutual_information(data, self.n_values_)
        tree = csgraph.minimum_spanning_tree(information.max() + 1 - information)  # a weight of 0 would be no edge
        sources = csgraph.breadth_first_order(tree, order[0], directed=False)[1]
        return {column: [int(sources[column])] for column in order[1:]}

    def _learn(self, data: TrainingData) -> None:
        self.parents_ = _parent_lists(self._graph(data), len(self.order_), getattr(self, "feature_names_in_", ()))
        if not self._parents_come_first():
            try:
                self.order_ = np.array(list(graphlib.TopologicalSorter(dict(enumerate(self.parents_))).static_order()))
            except graphlib.CycleError as error:
                raise InputError(f"parents has a cycle: {' → '.join(map(str, error.args[1]))}.") from None
        super()._learn(data)

    def _parents_come_first(self) -> bool:
        places = np.argsort(self.order_)
        return all(places[parent] < places[child] for child in range(len(places)) for parent in self.parents_[child])

    def stored_options(self) -> dict[str, object]:
        return super().stored_options() | ({} if isinstance(self.parents, str) else {"parents": self.parents_})

    def _check_restored(self) -> None:
        self.parents_ = _parent_lists(self.parents_, len(self.order_))
        super()._check_restored()
        if not self._parents_come_first():
            raise InputError("order_ puts a child before its parent")
