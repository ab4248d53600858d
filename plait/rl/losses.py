"""The GRPO family of losses: each is a ratio, a term for each token, and a denominator.

The denominators are those of the whole step, so micro-batches just add up. r is the ratio, and A the advantage.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from plait.errors import PlaitError
from plait.rl.batch import Batch
from plait.rl.ratios import log_ratio, mean_ratio, policy_ratio, sequence_ratio

TokenLoss = Callable[[Tensor, Batch], Tensor]  # from log-probabilities [targets] to losses [targets]

CISPO_CAP = 5.0
SAPO_TEMPERATURES = 1.0, 1.05


def clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """`-min(r A, clip(r, low, high) A)`"""
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def cispo(ratio: Tensor, advantages: Tensor, logprobs: Tensor, cap: float) -> Tensor:
    """`-stopgrad(min(r, cap)) A logp`: a token past the cap keeps a gradient."""
    return -ratio.detach().clamp(max=cap) * advantages * logprobs


def sapo(ratio: Tensor, advantages: Tensor, positive: float, negative: float) -> Tensor:
    """`-A (4 / τ) sigmoid(τ (r - 1))`, with τ by the sign of A: a smooth gate in place of the clip."""
    temperature = torch.full_like(ratio, positive).where(advantages > 0, negative)
    return -advantages * 4 / temperature * (temperature * (ratio - 1)).sigmoid()


def per_token(batch: Batch) -> Tensor:
    return batch.total_tokens


def per_completion(batch: Batch) -> Tensor:
    return batch.lengths.clamp(min=1) * batch.total_completions


def per_allowed_token(batch: Batch) -> Tensor:
    return batch.total_allowed


class _Loss(NamedTuple):
    ratio: Callable[[Tensor, Batch], Tensor]
    denominator: Callable[[Batch], Tensor]


LOSSES = {
    "dapo": _Loss(policy_ratio, per_token),
    "grpo": _Loss(policy_ratio, per_completion),
    "dr_grpo": _Loss(policy_ratio, per_allowed_token),
    "gspo": _Loss(mean_ratio, per_completion),
    "rloo": _Loss(sequence_ratio, per_completion),
    "cispo": _Loss(policy_ratio, per_token),
    "sapo": _Loss(policy_ratio, per_completion),
}


def kl_estimate(logprobs: Tensor, reference: Tensor, batch: Batch) -> Tensor:
    """`r (e^d - d - 1)` [targets], with d = reference - logprobs. The ratio r makes its gradient unbiased too."""
    d = log_ratio(reference, logprobs, batch)
    return policy_ratio(logprobs, batch) * (d.exp() - d - 1)


def grpo_loss(
    logprobs: Tensor,
    batch: Batch,
    *,
    kind: str | TokenLoss = "dapo",
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    temperatures: tuple[float, float] = SAPO_TEMPERATURES,
    beta: float = 0.0,
    reference: Tensor | None = None,
    importance_cap: float = 3.0,
) -> Tensor:
    """A micro-batch's share of the step's loss: each token's term `+ β KL`, over the denominator of `kind`.

    `logprobs` and `reference` are [targets]. `kind` is one of `LOSSES`, or a function that gives the terms, which are
    then averaged over the step's tokens. Ratios are clipped to `1 - epsilon` and `1 + epsilon_high`; for `cispo`,
    `epsilon_high` is the cap itself. Where the engine is not exact, truncated importance sampling corrects for it:
    the term is weighted by `min(trainer's probability / engine's, importance_cap)`.
    """
    if not callable(kind) and kind not in LOSSES:
        raise PlaitError(f"Unknown loss {kind!r}. Choose {' or '.join(LOSSES)}.")
    logprobs = logprobs.where(batch.mask, 0)
    if callable(kind):
        terms, denominator = _checked(kind(logprobs, batch), logprobs).where(batch.mask, 0), per_token(batch)
    else:
        ratio, denominator = LOSSES[kind].ratio(logprobs, batch), LOSSES[kind].denominator(batch)
        advantages, (low, high) = batch.advantages.where(batch.mask, 0), _bounds(kind, epsilon, epsilon_high)
        match kind:
            case "cispo":
                terms = cispo(ratio, advantages, logprobs, high)
            case "sapo":
                terms = sapo(ratio, advantages, *temperatures)
            case _:
                terms = clipped(ratio, advantages, low, high)
    correction = log_ratio(logprobs.detach(), batch.sampled, batch).exp().clamp(max=importance_cap)
    terms = terms * correction.where(~batch.exact, 1)
    if beta:
        if reference is None:
            raise PlaitError("A KL penalty needs the reference policy's log-probabilities.")
        terms = terms + beta * kl_estimate(logprobs, reference, batch)
    return (terms / denominator).sum()


def clipped_share(
    logprobs: Tensor, batch: Batch, kind: str | TokenLoss, epsilon: float, epsilon_high: float | None
) -> Tensor | None:
    """Of the step's tokens, or of its completions where they have one ratio. None for a loss with no bounds."""
    if callable(kind) or kind == "sapo":
        return None
    ratio, (low, high) = LOSSES[kind].ratio(logprobs, batch), _bounds(kind, epsilon, epsilon_high)
    bound = batch.mask & ((ratio < low) & (batch.advantages < 0) | (ratio > high) & (batch.advantages > 0))
    return (bound / (per_token if LOSSES[kind].ratio is policy_ratio else per_completion)(batch)).sum()


def _bounds(kind: str, epsilon: float, epsilon_high: float | None) -> tuple[float, float]:
    if kind == "cispo":
        return -math.inf, CISPO_CAP if epsilon_high is None else epsilon_high
    return 1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high)


def _checked(terms: object, logprobs: Tensor) -> Tensor:
    if not isinstance(terms, Tensor) or terms.shape != logprobs.shape:
        raise PlaitError("A loss must return a tensor with a value for each token, as `logprobs` has. Do not sum it.")
    return terms
