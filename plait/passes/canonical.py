"""Gives each operation one spelling, so that later passes need one pattern for it."""

import sys

import torch
from torch import fx

from plait import ops
from plait.fx import Program
from plait.passes.matching import match, substitute, value

aten = torch.ops.aten


def canonicalize(program: Program) -> Program:
    return program.rewrite("canonicalize", _rule)


def _is_identity(node: fx.Node) -> bool:
    if args := match(node, aten.slice.Tensor):
        return args[2] in (0, None) and args[3:] in ([None, 1], [sys.maxsize, 1])
    args = match(node, aten.to.dtype)
    return bool(args) and args[1] == value(args[0]).dtype and args[3:] == [False, None]


def _rule(node: fx.Node) -> None:
    if _is_identity(node):
        node.replace_all_uses_with(node.all_input_nodes[0])
    elif (
        (args := match(node, aten.detach_.default))
        and match(node.prev, aten.lift_fresh_copy.default)
        and args[0] is node.prev
    ):
        # `torch.tensor` ends with this, which would count as a write that nothing may be moved past.
        node.replace_all_uses_with(args[0])
        node.graph.erase_node(node)
    elif args := match(node, aten.linear.default):
        x, weight, bias = args
        plain = value(weight).ndim == 2 and (bias is None or value(bias).shape == value(weight).shape[:1])
        if plain and value(x).dtype == value(weight).dtype == value(node).dtype and value(x).is_floating_point():
            substitute(node, ops.linear, (x, weight, bias, 1))
