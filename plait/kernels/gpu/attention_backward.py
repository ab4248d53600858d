"""Attention's backward pass, on rotated queries and keys. Each gradient has one writer, so there are no atomics."""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.reduce import dot
from plait.kernels.gpu.rows import dense_rows, load_rows, store_rows
from plait.kernels.gpu.segments import (
    cleared,
    find_block,
    key_range,
    locate_program,
    locate_queries,
    most_blocks,
    own_queries,
    packed_rows,
    read_segment,
)
from plait.kernels.gpu.tuning import padded, tuning_for
from plait.kernels.kernel import opaque

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["segments", "prefixes"])
def _query_gradient(
    grad, q, k, v, log_totals, baselines, segments, prefixes, scale, count, k_stride, v_stride, out, dq,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also writes `baselines`, each query's `grad · out`, which the softmax's gradient subtracts."""
    index, kv_head = locate_program(HEADS // GROUP, True)
    segment, first = find_block(index, segments, count, GROUP, ROWS, FIRST, STEP)
    if segment == count:
        return
    start, length, offset = read_segment(segments, segment)
    first_row, queries_here, shift = own_queries(start, length, FIRST, STEP)
    prefix = tl.load(prefixes + segment)
    query = first + tl.arange(0, ROWS)
    token, head, real = locate_queries(query, first_row, queries_here, kv_head, GROUP)
    place = token * HEADS + head
    queries, g = load_rows(q + place * SIZE, real, SIZE, WIDTH), load_rows(grad + place * SIZE, real, SIZE, WIDTH)
    log_total = tl.load(log_totals + place, real, 0.0)
    baseline = tl.sum(g.to(tl.float32) * load_rows(out + place * SIZE, real, SIZE, WIDTH).to(tl.float32), 1)
    tl.store(baselines + place, baseline, real)
    k += kv_head * SIZE
    v += kv_head * SIZE

    total = tl.full((ROWS, WIDTH), 0, tl.float32)
    common, end = key_range(first, queries_here, offset + shift, GROUP, ROWS, KEYS, STEP)
    for masked in tl.static_range(2):
        for tile in range(common if masked else 0, end if masked else common, KEYS):
            position = tile + tl.arange(0, KEYS)
            row = packed_rows(position, start, offset, prefix)
            keys = load_rows(k + row * k_stride, position < end if masked else None, SIZE, WIDTH)
            values = load_rows(v + row * v_stride, position < end if masked else None, SIZE, WIDTH)
            scores = dot(queries, tl.trans(keys))
            if masked:
                scores = tl.where(
                    position[None, :] <= offset + shift + query[:, None] // GROUP * STEP, scores, float("-inf")
                )
            weights = tl.exp2(tl.fma(scores, scale * _LOG2_E, -log_total[:, None]))
            dscores = weights * (dot(g, tl.trans(values)) - baseline[:, None])
            total = dot(dscores.to(keys.dtype), keys, total)
    store_rows(dq + place * SIZE, total * scale, real, SIZE)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["segments", "prefixes"])
def _key_gradient(
    grad, q, k, v, log_totals, baselines, segments, prefixes, scale, count, k_stride, v_stride, dk, dv,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    KEYS: tl.constexpr, ROWS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Holds a block of keys, and visits every segment that reads it: its own, and those that name it as a prefix."""
    index, kv_head = locate_program(HEADS // GROUP, False)
    home, first = find_block(index, segments, count, 1, KEYS, 0, 1)
    if home == count:
        return
    home_start, home_length, _ = read_segment(segments, home)
    key = first + tl.arange(0, KEYS)
    row, held = home_start + key, key < home_length
    keys = load_rows(k + row.to(tl.int64) * k_stride + kv_head * SIZE, held, SIZE, WIDTH)
    values = load_rows(v + row.to(tl.int64) * v_stride + kv_head * SIZE, held, SIZE, WIDTH)
    top, bottom = home_start + first, home_start + tl.minimum(first + KEYS, home_length)

    dkeys, dvalues = tl.full((KEYS, WIDTH), 0, tl.float32), tl.full((KEYS, WIDTH), 0, tl.float32)
    for segment in range(count):
        start, length, offset = read_segment(segments, segment)
        prefix = tl.load(prefixes + segment)
        own = segment == home
        if own | (tl.maximum(prefix, top) < tl.minimum(prefix + offset, bottom)):
            named = (row >= prefix) & (row < prefix + offset)
            first_row, queries_here, shift = own_queries(start, length, FIRST, STEP)
            first_reader = tl.where(own, (key - shift + STEP - 1) // STEP, tl.where(named, 0, queries_here)) * GROUP
            for tile in range(tl.where(own, (first - shift + STEP - 1) // STEP * GROUP, 0), queries_here * GROUP, ROWS):
                query = tile + tl.arange(0, ROWS)
                token, head, real = locate_queries(query, first_row, queries_here, kv_head, GROUP)
                place = token * HEADS + head
                # Past the segment's end these are all zeros, and so is what they add.
                queries = load_rows(q + place * SIZE, real, SIZE, WIDTH)
                g = load_rows(grad + place * SIZE, real, SIZE, WIDTH)
                log_total, baseline = tl.load(log_totals + place, real, 0.0), tl.load(baselines + place, real, 0.0)
                scores = dot(keys, tl.trans(queries))
                scores = tl.where(query[None, :] >= first_reader[:, None], scores, float("-inf"))
                weights = tl.exp2(tl.fma(scores, scale * _LOG2_E, -log_total[None, :]))
                dvalues = dot(weights.to(g.dtype), g, dvalues)
                dscores = weights * (dot(values, tl.trans(g)) - baseline[None, :])
                dkeys = dot(dscores.to(queries.dtype), queries, dkeys)

    target = (row.to(tl.int64) * (HEADS // GROUP) + kv_head) * SIZE
    store_rows(dk + target, dkeys * scale, held, SIZE)
    store_rows(dv + target, dvalues, held, SIZE)


@opaque(lambda grad, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))
def gpu_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_totals: Tensor, segments: Tensor, prefixes: Tensor,
    first: int, step: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of q, k and v, given the forward kernel's two results."""
    k, v = dense_rows(k), dense_rows(v)
    (tokens, heads, size), kv_heads, count = q.shape, k.shape[1], len(segments)
    segments = segments.contiguous()
    dq, dk, dv = cleared(q, segments, first, step), cleared(k, segments), cleared(v, segments)
    shared = (
        grad.contiguous(), q.contiguous(), k, v, log_totals.contiguous(), log_totals.new_empty(tokens, heads),
        segments, prefixes.contiguous(), size**-0.5, count, k.stride(0), v.stride(0),
    )  # fmt: skip
    shape = (heads, heads // kv_heads, size, padded(size))
    tuning = tuning_for(q, size)
    tile = tuning.query_gradient
    _query_gradient[(most_blocks(tokens * heads // kv_heads, count, tile.rows) * kv_heads,)](
        *shared, out.contiguous(), dq, *shape, tile.rows, tile.columns, first, step, **tuning.options(tile)
    )
    tile = tuning.key_gradient
    _key_gradient[(most_blocks(len(k), count, tile.rows) * kv_heads,)](
        *shared, dk, dv, *shape, tile.rows, tile.columns, first, step, **tuning.options(tile)
    )
    return dq, dk, dv
