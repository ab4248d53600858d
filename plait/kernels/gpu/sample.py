"""Drawing a token from the head's distribution, first its tile and then the word in it: `head_sample`."""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.head import WORDS, logprob, normalise, summarise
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
    return chosen, 1 - tl.sum(tl.where(here, running - threshold, 0.0), 1) / own


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["uniforms"])
def _draw(logits, summaries, peaks, uniforms, tokens, kept, rows, words, ROWS: tl.constexpr, SPAN: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, tiles = index % rows, tl.cdiv(words, WORDS)
    peak, uniform = tl.load(peaks + row), tl.load(uniforms + row)
    greedy = uniform < 0
    column = tl.arange(0, SPAN)[None, :]
    place = summaries + row[:, None] * 3 * tiles + column
    tile_peaks, totals = tl.load(place, column < tiles, float("-inf")), tl.load(place + tiles, column < tiles, 0.0)
    tile, rest = _invert(tile_peaks, totals, peak, tl.maximum(uniform, 0.0), greedy)
    own = logits + row * tiles * WORDS
    word = tile[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
    candidates = tl.load(own[:, None] + word, word < words, float("-inf"))
    token = tile * WORDS + _invert(candidates, 1.0, peak, rest, greedy)[0]
    tl.store(tokens + row, token, index < rows)
    tl.store(kept + row, tl.load(own + token), index < rows)


def _empty(hidden: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    rows = hidden.shape[0]
    return hidden.new_empty(rows, dtype=torch.int64), hidden.new_empty(rows, 1, dtype=torch.float32)


@opaque(_empty)
def gpu_head_sample(hidden: Tensor, weight: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    logits, summaries = summarise(hidden, weight, temperature, None)
    peaks, log_totals, _ = normalise(summaries, len(weight))
    tokens, kept = _empty(hidden)
    rows, _, tiles = summaries.shape
    tuning = tuning_for(hidden)
    tile = tuning.rowwise(max(tiles, WORDS.value))
    _draw[(triton.cdiv(rows, tile.rows),)](
        logits, summaries, peaks, uniform.contiguous(), tokens, kept, rows, len(weight), tile.rows, tile.columns,
        **tuning.options(tile),
    )  # fmt: skip
    return tokens, logprob(kept[:, 0], peaks, log_totals)


def triton_head_sample(hidden: Tensor, weight: Tensor, temperature: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    return gpu_head_sample(hidden, weight, temperature, uniform)
