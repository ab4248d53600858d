"""The ops that sharding puts in a graph: each computes one rank's share of another op, with that op's bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.ops.attend import attention, from_dealt, to_dealt
from plait.ops.cut import truncate
from plait.ops.dense import linear, sample, widen
from plait.ops.fused import draw, norm_rope
from plait.ops.library import op


@op
def linear_terms(x: Tensor, weight: Tensor, leaves: int, terms: int) -> Tensor:
    """`linear` on each of `terms` equal parts of K, each of `leaves` leaves, side by side and not yet rounded."""
    parts = zip(widen(x).chunk(terms, -1), widen(weight).chunk(terms, -1), strict=True)
    return torch.cat([linear(a, b, None, leaves) for a, b in parts], -1)


@op
def dealt_rope_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    segments: Tensor,
    prefixes: Tensor,
    first: int,
    step: int,
) -> Tensor:
    """`rope_attention` for the tokens `first`, `first + step`, ..., given all the keys, rotated, and all the values."""
    whole = from_dealt(norm_rope(q, q_weight, eps, cos, sin), step)[: k.shape[0]]
    return to_dealt(attention(whole, k, v, segments, prefixes), q.shape[0], first, step)


def _summaries(logits: Tensor, targets: Tensor, leaf: int) -> Tensor:
    words = torch.arange(logits.shape[1], device=logits.device)
    pad, shape = (0, -logits.shape[1] % leaf), (logits.shape[0], -(-logits.shape[1] // leaf), leaf)
    z, hits = F.pad(logits, pad, value=-1e30).view(shape), F.pad(logits * (words == targets), pad).view(shape)
    peak = z.detach().amax(-1, keepdim=True)
    mass = (z - peak).exp()
    return torch.stack([peak[..., 0], mass.sum(-1), (mass * (z - peak)).sum(-1), hits.sum(-1)], -1)


@op
def head_summaries(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor, leaf: int) -> Tensor:
    """Four numbers for each `leaf` words of a part of the vocabulary: float32 [rows, leaves, 4].

    For logits z they are peak = max z, Σ exp(z - peak), Σ exp(z - peak) (z - peak), and the target's z or else 0.
    The peak counts as a constant. `targets` [rows, 1] count from the part's first word, and may lie outside it.
    """
    return _summaries(F.linear(widen(hidden), widen(weight)) / temperature, targets, leaf)


def _shifts(summaries: Tensor) -> Tensor:
    """Each leaf's peak as a log-probability."""
    peak = summaries[..., 0].detach()
    return peak - (peak + summaries[..., 1].log()).logsumexp(-1, keepdim=True)


@op
def head_merge(summaries: Tensor, targets: Tensor, leaf: int) -> tuple[Tensor, Tensor]:
    """`head_logprobs`' results from the summaries of the whole vocabulary."""
    (peak, total, moment, logit), shifts = summaries.unbind(-1), _shifts(summaries)
    return (logit - peak.detach() + shifts).gather(1, targets // leaf), -(shifts.exp() * (moment + shifts * total)).sum(
        1
    )


@op
def head_logits(hidden: Tensor, weight: Tensor, temperature: Tensor, leaf: int) -> tuple[Tensor, Tensor]:
    """The float32 logits [rows, words] of a part of the vocabulary, and its `head_summaries` without targets."""
    logits = F.linear(widen(hidden), widen(weight)) / temperature
    return logits, _summaries(logits, torch.full_like(temperature, -1), leaf)


@op
def head_draw(logits: Tensor, summaries: Tensor, uniform: Tensor, first: int, leaf: int) -> Tensor:
    """`head_sample`'s token and log-probability, as float32 [rows, 2], from the summaries of the whole vocabulary.

    `logits` are those of the words from `first` on. Where the token is not among them, the row is 0.
    """
    shifts, words = _shifts(summaries), logits.shape[1]
    peaks = torch.where(uniform[:, None] < 0, shifts, shifts + summaries[..., 1].log())
    # Each leaf of another rank stands in as one word.
    before, after = peaks[:, : -(-first // leaf)], peaks[:, -(-(first + words) // leaf) :]
    logprobs = torch.cat([before, logits + (shifts - summaries[..., 0])[:, :1], after], 1)
    drawn = sample(logprobs, uniform)[:, None]
    word = drawn - before.shape[1]
    return torch.cat([word + first, logprobs.gather(1, drawn)], 1).where((word >= 0) & (word < words), 0)


@op
def cut_draw(logits: Tensor, summaries: Tensor, cut: Tensor, uniform: Tensor, leaf: int) -> tuple[Tensor, Tensor]:
    """`cut_sample`'s results from `head_logits`' for the whole vocabulary."""
    return draw(truncate(logits, cut), uniform)
