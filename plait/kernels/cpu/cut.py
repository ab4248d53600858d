"""Top-k and top-p on a CPU: a shortlist of each row's highest logits is searched first."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import ops
from plait.kernels import cut as shared
from plait.kernels import head
from plait.kernels.cpu.head import cpu_head_draw, cpu_head_logits, cpu_head_merge
from plait.kernels.kernel import opaque

SHORTLIST = 128  # words. A row that needs more is sorted whole
SIFTED_ROWS = 16  # at a time, so that they stay in the cache


def _sift(logits: Tensor, cut: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    blocks = zip(*(x.split(SIFTED_ROWS) for x in (logits, cut.double(), uniform)), strict=True)
    bounds, sums = zip(*itertools.starmap(_sift_highest, blocks), strict=True)
    return torch.cat(bounds), torch.cat(sums)


def _sift_highest(logits: Tensor, cut: Tensor, uniform: Tensor, width: int = SHORTLIST) -> tuple[Tensor, Tensor]:
    (k, p), width = cut.split(1, 1), min(width, logits.shape[1])
    ranked, words, listed = _highest(logits, width)
    peak, last = ranked[:, :1], k.where(k > 0, width).clamp(max=width).long() - 1
    masses = _scaled((ranked - peak).exp()).where(ranked >= ranked.gather(1, last), 0)
    whole = masses.sum(1, keepdim=True)
    if (k <= 0).any():
        whole = whole.where(k > 0, _scaled((logits - peak).exp_()).sum(1, keepdim=True))
    reached = (masses.cumsum(1) < (p * whole).ceil().long()).sum(1, keepdim=True)
    floor = ranked.gather(1, last.where(p >= 1, reached.minimum(last)))

    exps = (listed - peak).exp_().masked_fill_(listed < floor, 0)
    moments, masses = _scaled((peak - listed).mul_(exps)), _scaled(exps)
    running = masses.cumsum(1)
    total, moments = running[:, -1:], moments.masked_fill_(masses == 0, 0)
    point = (uniform[:, None] * total).long().minimum(total - 1)
    drawn = words.gather(1, (running <= point).sum(1, keepdim=True).clamp(max=width - 1))
    bounds, sums = torch.cat([floor, peak], 1), torch.cat([total, moments.sum(1, keepdim=True), drawn], 1)

    # Words off the list may be kept too if it ends at the floor, or at the last of the top k.
    short = (floor <= ranked[:, -1:]) | ((k > 0) & (ranked.gather(1, last) <= ranked[:, -1:]))
    if width < logits.shape[1] and (again := short[:, 0]).any():
        bounds[again], sums[again] = _sift_highest(logits[again], cut[again], uniform[again], logits.shape[1])
    return bounds, sums


def _highest(logits: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The highest logits, falling; their words, rising; and those words' logits."""
    if width == logits.shape[1]:  # NumPy sorts bare values with vector instructions
        return torch.from_numpy(np.sort(logits.detach().numpy())).flip(1), torch.arange(width).expand_as(logits), logits
    ranked, words = logits.topk(width)
    words, order = words.sort()
    return ranked, words, ranked.gather(1, order)


def _scaled(x: Tensor) -> Tensor:
    return x.mul_(shared.SCALE).long()


PARTS = shared.Parts(cpu_head_logits, cpu_head_merge, cpu_head_draw, _sift, shared.logit_gradients, rows=128)


@opaque(head.empty_gradients)
def _cpu_cut_backward(
    hidden: Tensor, weight: Tensor, frozen: bool, temperature: Tensor, targets: Tensor, terms: Tensor
) -> tuple[Tensor, Tensor]:
    return shared.backward(PARTS, hidden, weight, frozen, temperature, targets, terms)


@opaque(shared.empty_scores, shared.gradient(_cpu_cut_backward))
def _cpu_cut_scores(
    hidden: Tensor, weight: Tensor, temperature: Tensor, cut: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return shared.score(PARTS, hidden, weight, temperature, cut, targets)


@opaque(shared.empty_draws)
def _cpu_cut_draw(logits: Tensor, summaries: Tensor, cut: Tensor, uniform: Tensor, leaf: int) -> tuple[Tensor, Tensor]:
    return shared.draw(PARTS, logits, summaries, cut, uniform, leaf)


def cpu_cut_logprobs(hidden: Tensor, weight: Tensor, temperature: Tensor, cut: Tensor, targets: Tensor) -> Any:
    return _cpu_cut_scores(hidden, weight, temperature, cut, targets)[:2]


def cpu_cut_draw(logits: Tensor, summaries: Tensor, cut: Tensor, uniform: Tensor, leaf: int) -> Any:
    return _cpu_cut_draw(logits, summaries, cut, uniform, leaf)


def cpu_cut_sample(hidden: Tensor, weight: Tensor, temperature: Tensor, cut: Tensor, uniform: Tensor) -> Any:
    leaf = ops.vocabulary_leaf(weight.shape[0])
    return _cpu_cut_draw(*cpu_head_logits(hidden, weight, temperature, leaf), cut, uniform, leaf)
