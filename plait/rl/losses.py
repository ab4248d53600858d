"""The GRPO losses. Each is a sum over tokens with one denominator for the whole step, so micro-batches just add up."""

from collections.abc import Callable

import torch
from torch import Tensor

from plait.errors import PlaitError
from plait.rl.packing import Batch

MAX_LOG_RATIO = 20.0  # keeps exp, and the square of a gradient, finite

DENOMINATORS: dict[str, Callable[[Batch], Tensor]] = {
    "dapo": lambda batch: batch.total_tokens,
    "grpo": lambda batch: batch.lengths.clamp(min=1) * batch.total_completions,
}


def log_ratio(logprobs: Tensor, other: Tensor, batch: Batch) -> Tensor:
    """`logprobs - other` [targets], bounded, and 0 on padding."""
    return (logprobs - other).where(batch.mask, 0).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def kl_estimate(logprobs: Tensor, reference: Tensor, batch: Batch) -> Tensor:
    """`r (e^d - d - 1)` [targets], with d = reference - logprobs. The ratio r makes its gradient unbiased too."""
    d = log_ratio(reference, logprobs, batch)
    return log_ratio(logprobs, batch.sampled, batch).exp() * (d.exp() - d - 1)


def grpo_loss(
    logprobs: Tensor,
    batch: Batch,
    *,
    kind: str = "dapo",
    epsilon: float = 0.2,
    beta: float = 0.0,
    reference: Tensor | None = None,
) -> Tensor:
    """`-min(r A, clip(r, 1 - ε, 1 + ε) A) + β KL` per token, with r = exp(logprobs - batch.sampled).

    `logprobs` and `reference` are [targets]. `dapo` averages over the step's tokens; `grpo` over each completion's
    tokens, then over the completions.
    """
    if kind not in DENOMINATORS:
        raise PlaitError(f"Unknown loss {kind!r}. Choose {' or '.join(DENOMINATORS)}.")
    ratio, advantages = log_ratio(logprobs, batch.sampled, batch).exp(), batch.advantages.where(batch.mask, 0)
    loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - epsilon, 1 + epsilon) * advantages)
    if beta:
        if reference is None:
            raise PlaitError("A KL penalty needs the reference policy's log-probabilities.")
        loss = loss + beta * kl_estimate(logprobs, reference, batch)
    return (loss / DENOMINATORS[kind](batch)).sum()
