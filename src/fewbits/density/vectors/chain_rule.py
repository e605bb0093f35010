"""The full table."""

import math

import numpy as np

from fewbits.density.vectors.count_based import CountBasedDensity


class ChainRuleTable(CountBasedDensity):
    """Each variable depends on all the earlier ones: any distribution at all, with 2ⁿ − 1 parameters for n bits."""

    def _parents(self, column: int) -> list[int]:
        earlier = self.order_[: np.flatnonzero(self.order_ == column)[0]]
        return earlier[self.n_values_[earlier] > 1].tolist()

    def _lay_out(self) -> None:
        sizes, repeats = np.unique(self.n_values_, return_counts=True)
        n_rows = math.prod(map(pow, sizes.tolist(), repeats.tolist()))
        self._refuse_above_limit(n_rows - 1, "Use a BayesNet, FVSBN, NADE or MADE.")
        super()._lay_out()
