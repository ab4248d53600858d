"""Tiles of whole rows: the layout that kernels expect, and loading and storing it."""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor


def dense_rows(x: Tensor) -> Tensor:
    """`x` with only its first axis strided, as a slice of a fused projection is. Anything else is copied."""
    return x if x[:1].is_contiguous() else x.contiguous()


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


@triton.jit
def load_rows(rows, real, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """SIZE elements from each of the pointers `rows`, padded with zeros to [rows, WIDTH]. `real` masks rows."""
    column = tl.arange(0, WIDTH)[None, :]
    if real is None:
        values = (
            tl.load(rows[:, None] + column) if SIZE == WIDTH else tl.load(rows[:, None] + column, column < SIZE, 0.0)
        )
    else:
        values = tl.load(rows[:, None] + column, real[:, None] & (column < SIZE), 0.0)
    return values


@triton.jit
def store_rows(rows, values, real, SIZE: tl.constexpr):
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + column, values, real[:, None] & (column < SIZE))
