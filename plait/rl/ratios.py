"""How much likelier a token or a completion is now than when it was sampled. Each function gives [targets]."""

import torch
from torch import Tensor

from plait.rl.batch import Batch

MAX_LOG_RATIO = 20.0  # keeps exp, and the square of a gradient, finite
UNIT = 2.0**-32  # log-ratios are summed as whole multiples of it, so that no order of adding changes the sum


def log_ratio(logprobs: Tensor, other: Tensor, batch: Batch) -> Tensor:
    """`logprobs - other`, bounded, and 0 on padding."""
    return (logprobs - other).where(batch.mask, 0).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def policy_ratio(logprobs: Tensor, batch: Batch) -> Tensor:
    """Each token's ratio, against the policy that sampled: an exact engine's values, or else the trainer's own."""
    return _drift(logprobs, batch).exp()


def mean_ratio(logprobs: Tensor, batch: Batch) -> Tensor:
    """For each token, the geometric mean of its completion's ratios, as in GSPO."""
    drift = _drift(logprobs, batch)
    return (_completion_sum(drift, batch) / batch.lengths.clamp(min=1) + _slope(drift)).exp()


def sequence_ratio(logprobs: Tensor, batch: Batch) -> Tensor:
    """For each token, the product of its completion's ratios, as in RLOO."""
    drift = _drift(logprobs, batch)
    return (_completion_sum(drift, batch).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO) + batch.lengths * _slope(drift)).exp()


def _drift(logprobs: Tensor, batch: Batch) -> Tensor:
    return log_ratio(logprobs, batch.sampled.where(batch.exact, logprobs.detach()), batch)


def _completion_sum(x: Tensor, batch: Batch) -> Tensor:
    """Without a gradient."""
    units, firsts = (x.detach() / UNIT).round().long(), batch.firsts.view_as(x)
    return torch.zeros_like(units).index_add(0, firsts, units).index_select(0, firsts).to(x.dtype) * UNIT


def _slope(x: Tensor) -> Tensor:
    """0, with the gradient of x. A completion's tokens share one advantage, so each may carry its own part of the
    completion's gradient: their sum is the same, and the backward pass needs no sum over tokens."""
    return x - x.detach()
