"""Reads through the nodes that only rename a value: casts, reshapes, transposes, and twins of another node."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from plait import kernels
from plait.passes.matching import Miss, match, movable, shape, value
from plait.target import Target

aten = torch.ops.aten

CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other, aten.type_as.default)
COPIES = (aten.contiguous.default, aten.clone.default, aten.alias.default)
RESHAPES = (
    *(aten.view.default, aten.reshape.default, aten.view_as.default, aten.reshape_as.default),
    *(aten.flatten.using_ints, aten.unflatten.int, aten.unsqueeze.default),
)
CATS = (aten.cat.default, aten.concat.default, aten.concatenate.default)


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), Tensor)


def is_last(dim: Any, node: fx.Node) -> bool:
    return dim in (-1, value(node).ndim - 1)


def uncast(node: Any, dtype: torch.dtype) -> Any:
    """`node` before its copies, and before casts that round no more coarsely than `dtype` does."""
    while args := match(node, *CASTS, *COPIES):
        before, after = value(args[0]), value(node)
        fine = all(x.is_floating_point() and torch.promote_types(x.dtype, dtype) == x.dtype for x in (before, after))
        if not fine or before.device != after.device:
            break
        node = args[0]
    return node


def reshaped(node: Any) -> fx.Node | None:
    return args[0] if (args := match(node, *RESHAPES)) else None


def factors(node: Any, dtype: torch.dtype) -> Iterator[tuple[fx.Node, fx.Node]]:
    """The two tensors of a product, in both orders."""
    if (args := match(uncast(node, dtype), aten.mul.Tensor)) and all(map(is_tensor, args)):
        yield from ((args[0], args[1]), (args[1], args[0]))


def terms(node: Any, dtype: torch.dtype) -> Iterator[tuple[Any, Any]]:
    """The two terms of a sum, in both orders."""
    if (args := match(uncast(node, dtype), aten.add.Tensor)) and args[2] == 1:
        yield from ((args[0], args[1]), (args[1], args[0]))


def unpermute(node: fx.Node, order: list[int], dtype: torch.dtype) -> tuple[fx.Node, list[int]]:
    """An earlier node and an order for it, which give `node.permute(order)` and leave the last axis last."""
    node = uncast(node, dtype)
    axes = list(range(len(order)))
    if args := match(node, aten.transpose.int, aten.swapaxes.default, aten.swapdims.default):
        axes[args[1]], axes[args[2]] = axes[args[2]], axes[args[1]]
    elif args := match(node, aten.permute.default):
        axes = [axes[axis] for axis in args[1]]
    elif args := match(node, *CATS):  # a KV cache that starts empty
        args = [part for part in args[0] if "0" not in shape(part)]
        if len(args) != 1:
            return node, order
    if not args or axes[-1] != len(axes) - 1:
        return node, order
    return unpermute(args[0], [axes[axis] for axis in order], dtype)


def same(a: Any, b: Any, until: fx.Node) -> bool:
    """Whether `a` and `b` are one value up to `until`: the same pure ops on the same nodes."""
    known: dict[tuple[fx.Node, fx.Node], bool] = {}

    def equal(a: Any, b: Any, depth: int) -> bool:
        if isinstance(a, list | tuple) and isinstance(b, list | tuple):
            return len(a) == len(b) and all(equal(x, y, depth) for x, y in zip(a, b, strict=True))
        if a is b or not isinstance(a, fx.Node) or not isinstance(b, fx.Node):
            return type(a) is type(b) and a == b
        if (a, b) not in known:
            known[a, b] = (
                depth < 32
                and a.op == b.op == "call_function"
                and a.target is b.target
                and torch.Tag.nondeterministic_seeded not in getattr(a.target, "tags", ())
                and equal((a.args, sorted(a.kwargs.items())), (b.args, sorted(b.kwargs.items())), depth + 1)
                and movable([a.prev, b.prev, until])
            )
        return known[a, b]

    return equal(a, b, 0)


def chain(last: fx.Node, leaves: Iterable[Any]) -> list[fx.Node]:
    """`last`, and the nodes on the way to it from `leaves`."""
    seen, stack, found = set(leaves), [last], []
    while stack:
        if (node := stack.pop()) not in seen and is_tensor(node) and node.op != "placeholder":
            seen.add(node)
            found.append(node)
            stack += node.all_input_nodes
    return found


def require_kernel(op: Any, target: Target, *fakes: Any) -> None:
    """PyTorch's own op is better than a reference that runs without a kernel."""
    kernel, reason = kernels.choose(op, target, fakes)
    if kernel is None:
        raise Miss(f"no kernel on {target} takes it ({reason.partition(', as ')[2] or reason})")
