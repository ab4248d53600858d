"""Attention in decode, where a segment is a token. Neighbours that name the same pages read them once.

A program takes a bundle of neighbouring segments, whose queries share a tile, and goes through them one by one. A
tile of keys serves its segment and all the following ones that have it in common. Each query thus meets its tiles in
order, and others' tiles are masked, so the bits are those of a pass of its own.
"""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.norm import norm_rope_rows
from plait.kernels.gpu.rows import store_rows
from plait.kernels.gpu.softmax import absorb_rows, empty_state
from plait.kernels.gpu.tuning import padded, tuning_for


@triton.jit
def _common_keys(table, table_stride, segment, keys, PAGE: tl.constexpr, KEYS: tl.constexpr):
    """How many of their first `keys` the segments have in common with the one before, in whole tiles."""
    common = keys
    for first in range(0, tl.max(keys), 128 * PAGE):
        position = first + tl.arange(0, 128)[None, :] * PAGE
        place, wanted = table + segment[:, None] * table_stride + position // PAGE, position < keys[:, None]
        differs = tl.load(place, wanted, 0) != tl.load(place - table_stride, wanted, 0)
        common = tl.min(tl.where(differs, tl.minimum(position, common[:, None]), common[:, None]), 1)
    return common // KEYS * KEYS


@triton.jit(do_not_specialize=["count", "bundle", "table_stride"], do_not_specialize_on_alignment=["segments", "table"])
def _decode(
    q, k, v, q_weight, eps, cos, sin, segments, table, out, scale, count, bundle, table_stride,
    q_stride, k_stride, v_stride, PAGE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    # The heads of a page lie side by side, so the grid has them side by side too.
    kv_head, first = tl.program_id(0), tl.program_id(1) * bundle
    member, head = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    members, segment = tl.minimum(bundle, count - first), first + member
    own, follows = segments + 3 * segment, (member > 0) & (member < members)
    start, length = tl.load(own, member < members, 0), tl.load(own + 1, member < members, 0)
    offset = tl.load(own + 2, member < members, 0)
    both = (length == 1) & (tl.load(own - 2, follows, 0) == 1)
    keys = tl.where(both, tl.minimum(offset, tl.load(own - 1, follows, 0)) + 1, 0)
    common = _common_keys(table, table_stride, segment, keys, PAGE, KEYS)
    cache = k + kv_head * SIZE, v + kv_head * SIZE, k_stride, v_stride

    for turn in range(tl.max(length)):  # once, unless a segment has more tokens after all
        token, real = (start + turn).to(tl.int64), turn < length
        queries = norm_rope_rows(q + token * q_stride + head * SIZE, token, real, q_weight, eps, cos, sin, SIZE, WIDTH)
        state = empty_state(ROWS, WIDTH)
        if ACROSS:
            state = state[0], state[1], tl.trans(state[2])
        for reader in range(members):
            here = member == reader
            begin, end = tl.max(tl.where(here, common, 0)), tl.max(tl.where(here & real, offset + turn + 1, 0))
            between = (member[None, :] > reader) & (member[None, :] <= member[:, None])
            seen = tl.where(real & (member >= reader), tl.min(tl.where(between, common[None, :], end), 1), 0)
            pages = table + (first + reader).to(tl.int64) * table_stride
            state = absorb_rows(
                state, queries, seen - 1, cache, pages, tl.multiple_of(begin, KEYS), end, end, scale,
                PAGE, SIZE, KEYS, None, ACROSS,
            )  # fmt: skip
        mixed = tl.trans(state[2]) if ACROSS else state[2]
        store_rows(out + (token * HEADS + head) * SIZE, mixed / tl.where(real, state[1], 1.0)[:, None], real, SIZE)


def attend(
    q: Tensor, k: Tensor, v: Tensor, rotation: tuple[object, ...], segments: Tensor, table: Tensor, page: int,
    scale: float, out: Tensor,
) -> None:  # fmt: skip
    """Write to `out`, for any segments. It is fast if none is longer than a token."""
    (_, heads, size), kv_heads, count, tuning = q.shape, k.shape[1], len(segments), tuning_for(q, q.shape[2])
    group, tile = heads // kv_heads, tuning.decode
    bundle = max(min(round(count * kv_heads / (tuning.bundles * tuning.cores)), tile.rows // group), 1)
    _decode[kv_heads, triton.cdiv(count, bundle)](
        q, k, v, *rotation, segments, table, out, scale, count, bundle, table.stride(0),
        q.stride(0), k.stride(0), v.stride(0), page, heads, group, size, padded(size), tile.rows, tile.columns,
        tuning.transposed, **tuning.options(tile),
    )  # fmt: skip
