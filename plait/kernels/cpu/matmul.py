"""A matmul in which a row's bits do not depend on the other rows.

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
BLOCK_ROWS = 32


class Method(NamedTuple):
    """`multiply(x, prepare(weight))` is `x @ weight.T`; `pack` is a slower `prepare` for a weight in frequent use."""

    multiply: Callable[[Tensor, Tensor], Tensor]
    prepare: Callable[[Tensor], Tensor]
    pack: Callable[[Tensor], Tensor]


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


def is_invariant(method: Method, outputs: int, inputs: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.rand(rows, inputs, generator=generator) - 0.5 for rows in (520, outputs))
    forms = method.prepare(weight), method.pack(weight)
    whole = method.multiply(x, forms[0])
    return all(torch.equal(method.multiply(x[-rows:], form), whole[-rows:]) for rows in PROBED_ROWS for form in forms)


@functools.cache
def _method(outputs: int, inputs: int, threads: int) -> Method:
    candidates = (ONEDNN, ONEDNN_PACKED) if torch.backends.mkldnn.is_available() else ()
    return next((method for method in candidates if is_invariant(method, outputs, inputs)), BLOCKS)


def constant(weight: Tensor) -> Tensor:
    """An alias of `weight`, with the promise that it will not change: kernels keep their packed copies on it."""
    alias = weight.detach()
    alias.packed = {}  # type: ignore[attr-defined]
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


def _gradient(grads: Any, outputs: Any, x: Tensor, weight: Tensor, leaves: int) -> tuple[Tensor, Tensor]:
    return grads[0] @ weight, grads[0].T @ x


@opaque(lambda x, weight, leaves: x.new_empty(x.shape[0], weight.shape[0]), _gradient)
def _onednn_linear(x: Tensor, weight: Tensor, leaves: int) -> Tensor:
    if not x.numel() or not weight.numel():
        return x.new_zeros(len(x), len(weight))
    parts = x.chunk(leaves, 1)
    width = parts[0].shape[1]
    return ops.pairwise(Tensor.add_, [multiply(p, weight, 1, i * width, p.shape[1]) for i, p in enumerate(parts)])


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, leaves: int) -> Tensor:
    if x.ndim != 2:
        return onednn_linear(x.reshape(-1, x.shape[-1]), weight, bias, leaves).reshape(*x.shape[:-1], weight.shape[0])
    out = _onednn_linear(x, weight, leaves)
    return out if bias is None else out + bias
