"""What the expert kernels of all targets share: the sorts, which round nothing, and the router's gradient."""

from typing import Any

import torch
from torch import Tensor

from plait import ops
from plait.kernels.kernel import Kernel, opaque


@opaque(lambda logits, top: logits.new_empty(logits.shape[0], top, dtype=torch.int64))
def _choose_experts(logits: Tensor, top: int) -> Tensor:
    return ops.choose_experts(logits, top)


def eager_choose_experts(logits: Tensor, top: int) -> Tensor:
    return _choose_experts(logits.detach(), top)


@opaque(lambda experts, count: (experts.new_empty(experts.shape), experts.new_empty(count)))
def _sort_slots(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return ops.sort_slots(experts, count)


def eager_sort_slots(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return _sort_slots(experts, count)


def empty_weights(logits: Tensor, experts: Tensor, normalize: bool) -> Tensor:
    return logits.new_empty(experts.shape, dtype=torch.float32)


def weights_gradient(grads: Any, outputs: Any, logits: Tensor, experts: Tensor, normalize: bool) -> tuple[Tensor]:
    def spread(values: Tensor) -> Tensor:
        return values.new_zeros(logits.shape).scatter(1, experts, values)

    weighted = grads[0] * outputs[0]
    probabilities = spread(outputs[0]) if normalize else logits.float().softmax(-1)
    return ((spread(weighted) - probabilities * weighted.sum(-1, keepdim=True)).to(logits.dtype),)


KERNELS = (
    Kernel(ops.choose_experts, eager_choose_experts, (torch.float64, torch.float32, torch.float16, torch.bfloat16)),
    Kernel(ops.sort_slots, eager_sort_slots, (torch.int64,)),
)
