"""A matmul in which a result's bits depend on neither the other rows nor, as ranks share them, the other columns.

No CPU library promises that, so each way to multiply is tried on this machine, once for each shape of weight.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import ops, torch_private
from plait.kernels.kernel import opaque

PROBED_ROWS = (1, 2, 3, 5, 8, 13, 32, 57, 130)
BLOCK_ROWS, BLOCK_COLUMNS = 32, 256


class Method(NamedTuple):
    """`multiply(x, prepare(weight))` is `x @ weight.T`; `pack` is a slower `prepare` for a weight in frequent use."""

    multiply: Callable[[Tensor, Any], Tensor]
    prepare: Callable[[Tensor], Any]
    pack: Callable[[Tensor], Any]


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) == 1:  # a single row would take the matrix-vector path
        return _onednn(x.repeat(2, 1), weight)[:1]
    return torch_private.onednn_linear(x.contiguous(), weight)


def _onednn_pack(weight: Tensor) -> Tensor:
    return torch_private.onednn_pack(weight.contiguous())


def _in_blocks(x: Tensor, weight: Tensor) -> Tensor:
    blocks = F.pad(x, (0, 0, 0, -len(x) % BLOCK_ROWS)).split(BLOCK_ROWS)
    return torch.cat([F.linear(block, weight) for block in blocks])[: len(x)]


ONEDNN = Method(_onednn, Tensor.contiguous, _onednn_pack)
ONEDNN_PACKED = Method(_onednn, _onednn_pack, _onednn_pack)
BLOCKS = Method(_in_blocks, Tensor.contiguous, Tensor.contiguous)  # every call has the same shape


def _in_columns(method: Method) -> Method:
    """`method` on weights of one height."""

    def prepare(weight: Tensor) -> tuple[int, list[Any]]:
        blocks = F.pad(weight, (0, 0, 0, -len(weight) % BLOCK_COLUMNS)).split(BLOCK_COLUMNS)
        return len(weight), [method.pack(block) for block in blocks]

    def multiply(x: Tensor, weight: tuple[int, list[Any]]) -> Tensor:
        return torch.cat([method.multiply(x, block) for block in weight[1]], 1)[:, : weight[0]].contiguous()

    return Method(multiply, prepare, prepare)


def agrees(method: Method, standard: Method, outputs: int, inputs: int) -> bool:
    """Whether `method` gives, for any number of rows, the bits that `standard` gives for many."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.rand(rows, inputs, generator=generator) - 0.5 for rows in (520, outputs))
    whole, plain, packed = standard.multiply(x, standard.prepare(weight)), method.prepare(weight), method.pack(weight)
    trials = [(len(x), plain), *((rows, form) for rows in PROBED_ROWS for form in (plain, packed))]
    return all(torch.equal(method.multiply(x[-rows:], form), whole[-rows:]) for rows, form in trials)


@functools.cache
def _method(outputs: int, inputs: int, threads: int) -> Method:
    """The fastest that has the bits of a standard, which follows from the number of inputs alone."""
    candidates = (ONEDNN, ONEDNN_PACKED) if torch.backends.mkldnn.is_available() else ()
    if outputs == BLOCK_COLUMNS:
        return next((method for method in candidates if agrees(method, method, outputs, inputs)), BLOCKS)
    standard = _in_columns(_method(BLOCK_COLUMNS, inputs, threads))
    return next((method for method in (*candidates, BLOCKS) if agrees(method, standard, outputs, inputs)), standard)


def constant(weight: Tensor) -> Tensor:
    """An alias of `weight`, with the promise that it will not change: kernels keep their packed copies on it."""
    alias = weight.detach()
    alias.packed = getattr(weight, "packed", {})  # type: ignore[attr-defined]
    return alias


def frugal(weight: Tensor) -> Tensor:
    """An alias of `weight` of which no packed copy is kept, even as a `constant`. That trades time for memory."""
    alias = weight.detach()
    alias.packed = None  # type: ignore[attr-defined]
    return alias


def multiply(x: Tensor, weight: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`x @ weight.narrow(dim, start, length).T`, for x [rows, inputs]."""
    packed, key = getattr(weight, "packed", None), (dim, start, length)
    if packed is not None and key in packed:
        method, part = packed[key]
    else:
        part = weight.narrow(dim, start, length)
        method = _method(*part.shape, torch.get_num_threads())
        part = method.prepare(part) if packed is None else method.pack(part)
        if packed is not None:
            packed[key] = method, part
    return method.multiply(x, part)


def _gradient(grads: Any, outputs: Any, x: Tensor, weight: Tensor, leaves: int, terms: int) -> tuple[Tensor, Tensor]:
    if terms == 1:
        return grads[0] @ weight, grads[0].T @ x
    parts = zip(*(each.chunk(terms, 1) for each in (grads[0], x, weight)), strict=True)
    dx, dweight = zip(*(_gradient([grad], None, a, b, leaves, 1) for grad, a, b in parts), strict=True)
    return torch.cat(dx, 1), torch.cat(dweight, 1)


@opaque(lambda x, weight, leaves, terms: x.new_empty(x.shape[0], terms * weight.shape[0]), _gradient)
def _onednn_linear(x: Tensor, weight: Tensor, leaves: int, terms: int) -> Tensor:
    if not x.numel() or not weight.numel():
        return x.new_zeros(len(x), terms * len(weight))
    parts = x.chunk(leaves * terms, 1)
    products = [multiply(part, weight, 1, i * parts[0].shape[1], part.shape[1]) for i, part in enumerate(parts)]
    sums = [ops.pairwise(Tensor.add_, products[i : i + leaves]) for i in range(0, len(products), leaves)]
    return sums[0] if terms == 1 else torch.cat(sums, 1)


def onednn_linear_terms(x: Tensor, weight: Tensor, leaves: int, terms: int) -> Tensor:
    if x.ndim == 2:
        return _onednn_linear(x, weight, leaves, terms)
    return _onednn_linear(x.reshape(-1, x.shape[-1]), weight, leaves, terms).view(
        *x.shape[:-1], terms * weight.shape[0]
    )


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, leaves: int) -> Tensor:
    out = onednn_linear_terms(x, weight, leaves, 1)
    return out if bias is None else out + bias
