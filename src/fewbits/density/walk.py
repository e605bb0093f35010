"""One variable at a time, for a whole block of rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

# stepper(t, previous) is called for t = 0, 1, 2... with the values chosen in the step before, or None at first.
# It returns the logits of variable t, as (rows, values) in float64.
Stepper = Callable[[int, Any], np.ndarray]
Choose = Callable[[int, np.ndarray], np.ndarray]


def walk(model: Any, choose: Choose, n_rows: int) -> None:
    """Visit the model's columns in its order. choose(column, logits) returns the values that the rows take there."""
    stepper, values = model.stepper(n_rows), None
    for t, column in enumerate(model.order_.tolist()):
        values = choose(column, stepper(t, values))
