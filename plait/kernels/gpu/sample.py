"""Drawing a token from the head's distribution, first its leaf and then the word in it: `head_sample` and its parts."""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels import head
from plait.kernels.gpu.head import LEAVES, merge_leaves, summarise
from plait.kernels.gpu.tuning import tuning_for
from plait.kernels.kernel import opaque


@triton.jit
def _invert(logits, counts, peak, uniform, greedy):
    """Invert the distribution function of `counts × exp(logits)` [rows, columns], in float64.

    Gives the column, and how far into its mass `uniform` fell. Only a column with mass is ever chosen, or column 0 in
    a row of NaN. A greedy row has mass at its peaks alone.
    """
    column = tl.arange(0, logits.shape[1])[None, :]
    mass = tl.exp(logits.to(tl.float64) - peak[:, None].to(tl.float64)) * counts
    mass = tl.where(greedy[:, None] & (logits != peak[:, None]), 0.0, mass)
    running = tl.cumsum(mass, 1)
    threshold = (uniform * tl.max(running, 1))[:, None]
    last = tl.max(tl.where(mass > 0, column, 0), 1)
    chosen = tl.min(tl.where((mass > 0) & (running > threshold), column, last[:, None]), 1)
    here = column == chosen[:, None]
    own = tl.sum(tl.where(here, mass, 0.0), 1)
    return chosen, 1 - tl.sum(tl.where(here, running - threshold, 0.0), 1) / tl.where(own > 0, own, 1.0)


@triton.jit(do_not_specialize=["rows", "words", "first"], do_not_specialize_on_alignment=["uniforms"])
def _draw(logits, summaries, uniforms, drawn, rows, leaves, words, first, leaf, ROWS: tl.constexpr, SPAN: tl.constexpr):
    """All ranks run the same code, whatever their part, since the order of a `cumsum` follows its layout."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = index % rows
    peak, log_total, _ = merge_leaves(summaries, rows, leaves, ROWS)
    uniform = tl.load(uniforms + row)
    greedy = uniform < 0
    column = tl.arange(0, LEAVES)[None, :]
    place = summaries + (row[:, None] * leaves + column) * 4
    peaks, totals = tl.load(place, column < leaves, float("-inf")), tl.load(place + 1, column < leaves, 0.0)
    chosen, rest = _invert(peaks, totals, peak, tl.maximum(uniform, 0.0), greedy)
    start = chosen * leaf - first
    own, within = (start >= 0) & (start < words), tl.arange(0, SPAN)[None, :]
    exists = own[:, None] & (within < leaf) & (start[:, None] + within < words)
    word = _invert(
        tl.load((logits + row * words + start)[:, None] + within, exists, float("-inf")), 1.0, peak, rest, greedy
    )[0]
    logprob = tl.load(logits + row * words + start + word, own, 0.0) - peak - log_total
    tl.store(drawn + 2 * row, tl.where(own, chosen * leaf + word, 0).to(tl.float32), index < rows)
    tl.store(drawn + 2 * row + 1, tl.where(own, logprob, 0.0), index < rows)


@opaque(head.empty_logits)
def gpu_head_logits(hidden: Tensor, weight: Tensor, temperature: Tensor, leaf: int) -> tuple[Tensor, Tensor]:
    logits, summaries = head.empty_logits(hidden, weight, leaf)
    summarise(hidden, weight, temperature, None, leaf, logits, summaries)
    return logits, summaries


@opaque(head.empty_drawn)
def gpu_head_draw(logits: Tensor, summaries: Tensor, uniform: Tensor, first: int, leaf: int) -> Tensor:
    drawn, (rows, words), tuning = head.empty_drawn(logits), logits.shape, tuning_for(logits)
    tile = tuning.rowwise(leaf)
    _draw[(triton.cdiv(rows, tile.rows),)](
        logits.contiguous(), summaries.contiguous(), uniform.contiguous(), drawn, rows, summaries.shape[1],
        words, first, leaf, tile.rows, tile.columns, **tuning.options(tile),
    )  # fmt: skip
    return drawn


def triton_head_logits(hidden: Tensor, weight: Tensor, temperature: Tensor, leaf: int) -> tuple[Tensor, Tensor]:
    return gpu_head_logits(hidden, weight, temperature, leaf)


def triton_head_draw(logits: Tensor, summaries: Tensor, uniform: Tensor, first: int, leaf: int) -> Tensor:
    return gpu_head_draw(logits, summaries, uniform, first, leaf)


def triton_head_sample(hidden: Tensor, weight: Tensor, temperature: Tensor, uniform: Tensor) -> Any:
    return head.sample(gpu_head_logits, gpu_head_draw, hidden, weight, temperature, uniform)
