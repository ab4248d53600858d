"""RMS norm and RoPE over rows, alone or one after the other: `rms_norm` and `norm_rope`, forward and backward."""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.reduce import neighbour_sum
from plait.kernels.gpu.rows import contiguous, dense_rows, load_rows, store_rows
from plait.kernels.gpu.tuning import tuning_for
from plait.kernels.kernel import opaque

# The backward pass has this many programs, each with its own partial sum of the weight's gradient.
_PARTIALS = 1056


@triton.jit
def _inverse_rms(x, eps, SIZE: tl.constexpr):
    return tl.rsqrt(neighbour_sum(x * x) / SIZE + eps)[:, None]


@triton.jit
def _rotation(cos, sin, token, inside, SIZE: tl.constexpr):
    """(c, s, partner), such that RoPE is `x * c + x[:, partner] * s`."""
    column = tl.arange(0, inside.shape[1])[None, :]
    angle = token[:, None] * (SIZE // 2) + column % (SIZE // 2)
    sine = tl.load(sin + angle, inside, 0.0) * tl.where(column < SIZE // 2, -1.0, 1.0)
    return tl.load(cos + angle, inside, 0.0), sine, (column + SIZE // 2) % SIZE


@triton.jit
def norm_rope_rows(rows, token, real, weight, eps, cos, sin, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """`load_rows`, normalised if there is a `weight`, then rotated if there is a `cos`, and rounded after each."""
    dtype: tl.constexpr = rows.dtype.element_ty
    column = tl.arange(0, WIDTH)[None, :]
    x = load_rows(rows, real, SIZE, WIDTH)
    if weight is not None:
        scale = _inverse_rms(x.to(tl.float32), eps, SIZE)
        x = (x * scale * tl.load(weight + column, column < SIZE, 0.0)).to(dtype)
    if cos is not None:
        inside = real[:, None] & (column < SIZE)
        c, s, partner = _rotation(cos, sin, token, inside, SIZE)
        other = tl.load(rows[:, None] + partner, inside, 0.0)
        if weight is not None:
            other = (other * scale * tl.load(weight + partner)).to(dtype)
        x = (x.to(tl.float32) * c + other.to(tl.float32) * s).to(dtype)
    return tl.where(real[:, None] & (column < SIZE), x, 0.0)


@triton.jit(do_not_specialize=["count"])
def _forward(
    x, weight, eps, cos, sin, out, count, stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, real = row // HEADS, row < count
    result = norm_rope_rows(x + token * stride + row % HEADS * SIZE, token, real, weight, eps, cos, sin, SIZE, WIDTH)
    store_rows(out + row * SIZE, result, real, SIZE)


@triton.jit(do_not_specialize=["count"])
def _backward(
    grad, x, weight, eps, cos, sin, dx, partials, count, stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, WIDTH)[None, :]
    dweight = tl.full((ROWS, WIDTH), 0, tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        token, real = row // HEADS, row < count
        g = load_rows(grad + row * SIZE, real, SIZE, WIDTH).to(tl.float32)
        # A row without a gradient may be padding that holds NaN, and 0 × NaN would spoil the weight's sum.
        live = tl.max((g != 0).to(tl.int32), 1) > 0
        if cos is not None:
            inside = live[:, None] & (column < SIZE)
            c, s, partner = _rotation(cos, sin, token, inside, SIZE)
            g = g * c - tl.load(grad + row[:, None] * SIZE + partner, inside, 0.0) * s
        if weight is not None:
            unit = load_rows(x + token * stride + row % HEADS * SIZE, live, SIZE, WIDTH).to(tl.float32)
            scale = tl.where(live[:, None], _inverse_rms(unit, eps, SIZE), 0.0)
            unit *= scale
            dweight += g * unit
            g *= tl.load(weight + column, column < SIZE, 0.0)
            g = (g - unit * (neighbour_sum(g * unit) / SIZE)[:, None]) * scale
        store_rows(dx + row * SIZE, g, real, SIZE)
    tl.store(partials + tl.program_id(0) * SIZE + column, tl.sum(dweight, 0)[None, :], column < SIZE)


def _empty_gradients(grad: Tensor, x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[-1], dtype=torch.float32)


@opaque(_empty_gradients)
def gpu_norm_rope_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, cos: Tensor | None, sin: Tensor | None
) -> tuple[Tensor, Tensor]:
    x, (tokens, heads, size) = dense_rows(x), x.shape
    tuning = tuning_for(x)
    tile = tuning.rowwise(size)
    programs = min(_PARTIALS, triton.cdiv(tokens * heads, tile.rows))
    dx, partials = x.new_empty(x.shape), x.new_empty(programs, size, dtype=torch.float32)
    _backward[(programs,)](
        grad.contiguous(), x, contiguous(weight), eps, contiguous(cos), contiguous(sin), dx, partials,
        tokens * heads, x.stride(0), heads, size, tile.rows, tile.columns, **tuning.options(tile),
    )  # fmt: skip
    return dx, partials.sum(0)


def norm_rope_gradients(
    grads: Sequence[Tensor], _: object, x: Tensor, weight: Tensor | None, eps: float, *angles: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    dx, dweight = gpu_norm_rope_backward(grads[0], x, weight, eps, *angles)
    return dx, None if weight is None else dweight.to(weight.dtype)


@opaque(lambda x, *_: x.new_empty(x.shape), norm_rope_gradients)
def gpu_norm_rope(x: Tensor, weight: Tensor | None, eps: float, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    """`norm_rope_rows` on each head of x [tokens, heads, size]."""
    x, (tokens, heads, size) = dense_rows(x), x.shape
    tuning = tuning_for(x)
    tile = tuning.rowwise(size)
    out = x.new_empty(x.shape)
    _forward[(triton.cdiv(tokens * heads, tile.rows),)](
        x, contiguous(weight), eps, contiguous(cos), contiguous(sin), out,
        tokens * heads, x.stride(0), heads, size, tile.rows, tile.columns, **tuning.options(tile),
    )  # fmt: skip
    return out


def triton_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return gpu_norm_rope(x.reshape(-1, 1, x.shape[-1]), weight, eps, None, None).view(x.shape)


def triton_norm_rope(x: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    return gpu_norm_rope(x, weight, eps, cos, sin)
