"""The head, a leaf of the vocabulary at a time. Sampling and scoring share every step to the log-probability."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from plait import ops
from plait.kernels import head
from plait.kernels.cpu import memory
from plait.kernels.cpu.matmul import multiply
from plait.kernels.kernel import opaque

SCORED_ROWS = 1024  # at a time, in one leaf


def _spans(size: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def _logits(hidden: Tensor, weight: Tensor, temperature: Tensor, words: slice) -> Tensor:
    return multiply(hidden, weight, words.start, words.stop).div_(temperature)


def _summarise(logits: Tensor, summary: Tensor, moment: bool) -> None:
    """Fill the first columns of summary [rows, 4]. It uses `logits` up."""
    peak = summary[:, :1] = logits.amax(-1, keepdim=True)
    exps = logits.sub_(peak).exp()
    summary[:, 1] = exps.sum(-1)
    if moment:
        summary[:, 2] = exps.mul_(logits).sum(-1)


def _locate(targets: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """A place in the leaf for each target, and whether it is the target's."""
    place = targets.clamp(words.start, words.stop - 1)
    return place - words.start, place == targets


def _shifts(summaries: Tensor) -> tuple[Tensor, Tensor]:
    """Each leaf's peak as a log-probability, [rows, leaves]; and the log of the denominator."""
    peak = summaries[..., 0].amax(-1, keepdim=True)
    shifts = summaries[..., 0] - peak
    log_total = ops.pairwise(torch.add, (shifts.exp() * summaries[..., 1]).split(1, 1)).log()
    return shifts - log_total, peak + log_total


