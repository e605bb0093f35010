"""PyTorch's global random generator, borrowed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generator for this block, and then give the user's state back.

    Layers draw their first weights and their dropout from it, so fits in different threads must take turns.
    """
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _lock, torch.random.fork_rng(gpus):
        if device is None or device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
        yield
