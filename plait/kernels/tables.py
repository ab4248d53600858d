"""A kernel for `table_rope_attention` from any for `rope_attention`: Inductor rotates, and that one attends."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from plait.kernels.kernel import Kernel
from plait.ops.batched import rotate_by_tables, table_rope_attention


@functools.cache
def kernel_from(kernel: Kernel) -> Kernel:
    attend = kernel.call

    def spread(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, segments: Tensor, prefixes: Tensor) -> tuple:
        """The arguments of `rope_attention` for a rotation by no angle, which changes no bit."""
        ones = q.new_ones(q.shape[0], q.shape[-1] // 2, dtype=torch.float32)
        return q, k, v, None, None, 0.0, ones, torch.zeros_like(ones), segments, prefixes

    def call(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, segments: Tensor, prefixes: Tensor) -> Tensor:
        q, k = rotate_by_tables(q, cos, sin), rotate_by_tables(k, cos, sin)
        return attend(*spread(q, k, v, cos, sin, segments, prefixes))

    call.__name__ = f"{kernel.name}_by_tables"
    return replace(kernel, op=table_rope_attention, call=call, refuses=lambda *args: kernel.refuses(*spread(*args)))
