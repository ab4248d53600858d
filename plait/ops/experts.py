"""The ops of a mixture of experts.

Each token fills `top` *slots*, one for each expert that it goes to. The experts work on *rows*: the slots of all
tokens, sorted by expert. There are as many rows as slots, so nothing is padded and no token is dropped.
"""

import torch
from torch import Tensor

from plait.ops.dense import widen
from plait.ops.library import op


@op
def choose_experts(logits: Tensor, top: int) -> Tensor:
    """The experts [tokens, top] with the highest logits [tokens, experts], best first. Ties go to the lower index."""
    return logits.sort(dim=-1, descending=True, stable=True).indices[:, :top].contiguous()


@op
def expert_weights(logits: Tensor, experts: Tensor, normalize: bool) -> Tensor:
    """The probabilities [tokens, top] of `experts`, in float32: among all experts, or with `normalize` among these."""
    wide = widen(logits)
    return wide.gather(-1, experts).softmax(-1) if normalize else wide.softmax(-1).gather(-1, experts)


@op
def sort_slots(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each slot's row [tokens, top], and how many rows each of `count` experts has. Tokens keep their order."""
    ranked, order = experts.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=order.device))
    # `bincount` would make the host wait for the device.
    return places.view(experts.shape), torch.searchsorted(ranked, torch.arange(count + 1, device=order.device)).diff()


@op
def permute(x: Tensor, places: Tensor) -> Tensor:
    """The rows [tokens × top, width]: each token of x [tokens, width], at each of its `places`."""
    return x[places.flatten().argsort() // places.shape[1]]


@op
def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`row @ weight[its expert].T`, rounded once, for x [rows, K] and weight [experts, N, K]. `counts` sum to rows."""
    expert = torch.searchsorted(counts.cumsum(0), torch.arange(x.shape[0], device=x.device), right=True)
    every = (widen(x) @ widen(weight).flatten(0, 1).T).unflatten(1, weight.shape[:2])  # no shape depends on a value
    return every.gather(1, expert[:, None, None].expand(-1, 1, weight.shape[1])).squeeze(1).to(x.dtype)


@op
def unpermute(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Each token's rows, times their `weights` [tokens, top], added in the order of its slots and rounded once."""
    first, *others = (widen(rows)[places] * weights[:, :, None]).unbind(1)
    return sum(others, first).to(rows.dtype)
