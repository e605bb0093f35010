"""The fully visible sigmoid belief network (Frey 1998)."""

from typing import ClassVar

import numpy as np

from fewbits.density.vectors.gradient_based import GradientBasedDensity
from fewbits.density.vectors.networks.masked import MaskedNetwork


class FVSBN(GradientBasedDensity[MaskedNetwork]):
    """A logistic regression for each variable on the earlier ones: n(n + 1)/2 parameters for n bits."""

    _defaults: ClassVar = {"learning_rate": (0.02, 0.02), "l1": (0.7, 0.4)}

    def _new_network(self, n_values: np.ndarray, reference: np.ndarray) -> MaskedNetwork:
        return MaskedNetwork(n_values, reference, hidden=(), direct=False)
