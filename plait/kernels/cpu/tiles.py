"""Plans attention as equal small matmuls, each of a few queries with one tile of keys.

A tile is `TILE` keys at fixed positions of a sequence. Queries that read the same tile share a matmul, whichever
sequence they belong to, so a group reads its prompt together. One plan serves every layer.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TILE = 64
QUERIES = (1, 8, 32, 64)  # how many tokens a matmul may take
PAIRS = 1 << 15  # (token, tile, head) triples computed at once, so that their results stay in the cache
CACHED = 1 << 14  # rows of queries and keys in one batch of matmuls, so that it stays in the processor's cache

Array = NDArray[np.int64]
Slots = Callable[[Array, Array], Array]  # from segment and position to the row that holds the key


class Matmuls(NamedTuple):
    """A batch of [items × kv heads] matmuls. Indices count rows of q, k and v flattened to [tokens × heads, size]."""

    queries: Tensor  # [items, kv heads, rows]
    keys: Tensor  # [items, kv heads, TILE]
    future: Tensor  # [masked, 1, rows, TILE], for the first items: the others hold no key that is in a query's future


class Chunk(NamedTuple):
    """The work for some tokens. Its result rows are those of all its `matmuls`, one after the other."""

    tokens: Tensor
    matmuls: list[Matmuls]
    parts: Tensor  # result rows, by token, then head, then tile
    owners: Tensor  # for each of `parts`, its index in [tokens × heads]
    offsets: Tensor  # for each of [tokens × heads], where its parts start


def _rows(tokens: int, group: int) -> int:
    return -(-tokens * group // 4) * 4  # the BLAS has other kernels for what is left over from blocks of four


@functools.cache
def _invariant_queries(group: int, size: int, threads: int) -> tuple[int, ...]:
    """`QUERIES` if a row's bits are the same in all of them on this machine; else one size, so that all are alike."""
    generator = torch.Generator().manual_seed(0)
    most = _rows(max(QUERIES), group)
    q, k, p = (torch.rand(8, *shape, generator=generator) for shape in ((most, size), (TILE, size), (most, TILE)))
    invariant = all(
        torch.equal(a[:items, -rows:].contiguous() @ b[:items], (a @ b)[:items, -rows:])
        for a, b in ((q, k.mT), (p, k))
        for rows in (_rows(tokens, group) for tokens in QUERIES)
        for items in (2, 3, 8)
    )
    return QUERIES if invariant else (16,)


def plan(segments: Array, slots: Slots, first: int, step: int, heads: int, kv_heads: int, size: int) -> list[Chunk]:
    """For the queries of the tokens `first`, `first + step`, ..."""
    start, length, offset = segments.T
    segment = np.repeat(np.arange(len(segments)), length)
    within = _count_within(length)
    token, position = start[segment] + within, offset[segment] + within
    own = token % step == first
    token, segment, position = token[own] // step, segment[own], position[own]
    sizes = _invariant_queries(heads // kv_heads, size, torch.get_num_threads())
    return [
        _chunk(token[part], segment[part], position[part], slots, offset + length - 1, heads, kv_heads, sizes)
        for part in _split((position // TILE + 1) * heads)
    ]


def _count_within(counts: Array) -> Array:
    """0 to count - 1, for each of `counts` in turn."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def _split(costs: Array) -> Iterator[slice]:
    """Only where the widest matmuls are full."""
    before = (np.cumsum(costs) - costs)[:: max(QUERIES)]
    edges = [*np.unique(before // PAIRS, return_index=True)[1] * max(QUERIES), len(costs)]
    return map(slice, edges[:-1], edges[1:])


def _chunk(
    token: Array,
    segment: Array,
    position: Array,
    slots: Slots,
    last: Array,
    heads: int,
    kv_heads: int,
    sizes: tuple[int, ...],
) -> Chunk:
    group = heads // kv_heads
    tiles = position // TILE + 1
    query, first = np.repeat(np.arange(len(token)), tiles), _count_within(tiles) * TILE  # an entry for each pair
    reader = segment[query]

    # Sequences share only prefixes, so the row of its last key names a tile.
    name = slots(reader, np.minimum(first + TILE - 1, last[reader]))
    order = np.argsort(name, kind="stable")
    _, begins, counts = np.unique(name[order], return_index=True, return_counts=True)
    width = np.array(sizes)[np.searchsorted(sizes, counts).clip(max=len(sizes) - 1)]

    matmuls, done = [], 0
    result = np.empty((len(query), heads), np.int64)
    head = np.arange(heads)
    for tokens in np.unique(width).tolist():
        chosen = width == tokens
        items = -(-counts[chosen] // tokens)
        begin = np.repeat(begins[chosen], items) + _count_within(items) * tokens
        end = np.repeat(begins[chosen] + counts[chosen], items)
        if len(begin) * kv_heads == 1:  # PyTorch would hand a batch of one to another routine
            begin, end = begin.repeat(2), end.repeat(2)
        pairs = order[np.minimum(begin[:, None] + np.arange(tokens), end[:, None] - 1)]  # padded by repeating
        visible = position[query[pairs]] - first[pairs]  # the last place in the tile that each query may read
        masked = (visible < TILE - 1).any(1)
        by_mask = np.argsort(~masked, kind="stable")
        pairs, visible = pairs[by_mask], visible[by_mask]

        rows = _rows(tokens, group)
        place, member = np.divmod(np.arange(rows).clip(max=tokens * group - 1), group)
        kv_head = np.arange(kv_heads)[:, None]
        owner = reader[pairs[:, :1]]
        keys = slots(owner, np.minimum(first[pairs[:, :1]] + np.arange(TILE), last[owner]))
        future = np.arange(TILE) > visible[: masked.sum(), None, place, None]
        queries = token[query[pairs]][:, None, place] * heads + kv_head * group + member
        keys = keys[:, None] * kv_heads + kv_head
        batches = max(len(pairs) // max(CACHED // (kv_heads * (rows + TILE)), 2), 1)
        for part in itertools.pairwise(np.arange(batches + 1) * len(pairs) // batches):
            matmuls.append(Matmuls(*(torch.from_numpy(x[slice(*part)]).contiguous() for x in (queries, keys, future))))

        item = np.arange(len(pairs))[:, None, None]
        result[pairs] = (
            done + (item * kv_heads + head // group) * rows + np.arange(tokens)[:, None] * group + head % group
        )
        done += len(pairs) * kv_heads * rows

    lengths = np.repeat(tiles, heads)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    parts = result[(np.cumsum(tiles) - tiles)[owners // heads] + _count_within(lengths), owners % heads]
    return Chunk(
        torch.from_numpy(token), matmuls, *map(torch.from_numpy, (parts, owners, np.cumsum(lengths) - lengths))
    )
