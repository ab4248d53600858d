"""Causal attention over the two token layouts. Queries are [tokens, heads, head size].

Query head h reads KV head `h // (heads / kv heads)`, and scores are scaled by `1 / sqrt(head size)`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.ops.dense import widen
from plait.ops.library import TYPES_ONLY, op


def _locate(tokens: int, segments: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's segment and position; the position of padding is -1."""
    start, length, offset = segments[:, 0], segments[:, 1], segments[:, 2]
    row = torch.arange(tokens, device=segments.device)[:, None]
    inside = (row >= start) & (row < start + length)
    return inside.long().argmax(-1), (inside * (row - start + offset + 1)).sum(-1) - 1


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, pattern: str) -> Tensor:
    """Softmax attention under visible [tokens, keys]; `pattern` gives the axes of k and v."""
    real = visible.any(-1)[:, None, None]
    grouped = widen(q.where(real, 0)).unflatten(1, (k.shape[-2], -1))
    scores = torch.einsum(f"thgd,{pattern}->thgs", grouped, widen(k)) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(~visible[:, None, None], torch.finfo(scores.dtype).min).softmax(-1)
    return torch.einsum(f"thgs,{pattern}->thgd", weights, widen(v)).flatten(1, 2).where(real, 0).to(q.dtype)


def _typed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention's type and its conditions on sizes. On symbolic sizes, the reference itself takes most of a second."""
    return (q.unflatten(1, (k.shape[1], -1)) + (k + v)[:, :, None]).flatten(1, 2).to(q.dtype).contiguous()


@op
def attention(q: Tensor, k: Tensor, v: Tensor, segments: Tensor, prefixes: Tensor) -> Tensor:
    """Each token attends to its segment's prefix, and to its segment up to itself. See `Packed`."""
    if TYPES_ONLY.get():
        return _typed(q, k, v)
    segment, position = _locate(q.shape[0], segments)
    start, offset, prefix = segments[segment, 0, None], segments[segment, 2, None], prefixes[segment, None]
    row = torch.arange(q.shape[0], device=q.device)
    visible = ((row >= prefix) & (row < prefix + offset)) | ((row >= start) & (row <= row[:, None]))
    real = (position >= 0)[:, None, None]
    return _attend(q, k.where(real, 0), v.where(real, 0), visible & real[:, 0], "shd")


@op
def paged_attention(q: Tensor, keys: Tensor, values: Tensor, segments: Tensor, pages: Tensor) -> Tensor:
    """Each token attends to its sequence up to itself, in a cache that already holds it. See `Paged` and `Cache`."""
    if TYPES_ONLY.get():
        return _typed(q, keys[0, :1], values[0, :1])
    segment, position = _locate(q.shape[0], segments)
    k, v = (cache[pages[segment].long()].flatten(1, 2) for cache in (keys, values))
    visible = torch.arange(k.shape[1], device=q.device) <= position[:, None]
    written = visible[:, :, None, None]
    return _attend(q, k.where(written, 0), v.where(written, 0), visible, "tshd")


def from_dealt(x: Tensor, step: int) -> Tensor:
    """A tensor that has x's rows wherever they were dealt from, to one of `step` ranks."""
    return x.repeat_interleave(step, 0)


def to_dealt(x: Tensor, rows: int, first: int, step: int) -> Tensor:
    """`rows` rows of x [tokens, heads, head size]: `first`, `first + step`, ..., and zeros past its end."""
    return F.pad(x, (0, 0, 0, 0, 0, rows * step - x.shape[0]))[first::step]


def store(cache: Tensor, slots: Tensor, new: Tensor) -> Tensor:
    """`cache` with new [tokens, kv heads, head size] at `slots`. It is written in place if it is donated."""
    return cache.index_put((slots // cache.shape[1], slots % cache.shape[1]), new)
