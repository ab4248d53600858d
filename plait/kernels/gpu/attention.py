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

from plait.kernels.gpu import decode
from plait.kernels.gpu.attention_backward import gpu_attention_backward
from plait.kernels.gpu.norm import gpu_norm_rope, norm_rope_gradients, norm_rope_rows
from plait.kernels.gpu.operands import is_aligned, operand
from plait.kernels.gpu.rows import contiguous, dense_rows, store_rows
from plait.kernels.gpu.segments import (
    cleared,
    find_block,
    key_range,
    locate_program,
    locate_queries,
    most_blocks,
    own_queries,
    read_segment,
)
from plait.kernels.gpu.softmax import absorb_bulk, absorb_rows, empty_state
from plait.kernels.gpu.tuning import padded, tuning_for
from plait.kernels.kernel import opaque


@triton.jit(do_not_specialize=["count", "table_stride"], do_not_specialize_on_alignment=["segments", "table"])
def _attend(
    q, k, v, bulk_k, bulk_v, q_weight, eps, cos, sin, segments, table, out, log_totals, scale, count, table_stride,
    q_stride, k_stride, v_stride, PAGE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    # Late blocks have the most keys, so they go first.
    index, kv_head = locate_program(HEADS // GROUP, True)
    segment, first = find_block(index, segments, count, GROUP, ROWS, FIRST, STEP)
    if segment == count:
        return
    start, length, offset = read_segment(segments, segment)
    first_row, queries_here, shift = own_queries(start, length, FIRST, STEP)
    query = first + tl.arange(0, ROWS)
    token, head, real = locate_queries(query, first_row, queries_here, kv_head, GROUP)
    queries = norm_rope_rows(q + token * q_stride + head * SIZE, token, real, q_weight, eps, cos, sin, SIZE, WIDTH)
    positions = offset + shift + query // GROUP * STEP
    cache = k + kv_head * SIZE, v + kv_head * SIZE, k_stride, v_stride
    table += segment.to(tl.int64) * table_stride
    where = (start, offset, tl.load(table)) if PAGE is None else table

    state = empty_state(ROWS, WIDTH)
    common, end = key_range(first, queries_here, offset + shift, GROUP, ROWS, KEYS, STEP)
    if bulk_k is None:
        state = absorb_rows(state, queries, None, cache, where, 0, common, end, scale, PAGE, SIZE, KEYS)
        rest = common
    else:
        # The prefix's whole tiles; the one in which it ends, whose rows lie in two places; the segment's whole ones.
        before, after = offset // KEYS * KEYS, tl.minimum(tl.cdiv(offset, KEYS) * KEYS, end)
        rest, bulk = (
            tl.maximum(tl.minimum(tl.cdiv(end, KEYS), (offset + length) // KEYS) * KEYS, after),
            (bulk_k, bulk_v, kv_head * SIZE),
        )
        state = absorb_bulk(state, queries, None, bulk, where[2], 0, before, before, scale, KEYS)
        state = absorb_rows(state, queries, positions, cache, where, before, after, end, scale, PAGE, SIZE, KEYS, 1)
        state = absorb_bulk(
            state, queries, positions, bulk, start - offset, tl.cdiv(offset, KEYS) * KEYS, common, rest, scale, KEYS
        )
    peak, total, mixed = absorb_rows(
        state, queries, positions, cache, where, rest, end, end, scale, PAGE, SIZE, KEYS, 1
    )

    store_rows(out + (token * HEADS + head) * SIZE, mixed / total[:, None], real, SIZE)
    if log_totals is not None:
        tl.store(log_totals + token * HEADS + head, peak + tl.log2(total), real)


def _launch(
    q: Tensor, k: Tensor, v: Tensor, q_weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor,
    segments: Tensor, table: Tensor, page: int | None, log_totals: Tensor | None, first: int, step: int,
) -> Tensor:  # fmt: skip
    """Attend to the rows of k and v. `table` holds each segment's pages, or without a `page` size its prefix."""
    q, k, v, segments, table = dense_rows(q), dense_rows(k), dense_rows(v), segments.contiguous(), dense_rows(table)
    (tokens, heads, size), count = q.shape, len(segments)
    rotation, scale = (contiguous(q_weight), eps, contiguous(cos), contiguous(sin)), math.log2(math.e) / math.sqrt(size)
    out, group, tuning = cleared(q, segments, first, step), heads // k.shape[1], tuning_for(q, size)
    if page and tokens <= count and step == 1 and group <= tuning.decode.rows:
        decode.attend(q, k, v, rotation, segments, table, page, scale, out)
        return out
    tile = tuning.attention
    flat = [x.flatten(1) for x in (k, v)]
    bulk = tuning.bulk and not page and size == padded(size) and len(k) and all(map(is_aligned, flat))
    _attend[(most_blocks(tokens * group, count, tile.rows) * k.shape[1],)](
        q, k, v, *(operand(x, tile.columns, size, tuning) if bulk else None for x in flat), *rotation, segments, table,
        out, log_totals, scale, count, table.stride(0), q.stride(0), k.stride(0), v.stride(0),
        page, heads, group, size, padded(size), tile.rows, tile.columns, first, step, **tuning.options(tile),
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
