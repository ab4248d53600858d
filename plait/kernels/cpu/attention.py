"""Attention whose bits depend only on a token's own keys.

Each tile gives a softmax of its own, and a token's tiles are then added in the order of their positions.
"""

import functools
import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plait.kernels.cpu import tiles
from plait.kernels.cpu.norm import cpu_norm_rope
from plait.kernels.kernel import opaque
from plait.torch_private import flash_attention_backward


def _array(raw: bytes, rows: int) -> tiles.Array:
    return np.frombuffer(raw, np.int32).astype(np.int64).reshape(rows, -1)


def _bytes(table: Tensor) -> bytes:
    return table.int().numpy().tobytes()


@functools.lru_cache(maxsize=1)
def _packed_plan(raw_segments: bytes, raw_prefixes: bytes, count: int, *shape: int) -> list[tiles.Chunk]:
    segments, prefixes = _array(raw_segments, count), _array(raw_prefixes, count)[:, 0]

    def slots(segment: tiles.Array, position: tiles.Array) -> tiles.Array:
        start, offset = segments[segment, 0], segments[segment, 2]
        return position + np.where(position < offset, prefixes[segment], start - offset)

    return tiles.plan(segments, slots, *shape)


@functools.lru_cache(maxsize=1)
def _paged_plan(raw_segments: bytes, raw_pages: bytes, count: int, page: int, *shape: int) -> list[tiles.Chunk]:
    pages = _array(raw_pages, count)
    return tiles.plan(_array(raw_segments, count), lambda s, p: pages[s, p // page] * page + p % page, *shape)


def _run(plan: list[tiles.Chunk], q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's denominator [tokens, heads]. q comes scaled."""
    out, lse = torch.zeros(q.shape), torch.zeros(q.shape[:2])
    heads, size = q.shape[1:]
    q, k, v = (x.reshape(-1, size) for x in (q, k, v))
    for chunk in plan:
        counts = [matmuls.queries.numel() for matmuls in chunk.matmuls]
        values, peaks, shares = torch.empty(sum(counts), size), torch.empty(sum(counts)), torch.empty(sum(counts))
        for matmuls, *results in zip(chunk.matmuls, *(x.split(counts) for x in (values, peaks, shares)), strict=True):
            _attend_tiles(matmuls, q, k, v, *results)

        peaks = peaks[chunk.parts]
        peak = torch.empty(len(chunk.offsets)).scatter_reduce_(0, chunk.owners, peaks, "amax", include_self=False)
        masses = peaks.sub_(peak[chunk.owners]).exp_().div_(shares[chunk.parts])
        # Both of these add a token's parts one after the other.
        total = torch.zeros_like(peak).index_add_(0, chunk.owners, masses)
        summed = F.embedding_bag(chunk.parts, values, chunk.offsets, mode="sum", per_sample_weights=masses)
        out.index_copy_(0, chunk.tokens, summed.div_(total[:, None]).view(-1, heads, size))
        lse.index_copy_(0, chunk.tokens, peak.add_(total.log_()).view(-1, heads))
    return out, lse


def _attend_tiles(
    matmuls: tiles.Matmuls, q: Tensor, k: Tensor, v: Tensor, values: Tensor, peaks: Tensor, shares: Tensor
) -> None:
    """For each query and tile, write its attention, its highest score, and the share of the key that has that score."""

    def gather(x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(0, index.view(-1)).view(-1, index.shape[-1], x.shape[-1])

    scores = torch.bmm(gather(q, matmuls.queries), gather(k, matmuls.keys).mT)
    if masked := len(matmuls.future):
        scores.view(*matmuls.queries.shape, -1)[:masked].masked_fill_(matmuls.future, -torch.inf)
    torch.amax(scores, -1, out=peaks.view(scores.shape[:2]))
    weights = scores.softmax(-1)
    torch.amax(weights, -1, out=shares.view(scores.shape[:2]))
    torch.bmm(weights, gather(v, matmuls.keys), out=values.view(*scores.shape[:2], -1))


def _empty_like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in tensors)


@opaque(lambda grad, out, lse, q, k, v, *_: _empty_like(q, k, v))
def _cpu_attention_backward(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, segments: Tensor, prefixes: Tensor,
    first: int, step: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Given the whole softmax's `lse`, PyTorch's fused backward on some of the keys gives just their share."""
    grads = torch.zeros(q.shape), torch.zeros(k.shape), torch.zeros(v.shape)

    def add(queries: slice, keys: slice, batch: int, causal: bool) -> None:
        def view(x: Tensor, rows: slice) -> Tensor:
            return x[rows].unflatten(0, (batch, -1)).transpose(1, 2)

        if queries.start < queries.stop:
            g, o, l, a = (view(x, queries) for x in (grad, out, lse, q))  # noqa: E741
            parts = _flash_backward(g, a, view(k, keys), view(v, keys), o, l, causal)
            for total, rows, part in zip(grads, (queries, keys, keys), parts, strict=True):
                view(total, rows).add_(part)

    def readers(start: int, stop: int) -> slice:
        return slice(-((first - start) // step), -((first - stop) // step))

    rows = [
        (*segment, prefix) for segment, prefix in zip(segments.tolist(), prefixes.tolist(), strict=True) if segment[1]
    ]
    # Every `step`th key makes a plain causal triangle with the queries that follow the first of them.
    for _, span, count in _adjacent(rows, lambda row: row[1] if step == 1 else row):
        for start in range(span.start, span.start + step):
            add(readers(start, span.stop), slice(start, span.stop, step), count, causal=True)
    for (offset, prefix), span, _ in _adjacent(rows, lambda row: row[2:]):
        if offset:
            add(readers(span.start, span.stop), slice(prefix, prefix + offset), 1, causal=False)
    return grads


def _flash_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """PyTorch gives each thread whole KV heads. Where long ones would leave threads idle, each head gets a copy."""
    (batch, kv_heads, keys, _), group = k.shape, q.shape[1] // k.shape[1]
    if keys < 256 or not batch * kv_heads % torch.get_num_threads():
        return flash_attention_backward(grad, q, k, v, *rest)
    dq, *copies = flash_attention_backward(grad, q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), *rest)
    return dq, *(x.unflatten(1, (kv_heads, group)).sum(2) for x in copies)


def _adjacent(rows: list[tuple[int, ...]], key: Any) -> list[tuple[Any, slice, int]]:
    """Runs of segments with the same key and no gap between them: the key, the tokens, and how many segments."""
    gaps = [
        row[0] - before
        for row, before in zip(rows, itertools.accumulate((r[1] for r in rows), initial=0), strict=False)
    ]
    runs = [
        (shared, [row for row, _ in run])
        for (shared, _), run in itertools.groupby(zip(rows, gaps, strict=True), lambda pair: (key(pair[0]), pair[1]))
    ]
    return [(shared, slice(run[0][0], run[-1][0] + run[-1][1]), len(run)) for shared, run in runs]


def _gradient(grads: Any, outputs: Any, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _cpu_attention_backward(grads[0].contiguous(), *outputs, *args)


@opaque(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:2])), _gradient)
def _cpu_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Tensor, prefixes: Tensor, first: int, step: int
) -> tuple[Tensor, Tensor]:
    plan = _packed_plan(_bytes(segments), _bytes(prefixes), len(segments), first, step, q.shape[1], *k.shape[1:])
    return _run(plan, q, k, v)


@opaque(lambda q, *_: q.new_empty(q.shape))
def _cpu_paged_attention(
    q: Tensor, keys: Tensor, values: Tensor, segments: Tensor, pages: Tensor, first: int, step: int
) -> Tensor:
    page, *shape = keys.shape[1:]
    plan = _paged_plan(_bytes(segments), _bytes(pages), len(segments), page, first, step, q.shape[1], *shape)
    return _run(plan, q, keys, values)[0]


@opaque(lambda segments, tokens: segments.new_empty(tokens, 1, dtype=torch.bool))
def _real_tokens(segments: Tensor, tokens: int) -> Tensor:
    real = np.zeros((tokens, 1), bool)
    for start, length, _ in segments.tolist():
        real[start : start + length] = True
    return torch.tensor(real)


def cpu_rope_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    segments: Tensor,
    prefixes: Tensor,
) -> Tensor:
    real = _real_tokens(segments, q.shape[0])  # so that NaN in padding reaches no weight's gradient
    q, k, cos, sin = q.where(real[:, None], 0), k.where(real[:, None], 0), cos.where(real, 0), sin.where(real, 0)
    q, k = _query(q, q_weight, eps, cos, sin), cpu_norm_rope(k, k_weight, eps, cos, sin)
    return _cpu_attention(q, k, v, segments, prefixes, 0, 1)[0]


def cpu_dealt_rope_attention(
    q: Tensor, k: Tensor, v: Tensor, q_weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor,
    segments: Tensor, prefixes: Tensor, first: int, step: int,
) -> Tensor:  # fmt: skip
    return _cpu_attention(_query(q, q_weight, eps, cos, sin), k, v, segments, prefixes, first, step)[0]


def cpu_paged_rope_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    q_weight: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    segments: Tensor,
    pages: Tensor,
    first: int = 0,
    step: int = 1,
) -> Tensor:
    return _cpu_paged_attention(_query(q, q_weight, eps, cos, sin), keys, values, segments, pages, first, step)


def _query(q: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    return cpu_norm_rope(q, weight, eps, cos, sin) * q.shape[-1] ** -0.5
