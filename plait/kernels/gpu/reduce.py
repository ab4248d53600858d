"""Sums and products in which a row's bits do not depend on the tile around it."""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def row_sum(x):
    """Sum x [rows, columns] to [rows], adding the second half of each row to the first until one column is left.

    `tl.sum` adds in an order that follows the layout, and so the tile's rows, the warps and the pointers' alignment.
    Over two numbers it has no choice.
    """
    for _ in tl.static_range(1, 21):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return tl.reshape(x, (x.shape[0],))


@triton.jit
def neighbour_sum(x):
    """As `row_sum`, but neighbours are added first: the cheaper order for rows as they are loaded from memory."""
    for _ in tl.static_range(1, 21):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return tl.reshape(x, (x.shape[0],))


@triton.jit
def unit_sum(x):
    """Sum rows of up to 128 numbers from 0 to 1, each rounded to a multiple of 2⁻²³: whole numbers add in any order."""
    tl.static_assert(x.shape[1] <= 128)
    return tl.sum((x + 1).to(tl.int32, bitcast=True) - 0x3F800000, 1).to(tl.float32) * 2.0**-23


@triton.jit
def dot(a, b, total=None):
    """`total + a @ b` in float32, never TF32.

    The interpreter's `tl.dot` calls NumPy's BLAS, which gives equal rows different bits at different places in a tile.
    """
    if _INTERPRETED:
        products = tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
        result = products if total is None else total + products
    else:
        result = tl.dot(a, b, total, input_precision="ieee")
    return result
