"""Matrix products whose rows do not depend on the batch: `linear` and its kin. Their gradients are the vendor's."""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.operands import aligned, load_tile, locate_tile, operand
from plait.kernels.gpu.reduce import dot
from plait.kernels.gpu.rows import contiguous
from plait.kernels.gpu.tuning import tuning_for
from plait.kernels.kernel import opaque

FLAT = 4


@triton.jit
def subtree(
    x, weight, top, left, m, n, x_stride, weight_stride, first,
    LEAVES: tl.constexpr, PART: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    FLAT: tl.constexpr = 4,
):  # fmt: skip
    """A tile of `x @ weight.T` in float32, over LEAVES leaves of PART elements from `first` on, added `pairwise`."""
    if LEAVES > FLAT:
        HALF: tl.constexpr = 4 if LEAVES > 4 else LEAVES // 2
        total = subtree(
            x, weight, top, left, m, n, x_stride, weight_stride, first, HALF, PART, ROWS, COLUMNS, DEPTH, FLAT
        )
        total += subtree(
            x, weight, top, left, m, n, x_stride, weight_stride, first + HALF * PART, LEAVES - HALF, PART, ROWS, COLUMNS, DEPTH, FLAT
        )  # fmt: skip
    else:
        # One loop, so that the loads run ahead across leaves. These hold a finished subtree of one leaf and of two.
        total = tl.full((ROWS, COLUMNS), 0, tl.float32)
        one, two = tl.full((ROWS, COLUMNS), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.float32)
        for k in range(0, LEAVES * PART, DEPTH):
            a = load_tile(x, top, first + k, m, x_stride, ROWS, DEPTH)
            b = load_tile(weight, left, first + k, n, weight_stride, COLUMNS, DEPTH)
            total = dot(a, tl.trans(b), total)
            if LEAVES > 1:  # noqa: SIM102 (this one is decided when compiling)
                if (k + DEPTH) % PART == 0:
                    if LEAVES > 2:  # noqa: SIM102
                        if k + DEPTH == 3 * PART:
                            two = one
                    one = tl.where((k + DEPTH) % (2 * PART) == 0, one + total, total)
                    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
        if LEAVES > 1:
            total = two + one if LEAVES > 2 else one
    return total


@triton.jit
def _tiles(
    x, weight, bias, out, m, x_stride, weight_stride, BEFORE: tl.constexpr, N: tl.constexpr, TOTAL: tl.constexpr,
    LEAVES: tl.constexpr, PART: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    PERSISTENT: tl.constexpr, FLAT: tl.constexpr, done,
):  # fmt: skip
    """This program's tiles of one weight, whose N columns stand after BEFORE others. The programs take turns."""
    programs, count = tl.num_programs(0), tl.cdiv(m, ROWS) * tl.cdiv(N, COLUMNS)
    index, term = (tl.program_id(0) + programs - done % programs) % programs, tl.program_id(1)
    for tile in tl.range(index, count, programs, flatten=PERSISTENT):
        down, across = locate_tile(tile, m, N, ROWS, COLUMNS)
        total = subtree(
            x, weight, down * ROWS, across * COLUMNS, m, N, x_stride, weight_stride, term * LEAVES * PART,
            LEAVES, PART, ROWS, COLUMNS, DEPTH, FLAT,
        )  # fmt: skip
        row, column = down * ROWS + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)
        if bias is not None:
            total += tl.load(bias + BEFORE + column, column < N).to(tl.float32)[None, :]
        place = out + (term * m + row[:, None].to(tl.int64)) * TOTAL + BEFORE + column[None, :]
        tl.store(place, total, (row < m)[:, None] & (column < N)[None, :])
    return done + count


@triton.jit(do_not_specialize=["m"])
def _matmul(
    x, first, second, third, bias, out, m, x_stride, weight_stride,
    N1: tl.constexpr, N2: tl.constexpr, N3: tl.constexpr, LEAVES: tl.constexpr, PART: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PERSISTENT: tl.constexpr, FLAT: tl.constexpr,
):  # fmt: skip
    """x by up to three weights, side by side. Along the grid's second axis, programs take LEAVES leaves each."""
    N: tl.constexpr = N1 + N2 + N3
    done = _tiles(
        x,
        first,
        bias,
        out,
        m,
        x_stride,
        weight_stride,
        0,
        N1,
        N,
        LEAVES,
        PART,
        ROWS,
        COLUMNS,
        DEPTH,
        PERSISTENT,
        FLAT,
        0,
    )
    if N2:
        done = _tiles(
            x,
            second,
            bias,
            out,
            m,
            x_stride,
            weight_stride,
            N1,
            N2,
            N,
            LEAVES,
            PART,
            ROWS,
            COLUMNS,
            DEPTH,
            PERSISTENT,
            FLAT,
            done,
        )
    if N3:
        _tiles(
            x,
            third,
            bias,
            out,
            m,
            x_stride,
            weight_stride,
            N1 + N2,
            N3,
            N,
            LEAVES,
            PART,
            ROWS,
            COLUMNS,
            DEPTH,
            PERSISTENT,
            FLAT,
            done,
        )


