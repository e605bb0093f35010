"""A mixture of autoregressive models that share an order is autoregressive too.

Each conditional is the members' mean, weighted by their posterior given the earlier values.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax, logsumexp

from fewbits.density.walk import Stepper


def mixture_surprise(surprises: np.ndarray, log_weights: np.ndarray, order: np.ndarray) -> np.ndarray:
    """(rows, columns), from the members' (members, rows, columns)."""
    log_joint = log_weights[:, None, None] - surprises[:, :, order].cumsum(axis=2, dtype=float)
    log_prefixes = logsumexp(log_joint, axis=0)
    return -np.diff(log_prefixes, prepend=0)[:, np.argsort(order)]


def mixture_stepper(steppers: Sequence[Stepper], log_weights: np.ndarray) -> Stepper:
    log_joint = log_weights[:, None, None]  # of the member, the earlier values and each next value

    def step(t: int, previous: np.ndarray | None) -> np.ndarray:
        nonlocal log_joint
        if previous is not None:
            log_joint = log_joint[:, np.arange(len(previous)), previous, None]
        log_joint = log_joint + log_softmax([stepper(t, previous) for stepper in steppers], axis=2)
        return np.logaddexp.reduce(log_joint, axis=0)

    return step
