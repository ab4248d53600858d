"""A mixture of experts on the CPU: one invariant matmul for each expert that has rows."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import ops
from plait.kernels.cpu.matmul import multiply
from plait.kernels.cpu.memory import empty
from plait.kernels.kernel import opaque
from plait.kernels.routing import empty_weights, weights_gradient

TOKENS_AT_ONCE = 16  # their rows stay in the cache


@opaque(empty_weights, weights_gradient)
def _cpu_expert_weights(logits: Tensor, experts: Tensor, normalize: bool) -> Tensor:
    return ops.expert_weights(logits.contiguous(), experts, normalize)


def _permute_gradient(grads: Any, outputs: Any, x: Tensor, places: Tensor) -> tuple[Tensor]:
    return (_cpu_unpermute(grads[0], places, None),)


@opaque(lambda x, places: x.new_empty(places.numel(), x.shape[1]), _permute_gradient)
def _cpu_permute(x: Tensor, places: Tensor) -> Tensor:
    tokens = places.flatten().argsort() // places.shape[1]
    return torch.index_select(x, 0, tokens, out=empty(len(tokens), x.shape[1]))


@opaque(lambda grad, rows, places, weights: (rows.new_empty(rows.shape), weights.new_empty(weights.shape)))
def _cpu_unpermute_backward(grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    d_rows, d_weights = empty(*rows.shape), torch.empty(weights.shape)
    for g, at, weight, d_weight in zip(
        *(x.split(TOKENS_AT_ONCE) for x in (grad[:, None], places, weights, d_weights)), strict=True
    ):
        torch.sum(F.embedding(at, rows).mul_(g), -1, out=d_weight)
        d_rows.index_copy_(0, at.flatten(), (g * weight[:, :, None]).flatten(0, 1))
    return d_rows, d_weights


def _unpermute_gradient(grads: Any, outputs: Any, *args: Tensor) -> tuple[Tensor, None, Tensor]:
    d_rows, d_weights = _cpu_unpermute_backward(grads[0], *args)
    return d_rows, None, d_weights


@opaque(lambda rows, places, _: rows.new_empty(places.shape[0], rows.shape[1]), _unpermute_gradient)
def _cpu_unpermute(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """A bag's rows are added one after the other. With other strides, another routine would round them differently."""
    weights = None if weights is None else weights.contiguous()
    return F.embedding_bag(places, rows.contiguous(), mode="sum", per_sample_weights=weights)


def _groups(counts: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, with those rows."""
    edges = itertools.pairwise(itertools.accumulate(counts.tolist(), initial=0))
    return ((expert, slice(start, end)) for expert, (start, end) in enumerate(edges) if end > start)


@opaque(lambda grad, weight, counts: grad.new_empty(grad.shape[0], weight.shape[2]))
def _cpu_grouped_input_gradient(grad: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    out = empty(len(grad), weight.shape[2])
    for expert, rows in _groups(counts):
        torch.mm(grad[rows], weight[expert], out=out[rows])
    return out


@opaque(lambda grad, x, counts: grad.new_empty(counts.shape[0], grad.shape[1], x.shape[1]))
def _cpu_grouped_weight_gradient(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    out = empty(len(counts), grad.shape[1], x.shape[1])
    for expert, rows in _groups(counts):
        torch.mm(grad[rows].T, x[rows], out=out[expert])
    return out.index_fill_(0, (counts == 0).nonzero()[:, 0], 0)


def _grouped_gradient(grads: Any, outputs: Any, x: Tensor, weight: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    grad = grads[0].contiguous()
    return _cpu_grouped_input_gradient(grad, weight, counts), _cpu_grouped_weight_gradient(grad, x, counts)


@opaque(lambda x, weight, counts: x.new_empty(x.shape[0], weight.shape[1]), _grouped_gradient)
def _cpu_grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    outputs, matrix = weight.shape[1], weight.flatten(0, 1)
    matrix.packed = getattr(weight, "packed", None)  # type: ignore[attr-defined]
    out = empty(len(x), outputs)
    for expert, rows in _groups(counts):
        out[rows] = multiply(x[rows], matrix, expert * outputs, (expert + 1) * outputs)
    return out


def cpu_expert_weights(logits: Tensor, experts: Tensor, normalize: bool) -> Tensor:
    return _cpu_expert_weights(logits, experts, normalize)


def cpu_permute(x: Tensor, places: Tensor) -> Tensor:
    return _cpu_permute(x, places)


def cpu_grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    return _cpu_grouped_linear(x, weight, counts)


def cpu_unpermute(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return _cpu_unpermute(rows, places, weights)
