"""Compiles every kernel for the GPU architecture given, such as 90, with no GPU, as the primitives launch it."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fewbits.sae.backends import triton_select, triton_sparse

target = GPUTarget("cuda", int(sys.argv[1]), 32)
driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
triton.runtime.driver.set_active(driver)
launch = triton.JITFunction.run


def compile_only(kernel, *arguments, warmup, **options):
    compiled = launch(kernel, *arguments, warmup=True, **options)
    assert compiled.asm["cubin"]
    print(compiled.name)


triton.JITFunction.run = compile_only


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


n_rows, n_features, width, k = 4096, 24_576, 768, 32
scores, starts = empty(n_rows, n_features, dtype=torch.bfloat16), empty(n_rows + 1, dtype=torch.int64)
indices, values, rows = (empty(n_rows * k, dtype=dtype) for dtype in (torch.int64, torch.float32, torch.int32))
layout = triton_sparse.ByFeature(empty(n_features + 1, dtype=torch.int32), rows, indices)
x, matrix, moments = empty(n_rows, width), empty(n_features, width), empty(n_features, 2, width)

triton_select.largest_in_rows(scores, indices.view(n_rows, k))
triton_select.largest_positive(scores, len(indices), starts, indices)
triton_sparse.decode(starts, indices, values, matrix, x)
triton_sparse.sampled_product(layout, rows, x, matrix)
triton_sparse.feature_sums(layout, values)
triton_sparse.adam(layout, rows, values, x, matrix, moments, empty(n_features), False, matrix.bfloat16())
triton_sparse.adam(layout, rows, values, x, matrix, moments, empty(n_features), True, None)
