"""Attention's online softmax over tiles of keys. Every forward kernel goes through it, so all give the same bits.

Its state is (peak, total, mixed) for each query, in float32 and base 2. Tiles lie at absolute positions.
"""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from plait.kernels.gpu.reduce import dot, unit_sum
from plait.kernels.gpu.rows import load_rows
from plait.kernels.gpu.segments import packed_rows


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """The peak is finite, so that a row may see nothing of its first tiles."""
    return (
        tl.full((ROWS,), -1e30, tl.float32),
        tl.full((ROWS,), 0, tl.float32),
        tl.full((ROWS, WIDTH), 0, tl.float32),
    )


@triton.jit
def _absorb(state, scores, values, scale, ACROSS: tl.constexpr):
    """Add a tile. A row that sees none of it keeps its bits: × 1, then + 0."""
    peak, total, mixed = state
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    if ACROSS:
        mixed = dot(tl.trans(values), tl.trans(weights.to(values.dtype)), mixed * decay[None, :])
    else:
        mixed = dot(weights.to(values.dtype), values, mixed * decay[:, None])
    return new_peak, total * decay + unit_sum(weights), mixed


@triton.jit
def absorb_rows(
    state, queries, positions, cache, where, begin, stop, end, scale,
    PAGE: tl.constexpr, SIZE: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr = None,
    ACROSS: tl.constexpr = False,
):  # fmt: skip
    """Add the tiles from `begin` to `stop`. With the queries' `positions`, later keys and those from `end` are masked.

    `cache` is (k, v, k's stride, v's stride) for one head. `where` is a page table, or (start, offset, prefix).
    """
    k, v, k_stride, v_stride = cache
    for tile in tl.range(begin, stop, KEYS, num_stages=STAGES):
        position = tile + tl.arange(0, KEYS)
        if PAGE is None:
            row = packed_rows(position, where[0], where[1], where[2])
        else:
            row = tl.load(where + position // PAGE, position < end, 0).to(tl.int64) * PAGE + position % PAGE
        keys = load_rows(k + row * k_stride, None if positions is None else position < end, SIZE, queries.shape[1])
        values = load_rows(v + row * v_stride, None if positions is None else position < end, SIZE, queries.shape[1])
        scores = tl.trans(dot(keys, tl.trans(queries))) if ACROSS else dot(queries, tl.trans(keys))
        if positions is not None:
            scores = tl.where(position[None, :] <= positions[:, None], scores, float("-inf"))
        state = _absorb(state, scores, values, scale, ACROSS)
    return state


@triton.jit
def absorb_bulk(state, queries, positions, cache, shift, begin, common, stop, scale, KEYS: tl.constexpr):
    """As `absorb_rows`, for whole tiles whose rows are their positions + `shift`. Those from `common` on are masked.

    `cache` is (k's descriptor, v's, the head's first column).
    """
    k, v, column = cache
    for tile in range(begin, stop, KEYS):
        scores = dot(queries, tl.trans(k.load([tile + shift, column])))
        if positions is not None and tile >= common:
            scores = tl.where(tile + tl.arange(0, KEYS)[None, :] <= positions[:, None], scores, float("-inf"))
        state = _absorb(state, scores, v.load([tile + shift, column]), scale, False)
    return state
