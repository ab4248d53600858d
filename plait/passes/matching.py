"""What the fusion passes share: reading a node's arguments, and putting a fused op in place."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from plait.fx.graph import between, has_effect
from plait.torch_private import arguments


def match(node: Any, *ops: Any) -> list[Any]:
    """All the arguments of `node` if it calls one of `ops`; else none."""
    return arguments(node) if isinstance(node, fx.Node) and node.target in ops else []


def value(node: fx.Node) -> Tensor:
    """The node's fake tensor."""
    return node.meta["val"]


def learned(node: fx.Node) -> bool:
    """Whether a gradient may flow to `node`. The sampler's kernels give none, nor do any to angles or temperatures."""
    return node.meta.get("learned", True)


def movable(nodes: Sequence[fx.Node]) -> bool:
    """Whether `nodes` give the same values when they are all computed where the last of them stands."""
    return min(nodes) is max(nodes) or not any(map(has_effect, between(min(nodes), max(nodes))))


def insert(before: fx.Node, op: Callable[..., Any], args: Sequence[Any]) -> fx.Node:
    """A new node, which takes the source line of the one that it stands `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, tuple(args))
    if "source" in before.meta:
        node.meta["source"] = before.meta["source"]
    return node


def substitute(old: fx.Node, op: Callable[..., Any], args: Sequence[Any]) -> None:
    new = insert(old, op, args)
    new.meta.update(old.meta)
    old.replace_all_uses_with(new)