@opaque(head.empty_gradients)
def _cpu_head_backward(
    hidden: Tensor, weight: Tensor, frozen: bool, temperature: Tensor, targets: Tensor, leaf: int,
    summaries: Tensor, grad: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """With s = z - peak, a logit's gradient is `exp(s) (d_total + d_moment (1 + s))`, plus the target's."""
    scaled, through_moment = hidden / temperature, grad[..., 2].any()
    d_hidden, d_weight = torch.zeros(hidden.shape), torch.empty(0) if frozen else memory.empty(*weight.shape)
    for rows in _spans(len(hidden), SCORED_ROWS):
        for i, words in enumerate(_spans(len(weight), leaf)):
            _, d_total, d_moment, d_logit = grad[rows, i].split(1, 1)
            shifted = (scaled[rows] @ weight[words].T).sub_(summaries[rows, i, :1])
            factor = d_total + d_moment * (1 + shifted) if through_moment else d_total
            place, inside = _locate(targets[rows], words)
            d_logits = shifted.exp_().mul_(factor).scatter_add_(1, place, d_logit * inside)
            d_hidden[rows].addmm_(d_logits, weight[words])
            if not frozen:
                d_weight[words].addmm_(d_logits.T, scaled[rows], beta=1 if rows.start else 0)
    return d_hidden / temperature, d_weight


def _gradient(grads: Any, outputs: Any, hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _cpu_head_backward(hidden, weight, not weight.requires_grad, *(*rest, outputs[0], grads[0]))


@opaque(head.empty_summaries, _gradient)
def _cpu_head_summaries(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor, leaf: int) -> Tensor:
    summaries = head.empty_summaries(hidden, weight, leaf)
    for rows in _spans(len(hidden), SCORED_ROWS):
        for i, words in enumerate(_spans(len(weight), leaf)):
            logits = _logits(hidden[rows], weight, temperature[rows], words)
            place, inside = _locate(targets[rows], words)
            summaries[rows, i, 3:] = logits.gather(1, place).where(inside, 0)
            _summarise(logits, summaries[rows, i], moment=True)
    return summaries


@opaque(head.empty_merged, head.merge_gradient)
def _cpu_head_merge(summaries: Tensor, targets: Tensor, leaf: int) -> tuple[Tensor, Tensor, Tensor]:
    (peak, total, moment, logit), (shifts, lse) = summaries.unbind(-1), _shifts(summaries)
    entropy = -(shifts.exp() * (moment + shifts * total)).sum(-1)
    return (logit - peak + shifts).gather(1, targets // leaf), entropy, lse


@opaque(head.empty_logits)
def _cpu_head_logits(hidden: Tensor, weight: Tensor, temperature: Tensor, leaf: int) -> tuple[Tensor, Tensor]:
    """The moments stay 0, since no draw reads them."""
    logits, summaries = head.empty_logits(hidden, weight, leaf)
    summaries.zero_()
    for i, words in enumerate(_spans(len(weight), leaf)):
        logits[:, words] = part = _logits(hidden, weight, temperature, words)
        _summarise(part, summaries[:, i], moment=False)
    return logits, summaries


@opaque(head.empty_drawn)
def _cpu_head_draw(logits: Tensor, summaries: Tensor, uniform: Tensor, first: int, leaf: int) -> Tensor:
    """Choose a leaf by its mass, then a token in it with what is left of the random number."""
    (shifts, _), greedy = _shifts(summaries), uniform[:, None] < 0
    index, rest = _invert(shifts.exp() * summaries[..., 1], uniform[:, None])
    index = torch.where(greedy, summaries[..., 0].argmax(1, keepdim=True), index)

    chosen, starts = torch.full((len(logits), leaf), -torch.inf), index * leaf - first
    own = (starts >= 0) & (starts < logits.shape[1])
    for row, start in enumerate(starts.where(own, logits.shape[1])[:, 0].tolist()):
        part = logits[row, start : start + leaf]
        chosen[row, : len(part)] = part
    chosen -= summaries[..., 0].gather(1, index)
    place = torch.where(greedy, chosen.argmax(1, keepdim=True), _invert(chosen.exp(), rest)[0])
    return torch.cat([index * leaf + place, chosen.gather(1, place) + shifts.gather(1, index)], 1).where(own, 0)


def _invert(masses: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The index [rows, 1] in whose share of the mass `uniform` falls, and how far into that share."""
    masses = masses.double()
    ends = masses.cumsum(1)
    target = uniform.clamp(0, 1 - 2**-50) * ends[:, -1:]
    index = (ends <= target).sum(1, keepdim=True).clamp_(max=masses.shape[1] - 1)
    return index, 1 - (ends.gather(1, index) - target) / masses.gather(1, index)


@opaque(lambda targets, _: torch.empty_like(targets))
def _checked_targets(targets: Tensor, words: int) -> Tensor:
    if targets.min() < 0 or targets.max() >= words:
        raise IndexError("a target is outside the vocabulary")
    return targets.clone()


def cpu_head_summaries(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor, leaf: int) -> Tensor:
    return _cpu_head_summaries(hidden, weight, temperature, targets, leaf)


def cpu_head_merge(summaries: Tensor, targets: Tensor, leaf: int) -> tuple[Tensor, Tensor]:
    return _cpu_head_merge(summaries, targets, leaf)[:2]


def cpu_head_logits(hidden: Tensor, weight: Tensor, temperature: Tensor, leaf: int) -> tuple[Tensor, Tensor]:
    return _cpu_head_logits(hidden, weight, temperature, leaf)


def cpu_head_draw(logits: Tensor, summaries: Tensor, uniform: Tensor, first: int, leaf: int) -> Tensor:
    return _cpu_head_draw(logits, summaries, uniform, first, leaf)


def cpu_head_logprobs(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor) -> Any:
    targets = _checked_targets(targets, weight.shape[0])
    return head.logprobs(cpu_head_summaries, cpu_head_merge, hidden, weight, temperature, targets)


def cpu_head_sample(hidden: Tensor, weight: Tensor, temperature: Tensor, uniform: Tensor) -> Any:
    return head.sample(cpu_head_logits, cpu_head_draw, hidden, weight, temperature, uniform)
