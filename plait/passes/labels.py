"""Sharding rules as in einsum: dimensions with the same label are split alike, and those without are whole."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from plait import ops
from plait.ops import fused
from plait.passes.placement import whole
from plait.torch_private import arguments

aten = torch.ops.aten
Labels = Sequence[Hashable]

# PyTorch tags the others.
ELEMENTWISE = {
    *("to", "_to_copy", "detach", "clone", "contiguous", "alias", "copy_", "where", "masked_fill"),
    *("zeros_like", "ones_like", "full_like", "silu", "gelu", "relu", "square", "__and__", "__or__", "__invert__"),
}


class Rule(NamedTuple):
    operands: dict[int, Labels]  # by the argument's position
    result: Labels
    summed: Labels = ()  # if one of these is split, the result is a sum over ranks
    costly: bool = False  # worth dealing its tokens out for
    elementwise: bool = False


def rule_of(node: fx.Node) -> Rule | None:
    if is_elementwise(node):
        args: Any = node.args
        operands: Any = {i: _broadcast(x, node) for i, x in enumerate(args) if _is_tensor(x)}
        return Rule(operands, _dims(node), elementwise=True)
    return RULES[node.target](node, *arguments(node)) if node.target in RULES else None


def is_elementwise(node: fx.Node) -> bool:
    op: Any = node.target
    tagged = torch.Tag.pointwise in getattr(op, "tags", ()) or getattr(op, "__name__", "").split(".")[0] in ELEMENTWISE
    return tagged and _is_tensor(node) and op is not aten.to.other


def _is_tensor(x: Any) -> bool:
    return isinstance(x, fx.Node) and isinstance(whole(x), Tensor)


def _shape(node: fx.Node) -> list[str]:
    value = whole(node)
    return [str(size) for size in (value[0] if isinstance(value, list | tuple) else value).shape]


def _dims(node: fx.Node, without: int = 0) -> list[Any]:
    return list(range(len(_shape(node)) - without))


def _broadcast(x: fx.Node, result: fx.Node, without: int = 0) -> list[Any]:
    """x's labels, less its last `without`, where the result's are its dimensions' numbers."""
    sizes, offset = _shape(result), len(_shape(result)) - len(_shape(x))
    return [offset + i if _shape(x)[i] == sizes[offset + i] else None for i in _dims(x, without)]


def _linear(node: fx.Node, x: fx.Node, *_: Any) -> Rule:
    rows = _dims(x, 1)
    return Rule({0: [*rows, "k"], 1: "nk"}, [*rows, "n"], "k", costly=True)


def _matmul(node: fx.Node, a: fx.Node, b: fx.Node) -> Rule | None:
    if min(len(_shape(a)), len(_shape(b))) < 2:
        return None
    operands: Any = {0: [*_broadcast(a, node, 2), "m", "k"], 1: [*_broadcast(b, node, 2), "k", "n"]}
    return Rule(operands, [*_dims(node, 2), "m", "n"], "k", costly=True)


def _embedding(node: fx.Node, weight: fx.Node, indices: fx.Node, padding: int, by_frequency: bool, *_: Any) -> Rule:
    plain = padding == -1 and not by_frequency
    rows = _dims(indices) if plain else [None] * len(_dims(indices))
    return Rule({0: "vw", 1: rows}, [*rows, "w"], "v" * plain, costly=True)


def _rows(node: fx.Node, x: fx.Node, *_: Any) -> Rule:
    return Rule({0: [*_dims(x, 1), None]}, [*_dims(x, 1), None])


def _rms_norm(node: fx.Node, x: fx.Node, weight: fx.Node, eps: float) -> Rule | None:
    return _rows(node, x) if len(_shape(weight)) == 1 else None


def _rope(*angles: int) -> Callable[..., Rule]:
    return lambda *_: Rule({0: ["t", "h", None], **{i: ["t", None] for i in angles}}, ["t", "h", None])


