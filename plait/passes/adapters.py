"""Gives `linear(x, W + B A)` with a frozen W a backward pass that neither saves nor computes anything of W's size."""

import torch
from torch import fx

from plait import ops
from plait.fx import Program
from plait.kernels import adapted
from plait.ops import partial
from plait.passes.matching import insert, learned, match, movable, shape, value

aten = torch.ops.aten


def factor_adapters(program: Program) -> Program:
    """It comes after `shard`, so each rank differentiates its own part, and the forward pass stays as it is."""
    return program.rewrite("factor_adapters", _rule)


def _rule(node: fx.Node) -> str | None:
    if not (args := match(node, ops.linear, partial.linear_terms)) or not (terms := match(args[1], aten.add.Tensor)):
        return None
    (x, merged, bias, _), (weight, delta, alpha) = args, terms
    if not (factors := match(delta, ops.linear)) or not learned(delta) or not isinstance(weight, fx.Node):
        return None
    b, a, offset, _ = factors
    frozen = not any(learned(each) for each in (weight, bias) if isinstance(each, fx.Node))
    plain = alpha == 1 and offset is None and shape(weight) == shape(delta) and 0 not in value(weight).shape
    alike = len({value(each).dtype for each in (x, weight, b, a)}) == 1
    if not (frozen and plain and alike and len(delta.users) == len(merged.users) == 1 and movable([delta, node])):
        return None
    if cast := match(weight, aten.to.dtype):
        weight = min(weight, cast[0], key=lambda each: value(each).dtype.itemsize)

    delta.args = _detached(b, delta), _detached(a, delta), *delta.args[2:]
    after, users = node.next, list(node.users)
    new = insert(after, adapted.low_rank_gradient, (_detached(node, after), x, weight, b, a))
    new.meta.update(node.meta, kernel=adapted.KERNEL)
    for user in users:
        user.replace_input_with(node, new)
    for each in delta, merged, node:
        each.meta["learned"] = False
    return "a frozen weight's adapter is differentiated through its two factors"


def _detached(node: fx.Node, before: fx.Node) -> fx.Node:
    new = insert(before, aten.detach.default, (node,))
    new.meta.update(node.meta, learned=False)
    return new
