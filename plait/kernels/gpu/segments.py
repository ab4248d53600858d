"""How attention's programs find their queries and keys, from segments that only the device reads.

The query heads of one KV head share a tile. Within a segment, query `i` is token `i // GROUP`, head `i % GROUP`.
A rank may have only the queries of the tokens `FIRST`, `FIRST + STEP`, ...; it always has all the keys.
"""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.tuning import tuning_for


def most_blocks(items: int, segments: int, block: int) -> int:
    """A grid size that is enough for `find_block`, however the items are spread over the segments."""
    return (items + segments * (block - 1)) // block


@triton.jit
def own_queries(start, length, FIRST: tl.constexpr, STEP: tl.constexpr):
    """Of a segment's queries on this rank: their first row, their number, and the first one's place in the segment."""
    top = (start + STEP - 1 - FIRST) // STEP
    return top, (start + length + STEP - 1 - FIRST) // STEP - top, top * STEP + FIRST - start


@triton.jit
def find_block(
    index, segments, count, PER_TOKEN: tl.constexpr, BLOCK: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr
):
    """Cut each segment's items into blocks. Gives block `index`'s segment, `count` if none, and its first item."""
    segment, before, seen = 0, 0, 0
    for first in range(0, count, 256):
        which = first + tl.arange(0, 256)
        starts, lengths = (
            tl.load(segments + 3 * which, which < count, 0),
            tl.load(segments + 3 * which + 1, which < count, 0),
        )
        blocks = (own_queries(starts, lengths, FIRST, STEP)[1] * PER_TOKEN + BLOCK - 1) // BLOCK
        passed = (seen + tl.cumsum(blocks, 0) <= index) & (which < count)
        segment += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, blocks, 0))
        seen += tl.sum(blocks)
    return segment, (index - before) * BLOCK


@triton.jit
def read_segment(segments, segment):
    """(start, length, offset)."""
    return tl.load(segments + 3 * segment), tl.load(segments + 3 * segment + 1), tl.load(segments + 3 * segment + 2)


@triton.jit
def locate_program(KV_HEADS: tl.constexpr, REVERSED: tl.constexpr):
    """This program's block and KV head. All the heads of a block start together, so the order of blocks holds."""
    index = tl.num_programs(0) - 1 - tl.program_id(0) if REVERSED else tl.program_id(0)
    return index // KV_HEADS, index % KV_HEADS


@triton.jit
def locate_queries(query, start, length, kv_head, GROUP: tl.constexpr):
    """The rows and heads of a segment's queries for one KV head, and which of them exist."""
    return (start + query // GROUP).to(tl.int64), kv_head * GROUP + query % GROUP, query < length * GROUP


@triton.jit
def key_range(first, length, base, GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, STEP: tl.constexpr):
    """For ROWS queries from `first`: where the tiles of keys that all of them see end, and where their keys end.

    The segment has `length` queries here, of which the first is at position `base`.
    """
    last = tl.minimum((first + ROWS - 1) // GROUP, length - 1)
    return (base + first // GROUP * STEP + 1) // KEYS * KEYS, base + last * STEP + 1


@triton.jit
def packed_rows(position, start, offset, prefix):
    """The rows of the packed axis that hold a segment's keys at `position`."""
    return (position + tl.where(position < offset, prefix, start - offset)).to(tl.int64)


@triton.jit(do_not_specialize=["count", "rows"], do_not_specialize_on_alignment=["segments"])
def _clear_gaps(out, segments, count, rows, SIZE: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr):
    """Program i clears the rows between segments i - 1 and i."""
    index = tl.program_id(0)
    start, length = tl.load(segments + 3 * index - 3, index > 0, 0), tl.load(segments + 3 * index - 2, index > 0, 0)
    following = tl.load(segments + 3 * index, index < count, rows * STEP)
    top, gap, _ = own_queries(start + length, following - start - length, FIRST, STEP)
    stop = tl.minimum(top + gap, rows).to(tl.int64) * SIZE
    for first in range(top.to(tl.int64) * SIZE, stop, 2048):
        place = first + tl.arange(0, 2048)
        tl.store(out + place, 0.0, place < stop)


def cleared(like: Tensor, segments: Tensor, first: int = 0, step: int = 1) -> Tensor:
    """A new tensor [tokens, heads, size] with zeros in its padding, for a kernel that writes all other rows."""
    out, tuning = like.new_empty(like.shape), tuning_for(like)
    _clear_gaps[(len(segments) + 1,)](
        out, segments, len(segments), len(out), out.shape[1] * out.shape[2], first, step,
        **tuning.options(tuning.rowwise(2048)),
    )  # fmt: skip
    return out
