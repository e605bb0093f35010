"""How every Triton kernel is started."""

import torch
from torch import Tensor
from triton import KernelInterface


def launch(kernel: KernelInterface, grid: int | tuple[int, int], out: Tensor, *arguments: object, warps: int) -> None:
    """Run kernel(out, *arguments) on the GPU that holds `out`. Triton itself would take the current one."""
    with torch.cuda.device_of(out):
        kernel[(grid,) if isinstance(grid, int) else grid](out, *arguments, num_warps=warps, enable_fp_fusion=True)
