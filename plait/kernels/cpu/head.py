"""The head, a leaf of the vocabulary at a time. Sampling and scoring share every step to the log-probability."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import ops
from plait.kernels.cpu.matmul import multiply
from plait.kernels.kernel import opaque

SCORED_ROWS = 1024  # at a time, in one leaf
SAMPLED_ROWS = 128  # at a time, in all leaves


def _leaves(weight: Tensor) -> Iterator[tuple[int, int]]:
    width = ops.vocabulary_leaf(len(weight))
    return ((start, min(width, len(weight) - start)) for start in range(0, len(weight), width))


def _leaf(hidden: Tensor, weight: Tensor, temperature: Tensor, start: int, width: int) -> tuple[Tensor, ...]:
    """The logits less their peak [rows, width]; that peak and their exponentials' sum [rows, 1]; the exponentials."""
    logits = multiply(hidden, weight, 0, start, width).div_(temperature)
    peak = logits.amax(-1, keepdim=True)
    exps = logits.sub_(peak).exp()
    return logits, peak, exps.sum(-1, keepdim=True), exps


def _merge(peaks: Sequence[Tensor], sums: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """What turns each leaf's shifted logits into log-probabilities, [rows, leaves]; and the log of the denominator."""
    shifts = torch.cat(list(peaks), 1)
    peak = shifts.amax(-1, keepdim=True)
    log_total = ops.pairwise(torch.add, (shifts.sub_(peak).exp() * torch.cat(list(sums), 1)).split(1, 1)).log()
    return shifts - log_total, peak + log_total


def _score(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    peaks, sums, moments, picked = [], [], [], []
    for start, width in _leaves(weight):
        logits, peak, total, exps = _leaf(hidden, weight, temperature, start, width)
        peaks.append(peak)
        sums.append(total)
        moments.append(exps.mul_(logits).sum(-1, keepdim=True))
        picked.append(logits.gather(1, (targets - start).clamp_(0, width - 1)))
    shifts, lse = _merge(peaks, sums)
    logprobs = (torch.cat(picked, 1) + shifts).gather(1, targets // ops.vocabulary_leaf(len(weight)))
    entropy = -(shifts.exp() * (torch.cat(moments, 1) + shifts * torch.cat(sums, 1))).sum(-1)
    return logprobs, entropy, lse


def _draw(hidden: Tensor, weight: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Choose a leaf by its mass, then a token in it with what is left of the random number."""
    width = ops.vocabulary_leaf(len(weight))
    logits, peaks, sums = zip(*(_leaf(hidden, weight, temperature, *leaf)[:3] for leaf in _leaves(weight)), strict=True)
    shifts, _ = _merge(peaks, sums)
    greedy = uniform[:, None] < 0
    leaf, rest = _invert(shifts.exp() * torch.cat(sums, 1), uniform[:, None])
    leaf = torch.where(greedy, torch.cat(list(peaks), 1).argmax(1, keepdim=True), leaf)

    chosen = torch.full((len(hidden), width), -torch.inf)
    for row, index in enumerate(leaf[:, 0].tolist()):
        chosen[row, : logits[index].shape[1]] = logits[index][row]
    place = torch.where(greedy, chosen.argmax(1, keepdim=True), _invert(chosen.exp(), rest)[0])
    return (leaf * width + place)[:, 0], chosen.gather(1, place) + shifts.gather(1, leaf)


def _invert(masses: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The index [rows, 1] in whose share of the mass `uniform` falls, and how far into that share."""
    masses = masses.double()
    ends = masses.cumsum(1)
    target = uniform.clamp(0, 1 - 2**-50) * ends[:, -1:]
    index = (ends <= target).sum(1, keepdim=True)
    return index, 1 - (ends.gather(1, index) - target) / masses.gather(1, index)


def _in_chunks(f: Any, rows: int, hidden: Tensor, weight: Tensor, *per_row: Tensor) -> Any:
    chunks = zip(hidden.split(rows), *(x.split(rows) for x in per_row), strict=True)
    return tuple(map(torch.cat, zip(*(f(h, weight, *rest) for h, *rest in chunks), strict=True)))


@opaque(lambda hidden, weight, *_: (hidden.new_empty(hidden.shape), weight.new_empty(weight.shape)))
def _cpu_head_backward(
    hidden: Tensor,
    weight: Tensor,
    temperature: Tensor,
    targets: Tensor,
    entropy: Tensor,
    lse: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """A logit's gradient is `d_logprob (is target - p) - d_entropy p (log p + entropy)`."""
    scaled = hidden / temperature
    d_hidden, d_weight = d_logprobs * weight[targets[:, 0]], torch.empty(weight.shape)
    for first in range(0, len(hidden), SCORED_ROWS):
        rows = slice(first, first + SCORED_ROWS)
        for start, width in _leaves(weight):
            leaf = slice(start, start + width)
            logprobs = (scaled[rows] @ weight[leaf].T).sub_(lse[rows])
            factor = d_logprobs[rows]
            if d_entropy is not None:
                factor = factor + d_entropy[rows, None] * (logprobs + entropy[rows, None])
            d_logits = logprobs.exp_().mul_(-factor)
            d_hidden[rows].addmm_(d_logits, weight[leaf])
            d_weight[leaf].addmm_(d_logits.T, scaled[rows], beta=1 if first else 0)
    return d_hidden / temperature, d_weight.index_add_(0, targets[:, 0], d_logprobs * scaled)


def _gradient(
    grads: Any, outputs: Any, hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    d_logprobs = torch.zeros_like(outputs[0]) if grads[0] is None else grads[0]
    return _cpu_head_backward(hidden, weight, temperature, targets, outputs[1], outputs[2], d_logprobs, grads[1])


def _fake_score(hidden: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    return hidden.new_empty(hidden.shape[0], 1), hidden.new_empty(hidden.shape[0]), hidden.new_empty(hidden.shape[0], 1)


@opaque(_fake_score, _gradient)
def _cpu_head(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if targets.min() < 0 or targets.max() >= len(weight):
        raise IndexError("a target is outside the vocabulary")
    return _in_chunks(_score, SCORED_ROWS, hidden, weight, temperature, targets)


@opaque(lambda hidden, *_: (hidden.new_empty(hidden.shape[0], dtype=torch.int64), hidden.new_empty(hidden.shape[0], 1)))
def _cpu_head_sample(hidden: Tensor, weight: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    return _in_chunks(_draw, SAMPLED_ROWS, hidden, weight, temperature, uniform)


def cpu_head_logprobs(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return _cpu_head(hidden, weight, temperature, targets)[:2]


def cpu_head_sample(hidden: Tensor, weight: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    return _cpu_head_sample(hidden, weight, temperature, uniform)
