"""A matmul for each expert in one launch, from counts that only the device reads, forward and backward."""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.operands import locate_tile
from plait.kernels.gpu.reduce import dot
from plait.kernels.gpu.segments import most_blocks
from plait.kernels.gpu.tuning import padded, tuning_for
from plait.kernels.kernel import opaque


@triton.jit
def _product(a_rows, b_columns, a_stride, b_stride, size, DEPTH: tl.constexpr, RAGGED: tl.constexpr):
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


@triton.jit
def _load_counts(counts, experts, EXPERTS: tl.constexpr):
    index = tl.arange(0, EXPERTS)
    return tl.load(counts + index, index < experts, 0).to(tl.int32)


@triton.jit
def _sum_before(values, expert):
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) < expert, values, 0))


@triton.jit(do_not_specialize=["experts", "blocks"])
def _grouped_matmul(
    x, weight, counts, out, experts, blocks, n, k, weight_e, weight_n, weight_k,
    EXPERTS: tl.constexpr, RAGGED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Each expert's rows are cut into blocks, and the blocks of all experts are numbered through."""
    block, across = locate_tile(tl.program_id(0), blocks * ROWS, n, ROWS, COLUMNS)
    sizes = _load_counts(counts, experts, EXPERTS)
    blocks_of = (sizes + ROWS - 1) // ROWS
    expert = tl.sum((tl.cumsum(blocks_of, 0) <= block).to(tl.int32))
    if expert < experts:
        count = tl.load(counts + expert).to(tl.int32)
        place = (block - _sum_before(blocks_of, expert)) * ROWS + tl.arange(0, ROWS)
        row = (_sum_before(sizes, expert) + tl.minimum(place, count - 1)).to(tl.int64)
        column = across * COLUMNS + tl.arange(0, COLUMNS)
        matrix = weight + expert.to(tl.int64) * weight_e
        total = _product(x + row * k, matrix + (column % n).to(tl.int64) * weight_n, 1, weight_k, k, DEPTH, RAGGED)
        tl.store(out + row[:, None] * n + column[None, :], total, (place < count)[:, None] & (column < n)[None, :])


@triton.jit(do_not_specialize=["experts"])
def _grouped_outer(
    grad, x, counts, out, experts, n, k,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A tile of `grad.T @ x` over one expert's rows. With none, the sum has no terms and is exactly 0."""
    down, across = locate_tile(tl.program_id(0), n, k, ROWS, COLUMNS)
    expert = tl.program_id(1)
    start = _sum_before(_load_counts(counts, experts, EXPERTS), expert).to(tl.int64)
    row, column = down * ROWS + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)
    count = tl.load(counts + expert).to(tl.int32)
    total = _product(grad + start * n + row % n, x + start * k + column % k, n, k, count, DEPTH, True)
    inside = (row < n)[:, None] & (column < k)[None, :]
    tl.store(out + (expert.to(tl.int64) * n + row[:, None]) * k + column[None, :], total, inside)


def _empty_gradient(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    return x.new_empty(counts.shape[0], grad.shape[1], x.shape[1])


@opaque(_empty_gradient)
def gpu_grouped_weight_gradient(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    out, tuning = _empty_gradient(grad, x, counts), tuning_for(x)
    experts, n, k = out.shape
    tile = tuning.largest(tuning.grouped, experts * n, k)
    _grouped_outer[(triton.cdiv(n, tile.rows) * triton.cdiv(k, tile.columns), experts)](
        grad.contiguous(), x.contiguous(), counts.contiguous(), out, experts, n, k,
        padded(experts), tile.rows, tile.columns, tile.depth, **tuning.options(tile),
    )  # fmt: skip
    return out


def _empty(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


def _gradients(grads: Sequence[Tensor], _: object, x: Tensor, weight: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    grad = grads[0].contiguous()
    return gpu_grouped_linear(grad, weight.mT, counts), gpu_grouped_weight_gradient(grad, x, counts)


@opaque(_empty, _gradients)
def gpu_grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    x, out, tuning = x.contiguous(), _empty(x, weight, counts), tuning_for(x)
    rows, (experts, n, k) = x.shape[0], weight.shape
    # A tile is no taller than an expert's rows are on average, unless it is the lowest that there is.
    tallest = max(rows // experts, tuning.grouped[-1].rows)
    tile = tuning.largest([tile for tile in tuning.grouped if tile.rows <= tallest], max(rows, tallest), n)
    blocks = min(most_blocks(rows, experts, tile.rows), rows)
    _grouped_matmul[(blocks * triton.cdiv(n, tile.columns),)](
        x, weight, counts.contiguous(), out, experts, blocks, n, k, *weight.stride(),
        padded(experts), k % tile.depth != 0, tile.rows, tile.columns, tile.depth, **tuning.options(tile),
    )  # fmt: skip
    return out


def triton_grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    return gpu_grouped_linear(x, weight, counts)
