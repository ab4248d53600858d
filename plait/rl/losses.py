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


def policy_ratio(logprobs: Tensor, batch: Batch) -> Tensor:
    """r [targets], against the policy before the update: an exact engine's values, or else the trainer's own."""
    return log_ratio(logprobs, batch.sampled.where(batch.exact, logprobs.detach()), batch).exp()


def kl_estimate(logprobs: Tensor, reference: Tensor, batch: Batch) -> Tensor:
    """`r (e^d - d - 1)` [targets], with d = reference - logprobs. The ratio r makes its gradient unbiased too."""
    d = log_ratio(reference, logprobs, batch)
    return policy_ratio(logprobs, batch) * (d.exp() - d - 1)


def grpo_loss(
    logprobs: Tensor,
    batch: Batch,
    *,
    kind: str = "dapo",
    epsilon: float = 0.2,
    beta: float = 0.0,
    reference: Tensor | None = None,
    importance_cap: float = 3.0,
) -> Tensor:
    """`-min(r A, clip(r, 1 - ε, 1 + ε) A) + β KL` per token, with r the `policy_ratio`.

    `logprobs` and `reference` are [targets]. `dapo` averages over the step's tokens; `grpo` over each completion's
    tokens, then over the completions. Where the engine is not exact, truncated importance sampling corrects for it:
    the first term is weighted by `min(trainer's probability / engine's, importance_cap)`.
    """
    if kind not in DENOMINATORS:
        raise PlaitError(f"Unknown loss {kind!r}. Choose {' or '.join(DENOMINATORS)}.")
    ratio, advantages = policy_ratio(logprobs, batch), batch.advantages.where(batch.mask, 0)
    loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - epsilon, 1 + epsilon) * advantages)
    loss = loss * log_ratio(logprobs.detach(), batch.sampled, batch).exp().clamp(max=importance_cap).where(
        ~batch.exact, 1
    )
    if beta:
        if reference is None:
            raise PlaitError("A KL penalty needs the reference policy's log-probabilities.")
        loss = loss + beta * kl_estimate(logprobs, reference, batch)
    return (loss / DENOMINATORS[kind](batch)).sum()
