"""`linear` and its kin on the CPU, and the packed copies of weights that do not change."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import ops
from plait.kernels.cpu.methods import fastest
from plait.kernels.kernel import opaque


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


def multiply(x: Tensor, weight: Tensor, start: int, stop: int, leaves: int = 1) -> Tensor:
    """`x @ weight[start:stop].T` for x [rows, inputs]; or side by side, that of each leaf of the inputs."""
    return _kept(x, weight, (start, stop, leaves), lambda: weight[start:stop], leaves)


def _kept(x: Tensor, owner: Tensor, key: Hashable, matrix: Callable[[], Tensor], leaves: int) -> Tensor:
    """If `owner` is `constant`, `matrix()` is packed once, and kept on it under `key`."""
    packed = getattr(owner, "packed", None)
    if packed is not None and key in packed:
        method, weight = packed[key]
    else:
        weight = matrix()
        method = fastest(*weight.shape, leaves, torch.get_num_threads())
        weight = method.prepare(weight) if packed is None else method.pack(weight)
        if packed is not None:
            packed[key] = method, weight
    return method.multiply(x, weight)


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
    if leaves * terms == 1:
        return multiply(x, weight, 0, len(weight))
    if missing := -x.shape[1] % (leaves * terms):
        x, weight = F.pad(x, (0, missing)), F.pad(weight, (0, missing))
    products = multiply(x, weight, 0, len(weight), leaves * terms).split(len(weight), 1)
    sums = [ops.pairwise(torch.add, products[i : i + leaves]) for i in range(0, len(products), leaves)]
    return sums[0] if terms == 1 else torch.cat(sums, 1)


@opaque(lambda x, weights: x.new_empty(x.shape[0], sum(weight.shape[0] for weight in weights)))
def _onednn_linears(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    if x.numel() and all(getattr(weight, "packed", None) is not None for weight in weights):
        return _kept(x, weights[0], tuple(weights[1:]), lambda: torch.cat(list(weights)), 1)
    return torch.cat([_onednn_linear(x, weight, 1, 1) for weight in weights], 1)


def onednn_linear_terms(x: Tensor, weight: Tensor, leaves: int, terms: int) -> Tensor:
    if x.ndim == 2:
        return _onednn_linear(x, weight, leaves, terms)
    return _onednn_linear(x.reshape(-1, x.shape[-1]), weight, leaves, terms).view(
        *x.shape[:-1], terms * weight.shape[0]
    )


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, leaves: int) -> Tensor:
    out = onednn_linear_terms(x, weight, leaves, 1)
    return out if bias is None else out + bias


def onednn_linears(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *weights)):
        return onednn_linear(x, torch.cat(list(weights)), bias, 1)
    out = _onednn_linears(x, weights)
    return out if bias is None else out + bias
