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


@triton.jit
def subtree(
    x, weight, first, LEAVES: tl.constexpr, PART: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A tile of `x @ weight.T` in float32, over LEAVES leaves of PART elements from `first` on, added `pairwise`.

    x and weight are each (operand, the tile's first row, rows, stride).
    """
    if LEAVES > 4:
        total = subtree(x, weight, first, 4, PART, ROWS, COLUMNS, DEPTH)
        total += subtree(x, weight, first + 4 * PART, LEAVES - 4, PART, ROWS, COLUMNS, DEPTH)
    else:
        # One loop, so that the loads run ahead across leaves. `one` and `two` hold finished subtrees, and must start as
        # tensors of their own: Triton does not see `two = one` as a change while both name the same one.
        total = tl.full((ROWS, COLUMNS), 0, tl.float32)
        one, two = tl.full((ROWS, COLUMNS), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.float32)
        for k in range(0, LEAVES * PART, DEPTH):
            a, b = load_tile(x, first + k, ROWS, DEPTH), load_tile(weight, first + k, COLUMNS, DEPTH)
            total = dot(a, tl.trans(b), total)
            if LEAVES > 1 and (k + DEPTH) % PART == 0:
                if LEAVES > 2 and k + DEPTH == 3 * PART:
                    two = one
                one = tl.where((k + DEPTH) % (2 * PART) == 0, one + total, total)
                total = tl.full((ROWS, COLUMNS), 0, tl.float32)
        if LEAVES > 1:
            total = two + one if LEAVES > 2 else one
    return total


@triton.jit
def _finish(total, bias, residual, out, place, column, inside):
    """Add the bias and round; then add the residual, as an op of its own would."""
    if bias is not None:
        total += tl.load(bias + column).to(tl.float32)
    if residual is not None:
        total = total.to(out.dtype.element_ty).to(tl.float32) + tl.load(residual + place, inside).to(tl.float32)
    tl.store(out + place, total, inside)


@triton.jit(do_not_specialize=["m"])
def _matmul(
    x, first, second, third, bias, residual, out, m, x_stride, weight_stride,
    N1: tl.constexpr, N2: tl.constexpr, N3: tl.constexpr, LEAVES: tl.constexpr, PART: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """x by up to three weights, side by side. Along the grid's second axis, programs take LEAVES leaves each."""
    programs, term, done = tl.num_programs(0), tl.program_id(1), 0
    for i in tl.static_range(1 + (N2 > 0) + (N3 > 0)):
        weight, n, before = (first, second, third)[i], (N1, N2, N3)[i], (0, N1, N1 + N2)[i]
        count = tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS)
        for tile in tl.range(
            (tl.program_id(0) + programs - done % programs) % programs, count, programs, flatten=PERSISTENT
        ):
            down, across = locate_tile(tile, m, n, ROWS, COLUMNS)
            total = subtree(
                (x, down * ROWS, m, x_stride), (weight, across * COLUMNS, n, weight_stride), term * LEAVES * PART,
                LEAVES, PART, ROWS, COLUMNS, DEPTH,
            )  # fmt: skip
            row, column = down * ROWS + tl.arange(0, ROWS)[:, None], across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            place = (term * m + row.to(tl.int64)) * (N1 + N2 + N3) + before + column
            _finish(total, bias, residual, out, place, before + column % n, (row < m) & (column < n))
        done += count


@triton.jit(do_not_specialize=["m"])
def _matmul_shelved(
    x, weight, bias, residual, out, shelves, m, x_stride, weight_stride,
    N: tl.constexpr, PART: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Eight leaves, in tiles too large for four sums in registers: that of the first four leaves waits in memory.

    It is one loop over all of a program's tiles, which Triton cannot make of nested ones with such a body.
    """
    STEPS: tl.constexpr = 8 * PART // DEPTH
    programs = tl.num_programs(0)
    total, one, two = (
        tl.zeros((ROWS, COLUMNS), tl.float32),
        tl.zeros((ROWS, COLUMNS), tl.float32),
        tl.zeros((ROWS, COLUMNS), tl.float32),
    )
    tiles = tl.cdiv(tl.cdiv(m, ROWS) * tl.cdiv(N, COLUMNS) - tl.program_id(0), programs)
    for step in tl.range(tiles * STEPS, disable_licm=True):
        k = step % STEPS * DEPTH
        down, across = locate_tile(tl.program_id(0) + step // STEPS * programs, m, N, ROWS, COLUMNS)
        a = load_tile((x, down * ROWS, m, x_stride), k, ROWS, DEPTH)
        total = dot(a, tl.trans(load_tile((weight, across * COLUMNS, N, weight_stride), k, COLUMNS, DEPTH)), total)
        if (k + DEPTH) % PART == 0:
            leaf = k // PART
            if leaf % 4 == 2:
                two = one
            one = tl.where(leaf % 2 == 1, one + total, total)
            if leaf % 4 == 3:
                row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
                shelf, four = shelves + (tl.program_id(0) * ROWS + row) * COLUMNS + column, two + one
                if leaf == 3:
                    tl.store(shelf, four)  # the barriers of the next steps' loads come before it is read
                else:
                    row, column = down * ROWS + row, across * COLUMNS + column
                    place, inside = row.to(tl.int64) * N + column, (row < m) & (column < N)
                    _finish(tl.load(shelf) + four, bias, residual, out, place, column % N, inside)
                one, two = (
                    tl.zeros((ROWS, COLUMNS), tl.float32),
                    tl.zeros((ROWS, COLUMNS), tl.float32),
                )  # frees their registers
            total = tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def _pairwise(terms, size, inside, COUNT: tl.constexpr):
    if COUNT == 1:
        total = tl.load(terms, inside)
    else:
        HALF: tl.constexpr = 4 if COUNT > 4 else 2 if COUNT > 2 else 1
        total = _pairwise(terms, size, inside, HALF) + _pairwise(terms + HALF * size, size, inside, COUNT - HALF)
    return total


@triton.jit(do_not_specialize=["m"])
def _add_terms(terms, bias, residual, out, m, N: tl.constexpr, COUNT: tl.constexpr, ELEMENTS: tl.constexpr):
    index = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    inside = index < m * N
    _finish(_pairwise(terms + index, m * N, inside, COUNT), bias, residual, out, index, index % N, inside)


def in_leaves(x: Tensor, leaves: int) -> Tensor:
    """x [rows, K] as kernels read it: `aligned`, with each leaf padded with zeros to a multiple of 16."""
    part = max(triton.cdiv(x.shape[1], leaves), 1)
    if part % 16 or part * leaves != x.shape[1]:
        x = F.pad(F.pad(x, (0, part * leaves - x.shape[1])).unflatten(1, (leaves, part)), (0, -part % 16)).flatten(1)
    return aligned(x)


def matmul(
    x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, leaves: int, dtype: torch.dtype,
    residual: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`x @ cat(weights).T + bias`, for up to three weights [N, K]; and then `+ residual`."""
    m, widths, tuning = len(x), [len(weight) for weight in weights], tuning_for(x)
    out = x.new_empty(m, sum(widths), dtype=dtype)
    if not out.numel():
        return out
    x, weights = in_leaves(x, leaves), [in_leaves(weight, leaves) for weight in weights]
    if len({weight.stride(0) for weight in weights}) > 1:
        weights = [weight.contiguous() for weight in weights]
    (tile, count), part, absent = tuning.matmul(m, out.shape[1], leaves), x.shape[1] // leaves, 3 - len(weights)
    depth, addends = math.gcd(part, tile.depth), (contiguous(bias), contiguous(residual))
    programs = tuning.programs(tile, triton.cdiv(m, tile.rows) * sum(triton.cdiv(n, tile.columns) for n in widths))
    operands = operand(x, tile.rows, depth, tuning), *(operand(w, tile.columns, depth, tuning) for w in weights)
    strides, shape = (x.stride(0), weights[0].stride(0)), (part, tile.rows, tile.columns, depth)
    if tile.resident and leaves == 8 * count:
        shelves = x.new_empty(programs, tile.rows, tile.columns, dtype=torch.float32)
        _matmul_shelved[(programs,)](
            *operands, *addends, out, shelves, m, *strides, *widths, *shape, **tuning.options(tile)
        )
        return out
    terms = out if count == 1 else x.new_empty(count, *out.shape, dtype=torch.float32)
    _matmul[programs, count](
        *operands, *[None] * absent, *(addends if count == 1 else (None, None)), terms, m, *strides,
        *widths, *[0] * absent, leaves // count, *shape, tile.resident > 0 and leaves == count, **tuning.options(tile),
    )  # fmt: skip
    if count > 1:
        tile = tuning.rowwise(512)
        _add_terms[(triton.cdiv(out.numel(), tile.columns),)](
            terms, *addends, out, m, out.shape[1], count, tile.columns, **tuning.options(tile)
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


@opaque(
    lambda residual, *_: residual.new_empty(residual.shape),
    lambda grads, _, __, *args: (grads[0], *_gradients(grads, _, *args)),
)
def gpu_add_linear(residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, leaves: int) -> Tensor:
    return matmul(x, [weight], bias, leaves, x.dtype, residual)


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


def triton_add_linear(residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, leaves: int) -> Tensor:
    return gpu_add_linear(residual, x, weight, bias, leaves)


def triton_linear_terms(x: Tensor, weight: Tensor, leaves: int, terms: int) -> Tensor:
    parts = zip(x.reshape(-1, x.shape[-1]).chunk(terms, 1), weight.chunk(terms, 1), strict=True)
    sums = [gpu_linear(a, b, None, leaves, True) for a, b in parts]
    return (sums[0] if terms == 1 else torch.cat(sums, 1)).view(*x.shape[:-1], terms * weight.shape[0])
