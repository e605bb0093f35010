"""A fitted joint distribution over a table's columns. It works on arrays of values, a block of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from fewbits.density.tables.inference.block import Block, Sampler
from fewbits.density.tables.inference.centres import group_means, standardised
from fewbits.density.tables.inference.filling import RETRIES, fill
from fewbits.density.tables.inference.ranking import Ranking
from fewbits.density.tables.network import TableNetwork
from fewbits.density.tables.schema import Schema, without_wild
from fewbits.runtime.errors import InputError
from fewbits.runtime.threads import blocks, map_blocks

BLOCK_ROWS, BLOCK_INPUTS = 2048, 2**24
SAMPLED_ROWS, GROUPED_ROWS, RANKING_CELLS = 1536, 5000, 2**19  # at most, to fit a ranking


@dataclass
class Joint:
    schema: Schema
    network: TableNetwork

    def _block_size(self) -> int:
        most = BLOCK_ROWS if self.network.bias.is_cpu else 16 * BLOCK_ROWS
        return int(np.clip(BLOCK_INPUTS // self.network.layout().n_units, 64, most))

    @torch.no_grad()
    def _in_blocks(self, n_rows: int, work: Callable[[slice], np.ndarray]) -> np.ndarray:
        return np.concatenate([work(part) for part in blocks(n_rows, self._block_size())])

    def _in_threads(self, n_rows: int, work: Callable[[slice], np.ndarray]) -> np.ndarray:
        """For work that draws nothing at random. Its steps are too short to be shared well among PyTorch's threads."""
        n_threads = torch.get_num_threads()
        if not self.network.bias.is_cpu or n_rows < n_threads * self._block_size():
            return self._in_blocks(n_rows, work)

        @torch.no_grad()
        def on_one_thread(part: slice) -> np.ndarray:
            torch.set_num_threads(1)
            return work(part)

        try:
            return np.concatenate(map_blocks(on_one_thread, n_rows, self._block_size()))
        finally:
            torch.set_num_threads(n_threads)

    def _block(self, values: np.ndarray) -> Block:
        return Block(self.schema, self.network, values)

    def chain_surprise(self, values: np.ndarray) -> np.ndarray:
        return self._in_threads(len(values), lambda part: self._block(values[part]).chain_surprise())

    def fill(self, values: np.ndarray, sampler: Sampler | None = None, leave_gaps: bool = False) -> np.ndarray:
        def work(part: slice) -> np.ndarray:
            return fill(self.schema, self.network, values[part], sampler, leave_gaps)

        return self._in_blocks(len(values), work)

    def sample(self, n: int, sampler: Sampler, leave_gaps: bool = True) -> np.ndarray:
        return self.fill(np.full((n, len(self.schema.columns)), np.nan), sampler, leave_gaps)

    def sample_given(self, n: int, sampler: Sampler, leave_gaps: bool, given: np.ndarray) -> np.ndarray:
        """Rows that have the known cells of the row `given`, and keep the rules."""
        rows, pending = np.tile(given, (n, 1)), np.arange(n)
        for _ in range(RETRIES):
            rows[pending] = self.fill(np.tile(given, (len(pending), 1)), sampler, leave_gaps)
            broken = [(rule, rule.broken(rows[pending].T)) for rule in self.schema.rules]
            if not any(where.any() for _, where in broken):
                return rows
            pending = pending[np.any([where for _, where in broken], axis=0)]
            if len(pending) > max(20, n / 2):
                break
        rule = max(broken, key=lambda entry: entry[1].sum())[0].describe(self.schema.columns)
        raise InputError(f"the given values leave no way to keep the rule {rule!r}. Change one, or give fewer.")

    def fit_ranking(self, seed: int, rows: np.ndarray | None = None) -> Ranking:
        """Distances will be from the means of groups of these `rows`, or else of sampled ones."""
        generator = np.random.default_rng(seed)
        sampler = Sampler(generator)
        most = RANKING_CELLS // len(self.schema.columns)
        if rows is None:
            rows = self.sample(min(GROUPED_ROWS, most), sampler)
        rows = generator.permutation(rows)[: min(GROUPED_ROWS, most)]
        rows = self.fill(without_wild(self.schema.columns, rows), sampler)
        centres = group_means(standardised(self.schema, rows))

        sampled = self.sample(min(SAMPLED_ROWS, most), sampler)
        n_broken = sum((rule.broken(sampled.T) for rule in self.schema.rules), np.zeros(len(sampled)))
        sampled = sampled[n_broken == n_broken.min()]  # a sample that failed is no measure of an ordinary row
        surprise = self._in_blocks(len(sampled), lambda part: self._block(sampled[part]).usual_surprise())
        return Ranking.fit(self.schema, centres, sampled, surprise)

    def judge(self, ranking: Ranking, values: np.ndarray, misspelt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's outlier score, and each cell's part in it."""

        def work(part: slice) -> np.ndarray:
            return np.column_stack(ranking.judge(self._block(values[part]), misspelt[part]))

        both = self._in_threads(len(values), work)
        return both[:, 0], both[:, 1:]

    def expected(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """In each row, the likeliest category or median number for one column, given the row's other cells."""
        expected = np.full(len(values), np.nan)
        for c in np.unique(columns[columns >= 0]).tolist():
            expected[columns == c] = self._expected_in(c, values[columns == c])
        return expected

    def _expected_in(self, c: int, values: np.ndarray) -> np.ndarray:
        return self._in_blocks(len(values), lambda part: self._block(values[part]).expected(c))

    def best(self, values: np.ndarray, c: int) -> np.ndarray:
        """The likeliest category or mean number of column c, which must be missing."""
        return self._in_blocks(len(values), lambda part: self._block(values[part]).fill_with_best([c])[:, c])

    def probabilities(self, values: np.ndarray, c: int, edges: np.ndarray) -> np.ndarray:
        """(rows, classes): the chance that column c, which must be missing, lies between each pair of edges."""

        def work(part: slice) -> np.ndarray:
            table = np.zeros((len(values[part]), len(edges) - 1))
            for rows, candidates in self._block(values[part]).candidates(c):
                classes = (edges.searchsorted(candidates.points, "right") - 1).clip(0, len(edges) - 2)
                np.add.at(table, (rows[:, None], classes), candidates.weights())
            return table

        return self._in_blocks(len(values), work)
