"""Models of vectors: arrays whose columns can be taken in any order, and whose gaps can be imputed."""

from dataclasses import KW_ONLY

import numpy as np
from numpy.typing import ArrayLike

from fewbits.density.arrays import ArrayDensity
from fewbits.density.values import Order, ordering
from fewbits.density.vectors.imputation import impute_block
from fewbits.estimator import Seed, options
from fewbits.runtime.errors import check_count


@options
class VectorDensity(ArrayDensity):
    """`order_` is the order that is used.

    Parameters
    ----------
    order
        The order of the columns: natural, reverse, random, or a list of them.
    """

    _: KW_ONLY
    order: Order = "natural"

    def _ordering(self, width: int, generator: np.random.Generator) -> np.ndarray:
        return ordering(self.order, width, generator)

    def impute(self, X: ArrayLike, draws: int | None = None, random_state: Seed = None) -> np.ndarray:
        """X, with the NaNs set to their likeliest values given all the rest; or that many draws, as (draws, *X.shape).

        It is exact where a row's gaps can be filled in at most 1,024 ways. Other rows start from one of 32 weighted
        completions, and then each gap is revisited a few times given all the rest.
        """
        check_count("draws", draws, optional=True)
        rows, shape = self.check_items(X, allow_missing=True)
        seed = 0 if draws is None and random_state is None else random_state

        def fill(values: np.ndarray, block: slice, generator: np.random.Generator) -> None:
            impute_block(self, values, generator, likeliest=draws is None)

        return self.fill_rows(rows, fill, seed, draws or 1).reshape(shape if draws is None else (draws, *shape))
