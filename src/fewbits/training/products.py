"""Float32 matrix products by oneDNN. PyTorch's default, MKL, leaves AMD's wide vector units idle."""

import platform
from typing import Any

import torch
from torch import Tensor, nn

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
LEAST_ROWS, LEAST_WORK = 32, 2**21  # below these, the call and the repacking cost more than they save


def _suits(x: Tensor, weight: Tensor) -> bool:
    rows = x.numel() // max(1, x.shape[-1])
    large = rows >= LEAST_ROWS and rows * weight.numel() >= LEAST_WORK
    return large and HAS_ONEDNN and x.is_cpu and x.dtype == weight.dtype == torch.float32


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits(x, weight):
        weight = weight if weight.T.is_contiguous() else weight.contiguous()  # any other layout is very slow
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        rows, pulls = x.T, pull.T
        # The first factor is copied into row order, so it should be the smaller.
        of_weight = (
            (_product(pulls, rows) if len(pulls) <= len(rows) else _product(rows, pulls).T) if wanted[1] else None
        )
        return _product(pull, weight.T) if wanted[0] else None, of_weight, pulls.sum(1) if wanted[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    if not _suits(x, weight) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(x, weight, bias)
    if not torch.is_grad_enabled():
        return _product(x, weight, bias)
    return _Linear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
