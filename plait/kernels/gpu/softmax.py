"""Attention's online softmax over tiles of keys. Every forward kernel goes through it, so all give the same bits.

Its state is (peak, total, mixed) for each query, in float32 and base 2. Tiles lie at absolute positions.
"""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from plait.kernels.gpu.reduce import dot, row_sum
from plait.kernels.gpu.rows import load_rows
from plait.kernels.gpu.segments import packed_rows


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return (
        tl.full((ROWS,), float("-inf"), tl.float32),
        tl.full((ROWS,), 0, tl.float32),
        tl.full((ROWS, WIDTH), 0, tl.float32),
    )


@triton.jit
def absorb(state, queries, keys, values, visible, scale):
    """Add a tile. A row that sees none of it keeps its bits: × 1, then + 0."""
    peak, total, mixed = state
    scores = dot(queries, tl.trans(keys))
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    mixed = dot(weights.to(values.dtype), values, mixed * decay[:, None])
    return new_peak, total * decay + row_sum(weights), mixed


@triton.jit
def absorb_rows(
    state, queries, positions, cache, where, begin, stop, end, scale,
    PAGE: tl.constexpr, SIZE: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr = None,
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
        visible = None if positions is None else position[None, :] <= positions[:, None]
        state = absorb(state, queries, keys, values, visible, scale)
    return state


@triton.jit
def absorb_bulk(state, queries, k, v, column, begin, stop, scale, KEYS: tl.constexpr):
    """Add whole tiles that all queries see, from the consecutive rows `begin` to `stop` of two descriptors."""
    for row in range(begin, stop, KEYS):
        state = absorb(state, queries, k.load([row, column]), v.load([row, column]), None, scale)
    return state
