"""Carries plain PyTorch's batched tensors into the packed layout and back. Only passes put these in a graph."""

import torch
from torch import Tensor

from plait.ops.attend import attention
from plait.ops.dense import widen
from plait.ops.library import op


def rotate_by_tables(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = widen(x).chunk(2, -1)
    return (widen(x) * cos[:, None] + torch.cat([-b, a], -1) * sin[:, None]).to(x.dtype)


@op
def table_rope_attention(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, segments: Tensor, prefixes: Tensor
) -> Tensor:
    """`attention` after RoPE by tables [tokens, head size], whose two halves may differ and which may be learned."""
    return attention(rotate_by_tables(q, cos, sin), rotate_by_tables(k, cos, sin), v, segments, prefixes)


def pack_heads(x: Tensor, order: list[int], interleaved: bool) -> Tensor:
    """[tokens, heads, size], from an `x` that `order` permutes to [..., length, heads, size].

    Interleaved pairs become halves. Queries and keys are reordered alike, which keeps their products.
    """
    x = x.permute(order).flatten(0, -3)
    return torch.cat([x[..., ::2], x[..., 1::2]], -1) if interleaved else x


def pack_table(table: Tensor, x: Tensor, order: list[int], interleaved: bool, width: int, imaginary: bool) -> Tensor:
    """The first `width` columns, as [tokens, width], of a table that broadcasts against `x` and has one head."""
    if table.is_complex():
        table = table.imag if imaginary else table.real
    packed = pack_heads(table.expand(*x.shape[:-1], -1), order, interleaved and table.shape[-1] == x.shape[-1])
    return widen(packed[:, 0, :width])


def whole_sequences(x: Tensor, order: list[int]) -> tuple[Tensor, Tensor]:
    """The segments and prefixes of `pack_heads(x, order)`: a segment for each sequence."""
    x = x.permute(order)
    rows = torch.arange(x.shape[:-3].numel(), dtype=torch.int32, device=x.device)
    return torch.stack([rows * x.shape[-3], rows * 0 + x.shape[-3], rows * 0], 1), rows * 0


def unpack_heads(out: Tensor, x: Tensor, order: list[int], in_memory: list[int]) -> Tensor:
    """`out` as [..., heads, length, size]. Later views may rely on its axes lying in the order `in_memory`."""
    out = out.reshape(x.permute(order).shape).transpose(-3, -2)
    return out.permute(in_memory).contiguous().permute([in_memory.index(axis) for axis in range(out.ndim)])


def pack_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def per_row(temperature: Tensor | float, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """A temperature that broadcasts against targets [..., 1], as [rows, 1] in float32 or a wider `dtype`."""
    return pack_rows(widen(torch.ones_like(targets, dtype=dtype)) * temperature).contiguous()


def unpack_rows(out: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """`out`, which is [rows, 1] or [rows], with the leading axes of targets [..., 1]."""
    return out.reshape((*targets.shape[:-1], *out.shape[1:])).to(dtype)
