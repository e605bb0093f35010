"""One variable at a time, for a whole block of rows. Sampling, completion and purification differ only in `choose`."""

from collections.abc import Callable, Iterable

import numpy as np

# stepper(t, previous) is called for t = 0, 1, 2... with the values chosen in the step before, or None at first.
# It returns the logits of the next variable, as (rows, values) in float64.
Stepper = Callable[[int, np.ndarray | None], np.ndarray]
Choose = Callable[[int, np.ndarray], np.ndarray | None]


def walk(stepper: Stepper, choose: Choose, places: Iterable[int]) -> None:
    """Visit the places in the model's order. choose(place, logits) gives the rows' values there, or None to stop."""
    values = None
    for t, place in enumerate(places):
        values = choose(place, stepper(t, values))
        if values is None:
            break
