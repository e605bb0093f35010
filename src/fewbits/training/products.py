"""Float32 matrix products. On AMD's processors PyTorch's default, MKL, leaves AVX-512 idle, and oneDNN does not."""

import platform
from typing import Protocol

import torch
from torch import Tensor, nn

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
PREFERS_ONEDNN = HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"  # with AVX2, MKL is quicker
MIN_ROWS, MIN_WORK = 32, 2**21  # below these, the call and the repacking cost more than they save


def _suits(x: Tensor, weight: Tensor) -> bool:
    rows = x.numel() // max(1, x.shape[-1])
    large = rows >= MIN_ROWS and rows * weight.numel() >= MIN_WORK
    return large and PREFERS_ONEDNN and x.is_cpu and x.dtype == weight.dtype == torch.float32


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits(x, weight):
        weight = weight if weight.T.is_contiguous() else weight.contiguous()  # any other layout is very slow
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class _Context(Protocol):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_gradient = weight_gradient = bias_gradient = None
        if ctx.needs_input_grad[0]:
            x_gradient = _product(gradient, weight.T)
        if ctx.needs_input_grad[1]:
            # The first factor is copied into row order, so it should be the smaller.
            is_narrower = gradient.shape[1] <= x.shape[1]
            weight_gradient = _product(gradient.T, x.T) if is_narrower else _product(x.T, gradient.T).T
        if ctx.needs_input_grad[2]:
            bias_gradient = gradient.sum(0)
        return x_gradient, weight_gradient, bias_gradient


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
