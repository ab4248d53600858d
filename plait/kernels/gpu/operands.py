"""How a product's tiles are found and loaded: by the bulk copy engine (TMA) where there is one, else by pointers."""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from plait.kernels.gpu.tuning import Tuning


def is_aligned(x: Tensor) -> bool:
    """Whether the rows of a matrix are dense and start at multiples of 16 bytes, as the copy engine demands."""
    return x.stride(1) == 1 and x.data_ptr() % 16 == 0 and x.stride(0) * x.element_size() % 16 == 0 < x.stride(0)


def aligned(x: Tensor) -> Tensor:
    """x, whose rows are a multiple of 16 bytes long, copied if need be."""
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def operand(x: Tensor, rows: int, depth: int, tuning: Tuning) -> Tensor | TensorDescriptor:
    """An `aligned` matrix as `load_tile` takes it."""
    return TensorDescriptor.from_tensor(x, [rows, depth]) if tuning.bulk else x


@triton.jit
def load_tile(matrix, left, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """[ROWS, DEPTH] of an (operand, first row, rows, stride). Past the last row come zeros, or other rows again."""
    x, top, rows, stride = matrix
    if isinstance(x, tl.tensor_descriptor):
        tile = x.load([top, left])
    else:
        row = ((top + tl.arange(0, ROWS)) % rows).to(tl.int64)
        tile = tl.load(x + row[:, None] * stride + tl.arange(0, DEPTH)[None, :] + left)
    return tile


@triton.jit
def locate_tile(index, m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Tile `index` of a result [m, n]. Bands of 8 tiles go column by column, to share operands in L2."""
    per_band = 8 * tl.cdiv(n, COLUMNS)
    top, within = index // per_band * 8, index % per_band
    height = tl.minimum(tl.cdiv(m, ROWS) - top, 8)
    return top + within % height, within // height
