"""The fully visible sigmoid belief network (Frey 1998)."""

import numpy as np

from fewbits.density.masked import MaskedNetwork
from fewbits.density.neural import NeuralDensity


class FVSBN(NeuralDensity):
    """A logistic regression for each variable on the earlier ones: n(n + 1)/2 parameters for n bits."""

    def _new_network(self, n_values: np.ndarray, usual: np.ndarray) -> MaskedNetwork:
        return MaskedNetwork(n_values, usual, hidden=(), direct=False)

    def default_settings(self, n_rows: int, n_units: int) -> dict[str, float]:
        return {"learning_rate": 0.015, "l1": 0.7}
