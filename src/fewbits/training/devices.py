"""PyTorch devices by name."""

import torch

from fewbits.errors import InputError, first_line


def torch_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"device {name!r} cannot be used here ({first_line(error)[:200]}). Try cpu.") from error
    return device
