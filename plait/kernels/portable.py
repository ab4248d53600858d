"""Kernels that are the same on every target: PyTorch's own, kept away from Inductor."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait import ops
from plait.kernels.cpu import memory
from plait.kernels.kernel import Kernel, opaque

aten = torch.ops.aten


@functools.cache
def _on_device(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    """Copied once, because a CUDA graph cannot capture a copy from the host."""
    return torch.tensor(frequencies, dtype=torch.float32, device=device)


def _fake_rotary(positions: Tensor, frequencies: Sequence[float], scale: float) -> tuple[Tensor, ...]:
    return tuple(positions.new_empty(positions.shape[0], len(frequencies), dtype=torch.float32) for _ in range(2))


@opaque(_fake_rotary)
def _rotary(positions: Tensor, frequencies: Sequence[float], scale: float) -> tuple[Tensor, Tensor]:
    angles = positions[:, None].float() * _on_device(tuple(frequencies), positions.device)
    return angles.cos().mul_(scale), angles.sin().mul_(scale)


def eager_rotary(positions: Tensor, frequencies: Sequence[float], scale: float) -> tuple[Tensor, Tensor]:
    """Inductor's cosine is another function in a vectorised loop than in a scalar one."""
    return _rotary(positions, frequencies, scale)


@opaque(lambda grad, indices, rows, *_: grad.new_empty(rows, grad.shape[-1]))
def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    if grad.is_cpu and grad.dtype == torch.float32 and padding < 0 and not by_frequency:
        return (
            memory.empty(rows, grad.shape[-1])
            .zero_()
            .index_add_(0, indices.flatten(), grad.reshape(-1, grad.shape[-1]))
        )
    return aten.embedding_dense_backward(grad, indices, rows, padding, by_frequency)


def _embedding_gradient(grads: Any, outputs: Any, weight: Tensor, indices: Tensor, *options: Any) -> tuple[Tensor]:
    return (_embedding_backward(grads[0], indices, weight.shape[0], *options),)


@opaque(lambda weight, indices, *_: weight.new_empty(*indices.shape, weight.shape[1]), _embedding_gradient)
def _embedding(weight: Tensor, indices: Tensor, padding: int, by_frequency: bool) -> Tensor:
    return aten.embedding(weight, indices)


def eager_embedding(weight: Tensor, indices: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Tensor:
    """Inductor's backward adds atomically, in an order that changes from run to run."""
    return _embedding(weight, indices, padding, by_frequency)


KERNELS = (
    Kernel(ops.rotary, eager_rotary, (torch.int64, torch.int32)),
    Kernel(aten.embedding.default, eager_embedding, (torch.float64, torch.float32, torch.float16, torch.bfloat16)),
)
