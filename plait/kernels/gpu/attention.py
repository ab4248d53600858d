"""Attention's forward pass. One kernel serves packed and paged keys: only their addresses differ."""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.attention_backward import gpu_attention_backward
from plait.kernels.gpu.norm import gpu_norm_rope, norm_rope_gradients, norm_rope_rows
from plait.kernels.gpu.reduce import dot, row_sum
from plait.kernels.gpu.rows import contiguous, dense_rows, load_rows, store_rows
from plait.kernels.gpu.segments import (
    find_block,
    key_range,
    locate_queries,
    most_blocks,
    own_queries,
    packed_rows,
    read_segment,
)
from plait.kernels.gpu.tuning import padded, tuning_for
from plait.kernels.kernel import opaque


@triton.jit
def _absorb(peak, total, mixed, scores, values, scale):
    """Add a tile to the online softmax, in base 2. A row whose scores are all -inf keeps its bits: × 1, then + 0."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    mixed = dot(weights.to(values.dtype), values, mixed * decay[:, None])
    return new_peak, total * decay + row_sum(weights), mixed


@triton.jit(do_not_specialize=["count", "table_stride"], do_not_specialize_on_alignment=["segments", "table"])
def _attend(
    q, k, v, q_weight, eps, cos, sin, segments, table, out, log_totals, scale, count, table_stride,
    q_stride, k_stride, v_stride, PAGE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    # Late blocks have the most keys, so they go first.
    segment, first = find_block(tl.num_programs(0) - 1 - tl.program_id(0), segments, count, GROUP, ROWS, FIRST, STEP)
    if segment == count:
        return
    start, length, offset = read_segment(segments, segment)
    first_row, queries_here, shift = own_queries(start, length, FIRST, STEP)
    query = first + tl.arange(0, ROWS)
    token, head, real = locate_queries(query, first_row, queries_here, GROUP)
    queries = norm_rope_rows(q + token * q_stride + head * SIZE, token, real, q_weight, eps, cos, sin, SIZE, WIDTH)
    k += tl.program_id(1) * SIZE
    v += tl.program_id(1) * SIZE
    table += segment.to(tl.int64) * table_stride
    if PAGE is None:
        prefix = tl.load(table)

    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.full((ROWS,), 0, tl.float32)
    mixed = tl.full((ROWS, WIDTH), 0, tl.float32)
    common, end = key_range(first, queries_here, offset + shift, GROUP, ROWS, KEYS, STEP)
    for masked in tl.static_range(2):
        for tile in range(common if masked else 0, end if masked else common, KEYS):
            position = tile + tl.arange(0, KEYS)
            if PAGE is None:
                row = packed_rows(position, start, offset, prefix)
            else:
                row = tl.load(table + position // PAGE, position < end, 0).to(tl.int64) * PAGE + position % PAGE
            keys = load_rows(k + row * k_stride, position < end if masked else None, SIZE, WIDTH)
            values = load_rows(v + row * v_stride, position < end if masked else None, SIZE, WIDTH)
            scores = dot(queries, tl.trans(keys))
            if masked:
                scores = tl.where(
                    position[None, :] <= offset + shift + query[:, None] // GROUP * STEP, scores, float("-inf")
                )
            peak, total, mixed = _absorb(peak, total, mixed, scores, values, scale)

    store_rows(out + (token * HEADS + head) * SIZE, mixed / total[:, None], real, SIZE)
    if log_totals is not None:
        tl.store(log_totals + token * HEADS + head, peak + tl.log2(total), real)


def _launch(
    q: Tensor, k: Tensor, v: Tensor, q_weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor,
    segments: Tensor, table: Tensor, page: int | None, log_totals: Tensor | None, first: int, step: int,
) -> Tensor:  # fmt: skip
    """Attend to the rows of k and v. `table` holds each segment's pages, or without a `page` size its prefix."""
    q, k, v, table = dense_rows(q), dense_rows(k), dense_rows(v), dense_rows(table)
    (tokens, heads, size), count = q.shape, len(segments)
    group = heads // k.shape[1]
    tuning = tuning_for(q, size)
    tile = tuning.decode if page and tokens * group <= count * tuning.decode.rows else tuning.attention
    out = q.new_zeros(q.shape)
    _attend[most_blocks(tokens * group, count, tile.rows), k.shape[1]](
        q, k, v, contiguous(q_weight), eps, cos.contiguous(), sin.contiguous(), segments.contiguous(), table,
        out, log_totals, math.log2(math.e) / math.sqrt(size), count, table.stride(0),
        q.stride(0), k.stride(0), v.stride(0), page, heads, group, size, padded(size), tile.rows, tile.columns,
        first, step, **tuning.options(tile),
    )  # fmt: skip
    return out


def _gradients(
    grads: Sequence[Tensor], outputs: Sequence[Tensor], q: Tensor, k: Tensor, v: Tensor, q_weight: Tensor | None,
    eps: float, cos: Tensor, sin: Tensor, segments: Tensor, prefixes: Tensor, first: int, step: int,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    rotated = gpu_norm_rope(q, q_weight, eps, cos, sin)
    drotated, dk, dv = gpu_attention_backward(
        grads[0], rotated, k, v, outputs[0], outputs[1], segments, prefixes, first, step
    )
    dq, dweight = norm_rope_gradients([drotated], None, q, q_weight, eps, cos, sin)
    return dq, dk, dv, dweight


@opaque(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)), _gradients)
def gpu_rope_attention(
    q: Tensor, k: Tensor, v: Tensor, q_weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor,
    segments: Tensor, prefixes: Tensor, first: int, step: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """For keys that are rotated already. Also gives the softmax's base-2 log-sum-exp, [tokens, heads]."""
    log_totals = q.new_zeros(q.shape[:2], dtype=torch.float32)
    return _launch(q, k, v, q_weight, eps, cos, sin, segments, prefixes, None, log_totals, first, step), log_totals


@opaque(lambda q, *_: q.new_empty(q.shape))
def gpu_paged_rope_attention(
    q: Tensor, keys: Tensor, values: Tensor, q_weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor,
    segments: Tensor, pages: Tensor, first: int = 0, step: int = 1,
) -> Tensor:  # fmt: skip
    k, v = keys.flatten(0, 1), values.flatten(0, 1)
    return _launch(q, k, v, q_weight, eps, cos, sin, segments, pages, keys.shape[1], None, first, step)


def triton_rope_attention(
    q: Tensor, k: Tensor, v: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, eps: float,
    cos: Tensor, sin: Tensor, segments: Tensor, prefixes: Tensor,
) -> Tensor:  # fmt: skip
    # Many programs read each key and only one reads each query, so only keys are worth rotating beforehand.
    k = gpu_norm_rope(k, k_weight, eps, cos, sin)
    return gpu_rope_attention(q, k, v, q_weight, eps, cos, sin, segments, prefixes, 0, 1)[0]


def triton_dealt_rope_attention(
    q: Tensor, k: Tensor, v: Tensor, q_weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor,
    segments: Tensor, prefixes: Tensor, first: int, step: int,
) -> Tensor:  # fmt: skip
    return gpu_rope_attention(q, k, v, q_weight, eps, cos, sin, segments, prefixes, first, step)[0]


def triton_paged_rope_attention(
    q: Tensor, keys: Tensor, values: Tensor, q_weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor,
    segments: Tensor, pages: Tensor, first: int = 0, step: int = 1,
) -> Tensor:  # fmt: skip
    return gpu_paged_rope_attention(q, keys, values, q_weight, eps, cos, sin, segments, pages, first, step)
