"""Attention in decode, where a segment is a token. Neighbours that name the same pages read them together.

One kernel takes each run of such neighbours through their common whole tiles, and stores the softmax's state.
Another carries that state on through each sequence's own tiles, so the bits are those of a single pass.
"""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.norm import norm_rope_rows
from plait.kernels.gpu.rows import store_rows
from plait.kernels.gpu.segments import locate_queries, read_segment
from plait.kernels.gpu.softmax import absorb_rows, empty_state
from plait.kernels.gpu.tuning import padded, tuning_for

_RUNS = 4  # programs among which the runs in one block of segments are shared


@triton.jit(do_not_specialize=["width", "table_stride"], do_not_specialize_on_alignment=["segments", "table"])
def _compare(segments, table, common, width, table_stride, PAGE: tl.constexpr, KEYS: tl.constexpr):
    """How many keys, in whole tiles, a segment of one token has in common with such a one before it."""
    segment = tl.program_id(0)
    before = tl.maximum(segment - 1, 0)
    _, length, offset = read_segment(segments, segment)
    _, other_length, other_offset = read_segment(segments, before)
    keys = tl.where((length == 1) & (other_length == 1), tl.minimum(offset, other_offset), 0)
    for first in range(0, width, 512):
        page = first + tl.arange(0, 512)
        own = tl.load(table + segment * table_stride + page, page < width, 0)
        other = tl.load(table + before * table_stride + page, page < width, 0)
        keys = tl.min(tl.where(own != other, tl.minimum(page * PAGE, keys), keys))
    tl.store(common + segment, keys // KEYS * KEYS)


@triton.jit(do_not_specialize=["count", "table_stride"], do_not_specialize_on_alignment=["segments", "table"])
def _attend_together(
    q, k, v, q_weight, eps, cos, sin, segments, table, done, sums, mixes, scale, table_stride,
    q_stride, k_stride, v_stride, common, count, PAGE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Takes a block of as many segments as fill a tile. `done` gets the number of keys in each segment's state."""
    kv_head, row = tl.program_id(0), tl.arange(0, ROWS)
    segment = tl.program_id(1) * (ROWS // GROUP) + row // GROUP
    real = (row < ROWS // GROUP * GROUP) & (segment < count)
    keys = tl.load(common + segment, real & (row >= GROUP), 0)
    earlier = tl.load(common + segment - 1, real & (row >= 2 * GROUP), 0)
    later = tl.load(common + segment + 1, real & (segment + 1 < count), 0)
    token, head = tl.load(segments + 3 * segment, real, 0).to(tl.int64), kv_head * GROUP + row % GROUP
    # Two prompts that merely begin alike must not make one run, which could share only that beginning.
    follows = 2 * keys > tl.maximum(earlier, later)
    run = tl.cumsum((real & ~follows & (row % GROUP == 0)).to(tl.int32), 0) - 1
    cache = k + kv_head * SIZE, v + kv_head * SIZE, k_stride, v_stride
    for index in range(tl.program_id(2), tl.max(run) + 1, tl.num_programs(2)):
        member = real & (run == index)
        extent = tl.min(tl.where(member & follows, keys, 2**30)) % 2**30
        tl.store(done + segment * HEADS + head, extent, member)
        if extent > 0:
            queries = norm_rope_rows(
                q + token * q_stride + head * SIZE, token, member, q_weight, eps, cos, sin, SIZE, WIDTH
            )
            pages = table + tl.max(tl.where(member, segment, 0)).to(tl.int64) * table_stride
            peak, total, mixed = absorb_rows(
                empty_state(ROWS, WIDTH), queries, None, cache, pages, 0, extent, extent, scale, PAGE, SIZE, KEYS
            )
            place = segment * HEADS + head
            tl.store(sums + 2 * place, peak, member)
            tl.store(sums + 2 * place + 1, total, member)
            store_rows(mixes + place * WIDTH, mixed, member, WIDTH)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["segments", "table"])
def _attend_alone(
    q, k, v, q_weight, eps, cos, sin, segments, table, done, sums, mixes, scale, table_stride,
    q_stride, k_stride, v_stride, out, PAGE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Takes one segment. The heads of a page lie side by side, so the grid has them side by side too."""
    kv_head, segment = tl.program_id(0), tl.program_id(1)
    start, length, offset = read_segment(segments, segment)
    cache = k + kv_head * SIZE, v + kv_head * SIZE, k_stride, v_stride
    begin = 0
    if done is not None:
        begin = tl.multiple_of(tl.load(done + segment * HEADS + kv_head * GROUP), KEYS)
    for first in range(0, length * GROUP, ROWS):
        query = first + tl.arange(0, ROWS)
        token, head, real = locate_queries(query, start, length, kv_head, GROUP)
        queries = norm_rope_rows(q + token * q_stride + head * SIZE, token, real, q_weight, eps, cos, sin, SIZE, WIDTH)
        state = empty_state(ROWS, WIDTH)
        if done is not None:
            place, stored = segment * HEADS + head, real & (begin > 0)
            state = (
                tl.load(sums + 2 * place, stored, float("-inf")),
                tl.load(sums + 2 * place + 1, stored, 0.0),
                tl.load(mixes + place[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], stored[:, None], 0.0),
            )
        pages, end = table + segment.to(tl.int64) * table_stride, offset + length
        _, total, mixed = absorb_rows(
            state, queries, offset + query // GROUP, cache, pages, begin, end, end, scale, PAGE, SIZE, KEYS
        )
        store_rows(out + (token * HEADS + head) * SIZE, mixed / total[:, None], real, SIZE)


def attend(
    q: Tensor, k: Tensor, v: Tensor, rotation: tuple[object, ...], segments: Tensor, table: Tensor, page: int,
    scale: float, out: Tensor,
) -> None:  # fmt: skip
    """Write to `out`, for any segments. It is fast if none is longer than a few tokens."""
    (_, heads, size), kv_heads, (count, width) = q.shape, k.shape[1], table.shape
    group, tuning = heads // kv_heads, tuning_for(q, size)
    tile, shape = tuning.shared, (page, heads, group, size, padded(size))
    together = width * page >= tuning.long_keys and 2 * group <= tile.rows
    state: list[Tensor | None] = [None] * 3
    if together:
        state = [segments.new_empty(count, heads)]
        state += [q.new_empty(count, heads, last, dtype=torch.float32) for last in (2, padded(size))]
    shared = q, k, v, *rotation, segments, table, *state, scale, table.stride(0), q.stride(0), k.stride(0), v.stride(0)
    if together:
        common = segments.new_empty(count)
        _compare[(count,)](
            segments, table, common, width, table.stride(0), page, tile.columns, **tuning.options(tuning.rowwise(512))
        )
        _attend_together[kv_heads, triton.cdiv(count, tile.rows // group), _RUNS](
            *shared, common, count, *shape, tile.rows, tile.columns, **tuning.options(tile)
        )
    tile = tuning.decode
    _attend_alone[kv_heads, count](*shared, out, *shape, tile.rows, tile.columns, **tuning.options(tile))
