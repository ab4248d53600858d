"""Tokens to their experts' rows and back: `expert_weights`, `permute` and `unpermute`, forward and backward.

One kernel reads a token once and writes all its rows; another adds a token's rows. Each is the other's backward.
"""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.reduce import row_sum
from plait.kernels.gpu.rows import load_rows, store_rows
from plait.kernels.gpu.tuning import padded, tuning_for
from plait.kernels.kernel import opaque
from plait.kernels.routing import empty_weights, weights_gradient


@triton.jit(do_not_specialize=["count"])
def _weigh(
    logits, experts, out, count,
    TOP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    SLOTS: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(token, count - 1)
    chosen = tl.load(logits + row[:, None] * SIZE + load_rows(experts + row * TOP, None, TOP, SLOTS)).to(tl.float32)
    chosen = tl.where(tl.arange(0, SLOTS)[None, :] < TOP, chosen, -float("inf"))
    if NORMALIZE:
        rivals = chosen
    else:
        rivals = load_rows(logits + row * SIZE, None, SIZE, WIDTH).to(tl.float32)
        rivals = tl.where(tl.arange(0, WIDTH)[None, :] < SIZE, rivals, -float("inf"))
    peak = tl.max(rivals, 1)[:, None]
    store_rows(out + token * TOP, tl.exp(chosen - peak) / row_sum(tl.exp(rivals - peak))[:, None], token < count, TOP)


@triton.jit(do_not_specialize=["count"])
def _scatter(
    x, places, weights, rows, out, products, count,
    TOP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """With `weights`, it scales what it writes, and gives each token's `products` with its `rows` too."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = token < count
    values = load_rows(x + token * SIZE, real, SIZE, WIDTH).to(tl.float32)
    for index in range(TOP):
        slot = token * TOP + index
        place = tl.load(places + slot, real, 0) * SIZE
        if weights is None:
            store_rows(out + place, values, real, SIZE)
        else:
            store_rows(out + place, values * tl.load(weights + slot, real, 0.0)[:, None], real, SIZE)
            tl.store(products + slot, tl.sum(values * load_rows(rows + place, real, SIZE, WIDTH), 1), real)


@triton.jit(do_not_specialize=["count"])
def _gather(
    rows, places, weights, out, count, TOP: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = token < count
    total = tl.full((ROWS, WIDTH), 0, tl.float32)
    for index in range(TOP):
        slot = token * TOP + index
        values = load_rows(rows + tl.load(places + slot, real, 0) * SIZE, real, SIZE, WIDTH).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + slot, real, 0.0)[:, None]
        total += values
    store_rows(out + token * SIZE, total, real, SIZE)


def _launch(kernel: Any, x: Tensor, slots: Tensor, *tensors: Tensor | None, extra: Sequence[int] = ()) -> None:
    """Run `kernel` on tiles of whole tokens, for x [any, size] and slots [tokens, top]."""
    (tokens, top), size, tuning = slots.shape, x.shape[1], tuning_for(x)
    tile = tuning.rowwise(size)
    kernel[(triton.cdiv(tokens, tile.rows),)](
        x.contiguous(), slots.contiguous(), *tensors, tokens, top, size, tile.rows, tile.columns, *extra,
        **tuning.options(tile),
    )  # fmt: skip


@opaque(empty_weights, weights_gradient)
def gpu_expert_weights(logits: Tensor, experts: Tensor, normalize: bool) -> Tensor:
    out = empty_weights(logits, experts, normalize)
    _launch(_weigh, logits, experts, out, extra=(padded(experts.shape[1]), normalize))
    return out


def _empty_rows(x: Tensor, places: Tensor) -> Tensor:
    return x.new_empty(places.numel(), x.shape[1])


def _permute_gradient(grads: Sequence[Tensor], _: object, x: Tensor, places: Tensor) -> tuple[Tensor]:
    return (gpu_unpermute(grads[0], places, None),)


@opaque(_empty_rows, _permute_gradient)
def gpu_permute(x: Tensor, places: Tensor) -> Tensor:
    out = _empty_rows(x, places)
    _launch(_scatter, x, places, None, None, out, None)
    return out


def _empty_gradients(grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), weights.new_empty(weights.shape)


@opaque(_empty_gradients)
def gpu_unpermute_backward(grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    d_rows, d_weights = _empty_gradients(grad, rows, places, weights)
    _launch(_scatter, grad, places, weights.contiguous(), rows.contiguous(), d_rows, d_weights)
    return d_rows, d_weights


def _unpermute_gradients(grads: Sequence[Tensor], _: object, *args: Tensor) -> tuple[Tensor, None, Tensor]:
    d_rows, d_weights = gpu_unpermute_backward(grads[0], *args)
    return d_rows, None, d_weights


def _empty_tokens(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    return rows.new_empty(places.shape[0], rows.shape[1])


@opaque(_empty_tokens, _unpermute_gradients)
def gpu_unpermute(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    out = _empty_tokens(rows, places, weights)
    _launch(_gather, rows, places, None if weights is None else weights.contiguous(), out)
    return out


def triton_expert_weights(logits: Tensor, experts: Tensor, normalize: bool) -> Tensor:
    return gpu_expert_weights(logits, experts, normalize)


def triton_permute(x: Tensor, places: Tensor) -> Tensor:
    return gpu_permute(x, places)


def triton_unpermute(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return gpu_unpermute(rows, places, weights)
