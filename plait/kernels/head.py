"""What all targets' heads share. A whole head is made of the parts that ranks would compute, so the bits agree."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plait import ops

Part = Callable[..., Any]


def logprobs(summarise: Part, merge: Part, hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor) -> Any:
    leaf = ops.vocabulary_leaf(weight.shape[0])
    return merge(summarise(hidden, weight, temperature, targets, leaf), targets, leaf)


def sample(logits: Part, draw: Part, hidden: Tensor, weight: Tensor, temperature: Tensor, uniform: Tensor) -> Any:
    leaf = ops.vocabulary_leaf(weight.shape[0])
    drawn = draw(*logits(hidden, weight, temperature, leaf), uniform, 0, leaf)
    return drawn[:, 0].long(), drawn[:, 1:].contiguous()


def empty_summaries(hidden: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return hidden.new_empty(hidden.shape[0], -(-weight.shape[0] // rest[-1]), 4, dtype=torch.float32)


def empty_logits(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    logits = hidden.new_empty(hidden.shape[0], weight.shape[0], dtype=torch.float32)
    return logits, empty_summaries(hidden, weight, *rest)


def empty_merged(summaries: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities [rows, 1], the entropies [rows], and the log of each row's denominator [rows, 1]."""
    rows = summaries.shape[0]
    return summaries.new_empty(rows, 1), summaries.new_empty(rows), summaries.new_empty(rows, 1)


def empty_drawn(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape[0], 2)


def empty_gradients(hidden: Tensor, weight: Tensor, frozen: bool, *_: object) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), weight.new_empty(0 if frozen else weight.shape)


def merge_gradient(grads: Any, outputs: Any, summaries: Tensor, targets: Tensor, leaf: int) -> tuple[Tensor]:
    (_, entropy, lse), zeros = outputs, torch.zeros_like(summaries[..., 0])
    d_logprobs, d_entropy = (zeros if grad is None else grad.reshape(-1, 1) for grad in grads[:2])
    shifts = summaries[..., 0] - lse
    d_total = shifts.exp() * (d_entropy * (1 - shifts - entropy[:, None]) - d_logprobs)
    has_target = targets // leaf == torch.arange(summaries.shape[1], device=targets.device)
    return (torch.stack([zeros, d_total, -shifts.exp() * d_entropy, d_logprobs * has_target], -1),)
