"""Top-k and top-p without a sort. A program shortlists one row's highest logits, and bisects them for the floor."""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait import ops
from plait.kernels import cut as shared
from plait.kernels import head
from plait.kernels.gpu.head import triton_head_merge
from plait.kernels.gpu.sample import triton_head_draw, triton_head_logits
from plait.kernels.gpu.tuning import Tile, tuning_for
from plait.kernels.kernel import opaque

SCALE = tl.constexpr(shared.SCALE)
LOWEST = tl.constexpr(-3e38)
STRIDE = tl.constexpr(4096)  # words at a time, in a whole row
SHORT = tl.constexpr(2048)  # and in a shortlist
GROUPS = tl.constexpr(256)  # the lowest of so many groups' peaks lets about 1,600 words onto the shortlist


@triton.jit
def _mass(z, peak):
    return (tl.exp(z - peak) * SCALE).to(tl.int64)


@triton.jit
def _share(p, total):
    return tl.minimum(tl.ceil(p.to(tl.float64) * total.to(tl.float64)).to(tl.int64), total)


@triton.jit
def _list(logits, shortlist, words, bar, peak):
    """List the words at `bar` or above, in order. Gives their number, and the mass of all words."""
    count, total = tl.zeros((), tl.int32), tl.zeros((STRIDE,), tl.int64)
    for start in range(0, words, STRIDE):
        word = start + tl.arange(0, STRIDE)
        z = tl.load(logits + word, word < words, float("-inf"))
        listed = (z >= bar).to(tl.int32)
        tl.store(shortlist + count + tl.cumsum(listed, 0) - 1, word, z >= bar)
        count += tl.sum(listed, 0)
        total += _mass(z, peak)
    tl.debug_barrier()  # other threads read the list
    return count, tl.sum(total, 0)


@triton.jit
def _listed(logits, shortlist, start, count):
    place = start + tl.arange(0, SHORT)
    return tl.load(logits + tl.load(shortlist + place, place < count, 0), place < count, float("-inf"))


