"""Matrix products whose rows do not depend on the batch: `linear`, forward and backward."""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.reduce import dot
from plait.kernels.gpu.tuning import tuning_for
from plait.kernels.kernel import opaque


@triton.jit
def locate_tile(m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's tile of a result [m, n]. Bands of 8 tiles go column by column, to share operands in L2."""
    per_band = 8 * tl.cdiv(n, COLUMNS)
    top, within = tl.program_id(0) // per_band * 8, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(m, ROWS) - top, 8)
    return top + within % height, within // height


@triton.jit
def product(a_rows, b_columns, a_stride, b_stride, size, DEPTH: tl.constexpr, RAGGED: tl.constexpr):
    """The float32 products of `size` elements from the pointers a_rows [rows] and b_columns [columns], in K's order."""
    k = tl.arange(0, DEPTH)
    a = a_rows[:, None] + k[None, :].to(tl.int64) * a_stride
    b = b_columns[None, :] + k[:, None].to(tl.int64) * b_stride
    total = tl.full((a.shape[0], b.shape[1]), 0, tl.float32)
    for done in range(0, size, DEPTH):
        if RAGGED:
            left, right = tl.load(a, k[None, :] < size - done, 0.0), tl.load(b, k[:, None] < size - done, 0.0)
        else:
            left, right = tl.load(a), tl.load(b)
        total = dot(left, right, total)
        a += DEPTH * tl.cast(a_stride, tl.int64)
        b += DEPTH * tl.cast(b_stride, tl.int64)
    return total


@triton.jit(do_not_specialize=["m", "k", "part"])
def _matmul(
    a, b, addend, out, m, n, k, part, a_m, a_k, b_k, b_n, addend_m, addend_n,
    LEAVES: tl.constexpr, M_UNIT: tl.constexpr, K_UNIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # These change no value: they show the compiler the multiples that wide loads need.
    m, k, part = m // M_UNIT * M_UNIT, k // K_UNIT * K_UNIT, part // K_UNIT * K_UNIT
    down, across = locate_tile(m, n, ROWS, COLUMNS)
    row, column = down * ROWS + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)
    # Past the edge, wrapping around is cheaper than a mask.
    a_rows, b_columns = a + (row % m).to(tl.int64) * a_m, b + (column % n).to(tl.int64) * b_n

    # `pairwise` as a binary counter: each of these holds a finished subtree of 1, 2 or 4 leaves.
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    one, two, four = total, total, total
    for leaf in range(LEAVES):
        first = tl.cast(leaf, tl.int64) * part
        size = tl.minimum(part, k - leaf * part)
        total = product(a_rows + first * a_k, b_columns + first * b_k, a_k, b_k, size, DEPTH, K_UNIT != DEPTH)
        last = leaf == LEAVES - 1
        if LEAVES > 1:
            if leaf % 2 == 1:
                total += one
            one = total
        if LEAVES > 2:
            if (leaf % 4 == 3) | (last & (leaf % 4 == 2)):
                total += two
            if leaf % 4 == 1:
                two = total
        if LEAVES > 4 and leaf == 3:
            four = total
    if LEAVES > 4:
        total += four

    inside = (row < m)[:, None] & (column < n)[None, :]
    row = row[:, None].to(tl.int64)
    if addend is not None:
        total += tl.load(addend + row * addend_m + column[None, :] * addend_n, inside).to(tl.float32)
    tl.store(out + row * n + column[None, :], total, inside)


def matmul(a: Tensor, b: Tensor, addend: Tensor | None, out: Tensor, leaves: int = 1) -> None:
    """Write `a @ b + addend` to the contiguous `out`, for a [m, k] and b [k, n]. `addend` may be `out` itself."""
    (m, k), n = a.shape, b.shape[1]
    tuning = tuning_for(a)
    # The widest tile leaves no registers for a second one in float32, be it a subtree or the addend.
    crowded = leaves > 1 or (addend is not None and addend.dtype == torch.float32)
    tile = tuning.matmul(m, n, lambda tile: tile.columns <= 128 or not crowded)
    part = triton.cdiv(k, leaves)
    # Only a contiguous axis gains from a known multiple. The token axis is never one, so its size compiles nothing.
    m_unit = math.gcd(m, 16) if a.stride(0) == 1 else 1
    k_unit = math.gcd(k, part, tuning.depth) if 1 in (a.stride(1), b.stride(0)) else 1
    _matmul[(triton.cdiv(m, tile.rows) * triton.cdiv(n, tile.columns),)](
        a, b, addend, out, m, n, k, part, *a.stride(), *b.stride(),
        *((0, 0) if addend is None else addend.expand(m, n).stride()),
        leaves, m_unit, k_unit, tile.rows, tile.columns, tuning.depth, **tuning.options(tile),
    )  # fmt: skip


def _empty(x: Tensor, weight: Tensor, bias: Tensor | None, leaves: int, wide: bool = False) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32 if wide else x.dtype)


def _gradients(
    grads: Sequence[Tensor], _: object, x: Tensor, weight: Tensor, bias: Tensor | None, *options: object
) -> tuple[Tensor | None, ...]:
    grad = grads[0].to(x.dtype).contiguous()
    dbias = None if bias is None else grad.float().sum(0).to(bias.dtype)
    return gpu_linear(grad, weight.T, None, 1), gpu_linear(grad.T, x.T, None, 1), dbias


@opaque(_empty, _gradients)
def gpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None, leaves: int, wide: bool = False) -> Tensor:
    out = _empty(x, weight, bias, leaves, wide)
    matmul(x, weight.T, bias, out, leaves)
    return out


def triton_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, leaves: int = 1) -> Tensor:
    return gpu_linear(x.reshape(-1, x.shape[-1]), weight, bias, leaves).view(*x.shape[:-1], weight.shape[0])


def triton_linear_terms(x: Tensor, weight: Tensor, leaves: int, terms: int) -> Tensor:
    parts = zip(x.reshape(-1, x.shape[-1]).chunk(terms, 1), weight.chunk(terms, 1), strict=True)
    sums = [gpu_linear(a, b, None, leaves, True) for a, b in parts]
    return (sums[0] if terms == 1 else torch.cat(sums, 1)).view(*x.shape[:-1], terms * weight.shape[0])
