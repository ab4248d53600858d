"""RMSNorm and RoPE. Only the sum is hidden from Inductor, which fuses the rest with its neighbours."""

from typing import Any

import torch
from torch import Tensor

from plait import ops
from plait.kernels.kernel import opaque


def _gradient(grads: Any, outputs: Any, x: Tensor, eps: float) -> tuple[Tensor]:
    return (x * (grads[0] * outputs[0] ** 3 / -x.shape[-1]),)


@opaque(lambda x, eps: x.new_empty(*x.shape[:-1], 1), _gradient)
def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.linalg.vector_norm(x.contiguous(), dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()


def cpu_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * _inverse_rms(x, eps) * weight


def cpu_norm_rope(x: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    return ops.rope(x if weight is None else cpu_rms_norm(x, weight, eps), cos, sin)