def _index_put(node: fx.Node, x: fx.Node, indices: list[Any], values: fx.Node, *_: Any) -> Rule | None:
    rest = _dims(x)[len(indices) :]
    if None in indices or {len(_shape(i)) for i in indices} != {1} or _shape(values)[1:] != _shape(x)[len(indices) :]:
        return None
    return Rule({0: (labels := [None] * len(indices) + rest), 2: [None, *rest]}, labels)


def _along(*positions: int) -> Callable[..., Rule | None]:
    """For an op that mixes entries along the dimension that is its last position, with tensors at the others."""

    def rule(node: fx.Node, *args: Any) -> Rule | None:
        shapes: list[list[str]] = [_shape(node)]
        fx.map_arg([args[i] for i in positions[:-1]], lambda x: shapes.append(_shape(x)))
        if len(set(map(len, shapes))) > 1 or not shapes[0]:
            return None
        dim = args[positions[-1]] % len(shapes[0])
        labels = [i if i != dim and len(set(sizes)) == 1 else None for i, sizes in enumerate(zip(*shapes, strict=True))]
        return Rule(dict.fromkeys(positions[:-1], labels), labels)

    return rule


def _reduction(node: fx.Node, x: fx.Node, dims: Any = None, *_: Any) -> Rule:
    every = _dims(x)
    gone = [every[dim] for dim in dims] if isinstance(dims, list) and dims and every else every
    gone = [every[dims]] if isinstance(dims, int) else gone
    kept = (
        [None if dim in gone else dim for dim in every]
        if len(_shape(node)) == len(every)
        else sorted({*every} - {*gone})
    )
    return Rule({0: every}, kept, gone if node.target in (aten.sum.default, aten.sum.dim_IntList) else ())


def _transpose(node: fx.Node, x: fx.Node, first: Any = None, second: Any = None) -> Rule:
    dims = _dims(x)
    if second is not None:
        dims[first], dims[second] = dims[second], dims[first]
    else:
        dims = dims[::-1] if first is None else [dims[dim] for dim in first]
    return Rule({0: _dims(x)}, dims)


def _sdpa(node: fx.Node, q: fx.Node, k: fx.Node, v: fx.Node, mask: fx.Node | None, *_: Any) -> Rule | None:
    if not _shape(q)[:-2] == _shape(k)[:-2] == _shape(v)[:-2]:
        return None
    labels = [*_dims(q, 2), None, None]
    masks: Any = {3: [*_broadcast(mask, node, 2), None, None]} if mask else {}
    return Rule({0: labels, 1: labels, 2: labels, **masks}, labels)


RULES: dict[Any, Callable[..., Rule | None]] = {
    ops.linear: _linear,
    ops.rms_norm: _rms_norm,
    ops.rotary: lambda *_: Rule({0: "t"}, ["t", None], costly=True),
    ops.choose_experts: _rows,
    ops.expert_weights: lambda *_: Rule({0: ["t", None], 1: ["t", None]}, ["t", None]),
    ops.rope: _rope(1, 2),
    fused.norm_rope: _rope(3, 4),
    aten.embedding.default: _embedding,
    aten.index_put.default: _index_put,
    aten.scaled_dot_product_attention.default: _sdpa,
    aten.layer_norm.default: lambda node, x, shape, *_: _rows(node, x) if len(shape) == 1 else None,
    aten.gather.default: _along(0, 2, 1),
    aten.chunk.default: _along(0, 2),
    **dict.fromkeys([aten.matmul.default, aten.mm.default, aten.bmm.default], _matmul),
    **dict.fromkeys([aten.softmax.int, aten.log_softmax.int, aten.slice.Tensor, aten.cat.default], _along(0, 1)),
    **dict.fromkeys(
        [aten.sum.default, aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.select.int], _reduction
    ),
    **dict.fromkeys([aten.transpose.int, aten.permute.default, aten.t.default, aten.numpy_T.default], _transpose),
}
