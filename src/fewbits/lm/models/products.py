"""Faster linear layers for a model on the CPU, without changing the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fewbits.runtime.threads import blocks
from fewbits.training.products import PREFERS_ONEDNN, linear

MOST_PACKED_WEIGHTS = 2**26  # 256 MiB
NATIVE_SLAB, WIDENED_SLAB = 2**24, 2**22  # weights
USUAL_ROWS = 1024  # the batch that packed weights are laid out for
FEW_POSITIONS, MANY_WINDOWS = 4, 32  # in such a batch, the start token is much of the work


def _is_native(dtype: torch.dtype) -> bool:
    """Without the processor's help, widening a layer's weights for each batch is far the faster way."""
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported
    return (has_bfloat16 if dtype == torch.bfloat16 else torch.ops.mkldnn._is_mkldnn_fp16_supported)()


def _in_slabs(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For 16-bit weights. They are copied to be widened or packed, which for a whole head could take gigabytes."""
    is_native = _is_native(weight.dtype)
    dtype = weight.dtype if is_native else torch.float32
    size = max(1, (NATIVE_SLAB if is_native else WIDENED_SLAB) // weight.shape[1])
    rows, out = x.to(dtype), x.new_empty(*x.shape[:-1], len(weight))
    for part in blocks(len(weight), size):
        out[..., part] = linear(rows, weight[part].to(dtype), None if bias is None else bias[part].to(dtype))
    return out


def _with_one_start(product: Callable[[Tensor], Tensor], x: Tensor, shape: torch.Size) -> Tensor:
    """product(x). If x has a row for each token, and all windows begin with the same row, that is multiplied once."""
    n_windows, n_positions = shape
    if not 1 < n_positions <= FEW_POSITIONS or n_windows < MANY_WINDOWS or x.shape[:-1].numel() != shape.numel():
        return product(x)
    windows = x.reshape(n_windows, n_positions, -1)
    start = windows[:1, 0]
    if not torch.equal(windows[:, 0], start.expand(n_windows, -1)):
        return product(x)
    rows = product(torch.cat([start, windows[:, 1:].flatten(0, 1)]))
    starts, others = rows[:1].expand(n_windows, 1, -1), rows[1:].unflatten(0, (n_windows, -1))
    return torch.cat([starts, others], 1).view(*x.shape[:-1], -1)


class CpuProducts(TorchFunctionMode):
    """Sends linear layers through the faster library. `packed` keeps oneDNN's layout of the weights between batches."""

    def __init__(self, packed: dict[Tensor, Tensor] | None, shape: torch.Size) -> None:
        super().__init__()
        self._packed, self._shape = packed if PREFERS_ONEDNN else None, shape

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, parameter: Tensor) -> Tensor:
        """`weight` is `parameter` or its transpose."""
        packed, n_rows = self._packed, x.shape[:-1].numel()
        if weight.is_cpu and weight.itemsize == 2 and n_rows > 4:
            return _in_slabs(x, weight, bias)
        if packed is None or type(parameter) is not nn.Parameter or not x.dtype == weight.dtype == torch.float32:
            return linear(x, weight, bias)
        if parameter not in packed:
            if sum(other.numel() for other in packed) + weight.numel() > MOST_PACKED_WEIGHTS:
                return linear(x, weight, bias)
            packed[parameter] = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), USUAL_ROWS)
        return torch.ops.mkldnn._linear_pointwise(x, packed[parameter], bias, "none", [], "")

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if func in (nn.functional.linear, torch.addmm) and len(args) == 3 and not kwargs:
            if func is torch.addmm:
                bias, x, parameter = args
                weight = parameter.T
            else:
                x, parameter, bias = args
                weight = parameter
            if type(weight) in (nn.Parameter, Tensor) and weight.ndim == 2 and (bias is None or bias.ndim == 1):
                return _with_one_start(lambda rows: self._linear(rows, weight, bias, parameter), x, self._shape)
        return func(*args, **(kwargs or {}))
