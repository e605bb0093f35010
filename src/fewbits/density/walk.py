"""One variable at a time, for a whole block of rows."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

# stepper(t, previous) is called for t = 0, 1, 2... with the values chosen in the step before, or None at first.
# It returns the logits of the next variable, as (rows, values) in float64.
Stepper = Callable[[int, Any], np.ndarray]
Choose = Callable[[int, np.ndarray], np.ndarray | None]


def walk(stepper: Stepper, choose: Choose, places: Iterable[int]) -> None:
    """Visit the places in the model's order. choose(place, logits) gives the rows' values there, or None to stop."""
    values = None
    for t, place in enumerate(places):
        if (values := choose(place, stepper(t, values))) is None:
            break