@triton.jit
def _pairwise(terms, size, inside, COUNT: tl.constexpr):
    if COUNT == 1:
        total = tl.load(terms, inside)
    else:
        HALF: tl.constexpr = 4 if COUNT > 4 else 2 if COUNT > 2 else 1
        total = _pairwise(terms, size, inside, HALF) + _pairwise(terms + HALF * size, size, inside, COUNT - HALF)
    return total


@triton.jit(do_not_specialize=["m"])
def _add_terms(terms, bias, out, m, N: tl.constexpr, COUNT: tl.constexpr, ELEMENTS: tl.constexpr):
    index = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    total = _pairwise(terms + index, m * N, index < m * N, COUNT)
    if bias is not None:
        total += tl.load(bias + index % N).to(tl.float32)
    tl.store(out + index, total, index < m * N)


def in_leaves(x: Tensor, leaves: int) -> Tensor:
    """x [rows, K] as kernels read it: `aligned`, with each leaf padded with zeros to a multiple of 16."""
    part = triton.cdiv(x.shape[1], leaves)
    if part % 16 or part * leaves != x.shape[1]:
        x = F.pad(F.pad(x, (0, part * leaves - x.shape[1])).unflatten(1, (leaves, part)), (0, -part % 16)).flatten(1)
    return aligned(x)


def matmul(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, leaves: int, dtype: torch.dtype) -> Tensor:
    """`x @ cat(weights).T + bias`, for up to three weights [N, K]."""
    m, widths, tuning = len(x), [len(weight) for weight in weights], tuning_for(x)
    out = x.new_empty(m, sum(widths), dtype=dtype)
    if not out.numel() or not x.shape[1]:
        return out.zero_() if bias is None else out.copy_(bias)
    x, weights = in_leaves(x, leaves), [in_leaves(weight, leaves) for weight in weights]
    if len({weight.stride(0) for weight in weights}) > 1:
        weights = [weight.contiguous() for weight in weights]
    tile, count = tuning.matmul(m, out.shape[1], leaves)
    part = x.shape[1] // leaves
    depth, bias = math.gcd(part, tile.depth), contiguous(bias)
    tiles = triton.cdiv(m, tile.rows) * sum(triton.cdiv(width, tile.columns) for width in widths)
    terms = out if count == 1 else x.new_empty(count, *out.shape, dtype=torch.float32)
    absent = 3 - len(weights)
    _matmul[min(tiles, tile.resident * tuning.cores or tiles), count](
        operand(x, tile.rows, depth, tuning), *(operand(weight, tile.columns, depth, tuning) for weight in weights),
        *[None] * absent, bias if count == 1 else None, terms, m, x.stride(0), weights[0].stride(0),
        *widths, *[0] * absent, leaves // count, part, tile.rows, tile.columns, depth, tile.resident > 0 and leaves == 1, FLAT,
        **tuning.options(tile),
    )  # fmt: skip
    if count > 1:
        tile = tuning.rowwise(512)
        _add_terms[(triton.cdiv(out.numel(), tile.columns),)](
            terms, bias, out, m, out.shape[1], count, tile.columns, **tuning.options(tile)
        )
    return out


def _empty(x: Tensor, weight: Tensor, bias: Tensor | None, leaves: int, wide: bool = False) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32 if wide else x.dtype)


def _gradients(
    grads: Sequence[Tensor], _: object, x: Tensor, weight: Tensor, bias: Tensor | None, *options: object
) -> tuple[Tensor | None, ...]:
    grad = grads[0].to(x.dtype)
    return grad @ weight, grad.T @ x, None if bias is None else grad.float().sum(0).to(bias.dtype)


@opaque(_empty, _gradients)
def gpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None, leaves: int, wide: bool = False) -> Tensor:
    return matmul(x, [weight], bias, leaves, torch.float32 if wide else x.dtype)


@opaque(lambda x, weights, _: x.new_empty(x.shape[0], sum(weight.shape[0] for weight in weights)))
def gpu_linears(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    return matmul(x, weights, bias, 1, x.dtype)


def triton_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, leaves: int = 1) -> Tensor:
    return gpu_linear(x.reshape(-1, x.shape[-1]), weight, bias, leaves).view(*x.shape[:-1], weight.shape[0])


def triton_linears(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """The backward pass wants one matrix. Decode reads the weights where they lie."""
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, bias, *weights)):
        return gpu_linear(x, torch.cat(list(weights)), bias, 1)
    return gpu_linears(x, weights, bias)


def triton_linear_terms(x: Tensor, weight: Tensor, leaves: int, terms: int) -> Tensor:
    parts = zip(x.reshape(-1, x.shape[-1]).chunk(terms, 1), weight.chunk(terms, 1), strict=True)
    sums = [gpu_linear(a, b, None, leaves, True) for a, b in parts]
    return (sums[0] if terms == 1 else torch.cat(sums, 1)).view(*x.shape[:-1], terms * weight.shape[0])
