"""What passes are written with: reading a node's arguments, putting an op in its place, and saying why not."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from plait import tree
from plait.fx.graph import between, has_effect
from plait.fx.program import Pass, Program
from plait.torch_private import arguments, fake_mode_of

Rule = Callable[[fx.Node], str | None]


class Miss(Exception):
    """Why a chain that looks like a pattern is not rewritten. It is raised before the graph is changed."""


def explaining(f: Rule) -> Rule:
    """`f`, with each `Miss` turned into a note."""

    def explained(node: fx.Node) -> str | None:
        try:
            return f(node)
        except Miss as reason:
            return f"{name(node)} at {source(node)} is left alone, as {reason}"

    return explained


def rule(f: Rule) -> Pass:
    """A pass that calls `f` on each node in order. `f` edits the graph and says what it did, or gives None."""

    def run(program: Program) -> Program:
        return program.rewrite(f.__name__, explaining(f))

    run.__name__ = f.__name__
    return run


def match(node: Any, *ops: Any) -> list[Any]:
    """All the arguments of `node` if it calls one of `ops`; else none."""
    return arguments(node) if isinstance(node, fx.Node) and node.target in ops else []


def value(node: fx.Node) -> Tensor:
    """The node's fake tensor."""
    return node.meta["val"]


def shape(node: fx.Node) -> list[str]:
    """The node's sizes as text, which compares symbols without assuming anything of them."""
    return [str(size) for size in value(node).shape]


def name(node: fx.Node) -> str:
    """What a message calls the node: its op, or an input's label."""
    if node.op == "placeholder":
        return f"the input `{node.meta.get('label', node.name)}`"
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def op_name(node: fx.Node) -> str:
    """As `name`; but once a kernel is chosen, still the op's."""
    return node.meta["kernel"].op.__name__.partition(".")[0] if "kernel" in node.meta else name(node)


def source(node: fx.Node) -> str:
    return node.meta.get("source", "an unknown line")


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


def emit(before: fx.Node, f: Callable[..., Any], *args: Any) -> fx.Node:
    """A new node for `f(*args)`, with its type worked out. `f` is an op, or any pure function of tensors."""
    node = insert(before, f, args)
    with fake_mode_of(tree.tensors([value(each) for each in node.all_input_nodes])[0]), torch.no_grad():
        result = f(*fx.map_arg(args, value))
    real = any(x.is_floating_point() or x.is_complex() for x in tree.tensors(result))
    node.meta.update(val=result, learned=real and any(map(learned, node.all_input_nodes)))
    return node


def substitute(old: fx.Node, op: Callable[..., Any], args: Sequence[Any]) -> None:
    """Make `op(*args)`, which has the type of `old`, take its place."""
    new = insert(old, op, args)
    new.meta.update(old.meta)
    old.replace_all_uses_with(new)
