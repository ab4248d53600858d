"""RMSNorm, as `F.rms_norm` and as `weight * (x * rsqrt(mean(x²) + eps))`."""

from typing import Any

from torch import fx

from plait import ops
from plait.passes.matching import Miss, match, movable, shape, substitute, value
from plait.passes.spelling.views import aten, chain, factors, is_last, is_tensor, require_kernel, same, terms, uncast
from plait.target import Target


def rule(target: Target, node: fx.Node) -> str | None:
    if not (found := _builtin(node) or _written_out(node)):
        return None
    x, weight, eps = found
    if shape(weight) != shape(x)[-1:]:
        raise Miss("the norm's weight is not one vector along the last axis")
    if value(x).dtype != value(node).dtype:
        raise Miss("the norm changes the dtype")
    if not value(node).is_contiguous():
        raise Miss("the norm's input is transposed")
    if not movable(chain(node, [x, weight])):
        raise Miss("a tensor is written in the middle of the norm")
    require_kernel(ops.rms_norm, target, value(x), value(weight), eps)
    substitute(node, ops.rms_norm, found)
    return "rms_norm"


def _builtin(node: fx.Node) -> tuple[fx.Node, fx.Node, float] | None:
    if not (args := match(node, aten.rms_norm.default)):
        return None
    x, _, weight, eps = args
    if weight is None or not isinstance(eps, float):
        raise Miss("it lacks a weight or an explicit eps")
    return x, weight, eps


def _written_out(node: fx.Node) -> tuple[fx.Node, fx.Node, float] | None:
    if node.target is not aten.mul.Tensor:
        return None
    dtype = value(node).dtype
    for weight, normed in factors(node, dtype):
        for x, scale in factors(normed, dtype):
            root = match(uncast(scale, dtype), aten.rsqrt.default)
            for mean, eps in terms(root and root[0], dtype):
                squared = _mean_square(mean) if isinstance(eps, float) else None
                if squared and same(uncast(squared, dtype), uncast(x, dtype), node):
                    return uncast(x, dtype), weight, eps
    return None


def _mean_square(node: Any) -> fx.Node | None:
    args = match(node, aten.mean.dim)
    if not args or len(args[1] or ()) != 1 or not is_last(args[1][0], node) or args[2:] != [True, None]:
        return None
    x, *rest = match(args[0], aten.pow.Tensor_Scalar, aten.square.default, aten.mul.Tensor) or [None]
    power = [x] if args[0].target is aten.mul.Tensor else [2]
    return x if is_tensor(x) and rest in ([], power) else None