@triton.jit
def _tally(logits, shortlist, count, peak, pivot, BY_MASS: tl.constexpr):
    """The mass or number of the listed words at `pivot` or above, their lowest logit, and the others' highest."""
    held = tl.zeros((SHORT,), tl.int64)
    above, below = tl.full((SHORT,), float("inf"), tl.float32), tl.full((SHORT,), float("-inf"), tl.float32)
    for start in range(0, count, SHORT):
        z = _listed(logits, shortlist, start, count)
        held += tl.where(z >= pivot, _mass(z, peak) if BY_MASS else 1, 0)
        above = tl.where(z >= pivot, tl.minimum(above, z), above)
        below = tl.where(z >= pivot, below, tl.maximum(below, z))
    return tl.sum(held, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _bisect(logits, shortlist, count, peak, low, goal, BY_MASS: tl.constexpr):
    """The highest logit from `low` up whose `_tally` reaches `goal`. Each round moves one end onto another logit."""
    high = peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((middle > low) & (middle < high), middle, high)
        held, above, below = _tally(logits, shortlist, count, peak, pivot, BY_MASS)
        low, high = tl.where(held >= goal, above, low), tl.where(held >= goal, high, below)
    return low


@triton.jit(do_not_specialize_on_alignment=["cuts", "uniforms"])
def _sift_rows(all_logits, shortlists, cuts, uniforms, bounds, sums, words):
    row = tl.program_id(0).to(tl.int64)
    logits, shortlist = all_logits + row * words, shortlists + row * words
    k, p = tl.load(cuts + 2 * row).to(tl.int64), tl.load(cuts + 2 * row + 1)
    peaks = tl.full((STRIDE,), LOWEST, tl.float32)
    for start in range(0, words, STRIDE):
        word = start + tl.arange(0, STRIDE)
        peaks = tl.maximum(peaks, tl.load(logits + word, word < words, LOWEST))
    groups = tl.max(tl.reshape(peaks, (GROUPS, STRIDE // GROUPS)), 1)
    peak = tl.max(groups, 0)

    count, whole = _list(logits, shortlist, words, tl.min(groups, 0), peak)
    held, floor, _ = _tally(logits, shortlist, count, peak, LOWEST, True)
    if tl.where(k > 0, count < k, (p >= 1) | (held < _share(p, whole))):
        count, whole = _list(logits, shortlist, words, LOWEST, peak)
        floor = _tally(logits, shortlist, count, peak, LOWEST, False)[1]
    if k > 0:
        floor = _bisect(logits, shortlist, count, peak, floor, k, False)
        whole = _tally(logits, shortlist, count, peak, floor, True)[0]
    total = whole
    if p < 1:
        floor = _bisect(logits, shortlist, count, peak, floor, _share(p, whole), True)
        total = _tally(logits, shortlist, count, peak, floor, True)[0]

    point = tl.minimum((tl.load(uniforms + row) * total.to(tl.float64)).to(tl.int64), total - 1)
    passed, moment = tl.zeros((SHORT,), tl.int32), tl.zeros((SHORT,), tl.int64)
    for start in range(0, count, SHORT):
        z = _listed(logits, shortlist, start, count)
        mass = tl.where(z >= floor, _mass(z, peak), 0)
        passed += (tl.cumsum(mass, 0) <= point).to(tl.int32)
        point -= tl.sum(mass, 0)
        moment += (tl.where(mass > 0, peak - z, 0.0) * tl.exp(z - peak) * SCALE).to(tl.int64)
    drawn = tl.load(shortlist + tl.minimum(tl.sum(passed, 0), count - 1), count > 0, 0)
    tl.store(bounds + 2 * row, floor)
    tl.store(bounds + 2 * row + 1, peak)
    tl.store(sums + 3 * row, total)
    tl.store(sums + 3 * row + 1, tl.sum(moment, 0))
    tl.store(sums + 3 * row + 2, drawn.to(tl.int64))


@triton.jit
def _cut_gradient(logits, targets, terms, out, words):
    row, word = tl.program_id(0).to(tl.int64), tl.program_id(1) * SHORT + tl.arange(0, SHORT)
    own, hit = terms + 5 * row, word == tl.load(targets + row)
    z = tl.load(logits + row * words + word, word < words, tl.load(own + 1))
    shifted = z - tl.load(own + 1)
    slope = tl.exp(shifted) * (tl.load(own + 2) + tl.load(own + 3) * shifted)
    slope = tl.where(hit, slope + tl.load(own + 4), tl.where(z < tl.load(own), 0.0, slope))
    tl.store(out + row * words + word, slope, word < words)


def _sift(logits: Tensor, cut: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    (rows, words), options = logits.shape, tuning_for(logits).options(Tile(1, STRIDE.value, 16, 1))
    bounds, sums = logits.new_empty(rows, 2), logits.new_empty(rows, 3, dtype=torch.int64)
    shortlists = logits.new_empty(rows, words, dtype=torch.int32)
    _sift_rows[(rows,)](
        logits.contiguous(), shortlists, cut.contiguous(), uniform.contiguous(), bounds, sums, words, **options
    )
    return bounds, sums


def _slopes(logits: Tensor, targets: Tensor, terms: Tensor, dtype: torch.dtype) -> Tensor:
    (rows, words), out = logits.shape, logits.new_empty(logits.shape, dtype=dtype)
    options = tuning_for(logits).options(Tile(1, SHORT.value, 4, 1))
    _cut_gradient[(rows, triton.cdiv(words, SHORT.value))](
        logits, targets.contiguous(), terms.contiguous(), out, words, **options
    )
    return out


PARTS = shared.Parts(triton_head_logits, triton_head_merge, triton_head_draw, _sift, _slopes, rows=512)


@opaque(head.empty_gradients)
def gpu_cut_backward(
    hidden: Tensor, weight: Tensor, frozen: bool, temperature: Tensor, targets: Tensor, terms: Tensor
) -> tuple[Tensor, Tensor]:
    return shared.backward(PARTS, hidden, weight, frozen, temperature, targets, terms)


@opaque(shared.empty_scores, shared.gradient(gpu_cut_backward))
def gpu_cut_scores(
    hidden: Tensor, weight: Tensor, temperature: Tensor, cut: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return shared.score(PARTS, hidden, weight, temperature, cut, targets)


@opaque(shared.empty_draws)
def gpu_cut_draw(logits: Tensor, summaries: Tensor, cut: Tensor, uniform: Tensor, leaf: int) -> tuple[Tensor, Tensor]:
    return shared.draw(PARTS, logits, summaries, cut, uniform, leaf)


def triton_cut_logprobs(hidden: Tensor, weight: Tensor, temperature: Tensor, cut: Tensor, targets: Tensor) -> Any:
    return gpu_cut_scores(hidden, weight, temperature, cut, targets)[:2]


def triton_cut_draw(logits: Tensor, summaries: Tensor, cut: Tensor, uniform: Tensor, leaf: int) -> Any:
    return gpu_cut_draw(logits, summaries, cut, uniform, leaf)


def triton_cut_sample(hidden: Tensor, weight: Tensor, temperature: Tensor, cut: Tensor, uniform: Tensor) -> Any:
    leaf = ops.vocabulary_leaf(weight.shape[0])
    return gpu_cut_draw(*triton_head_logits(hidden, weight, temperature, leaf), cut, uniform, leaf)
