"""PyTorch devices by name."""

import os
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from fewbits.runtime.errors import InputError, first_line

MOST_PINNED_BYTES = 2**27  # enough for a batch; PyTorch never gives pinned memory back


def torch_device(name: str) -> torch.device:
    """Under torchrun, plain `cuda` is this process's own GPU."""
    try:
        device = torch.device(resolved_device(name))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", _gpu_of_this_process())
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"device {name!r} cannot be used here ({first_line(error)[:200]}). Try cpu.") from error
    return device


def _gpu_of_this_process() -> int:
    if "LOCAL_RANK" not in os.environ:
        return torch.cuda.current_device()
    index, n_gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if index >= n_gpus > 0:
        raise InputError(f"this machine has more processes than GPUs ({n_gpus}). Lower torchrun's --nproc-per-node.")
    torch.cuda.set_device(index)  # or else pinned memory and NCCL would open the first GPU too
    return index


def resolved_device(name: str) -> str:
    """`auto` is the accelerator that PyTorch finds, or else the CPU."""
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu") if name == "auto" else name


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def fast_float(device: torch.device) -> torch.dtype:
    """The type for large products in training. Weights and sums stay in float32."""
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def mixed(device: torch.device, wanted: bool) -> AbstractContextManager:
    """In this block, if `wanted`, matrix products are in `fast_float`."""
    wanted = wanted and fast_float(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16) if wanted else nullcontext()


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy. From pinned memory it is queued, and the host does not wait for the device."""
    pinned = device.type == "cuda" and array.nbytes <= MOST_PINNED_BYTES
    tensor = torch.empty(array.shape, dtype=torch.from_numpy(np.empty(0, array.dtype)).dtype, pin_memory=pinned)
    tensor.numpy()[...] = array
    return tensor.to(device, non_blocking=pinned)
