"""Joins the projections of one input, such as q, k and v, and a projection with the residual that it is added to."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from plait import kernels, ops
from plait.fx import Program
from plait.ops.joined import add_linear, linears
from plait.passes.matching import emit, learned, match, movable, shape, substitute, value

aten = torch.ops.aten


def join_linears(program: Program) -> Program:
    """It leaves alone a user's own kernel for `linear`; and a gradient on a mesh or a CPU, for the memory's sake."""
    first = {kernel.op: kernel for kernel in reversed(kernels.available(program.target))}
    if linears not in first or first[ops.linear].call.__module__ != first[linears].call.__module__:
        return program
    with_gradients = program.mesh.size == 1 and program.target.backend != "cpu"
    program = program.rewrite("join_linears", lambda node: _side_by_side(node, with_gradients))
    return program.rewrite("join_linears", _with_residual) if add_linear in first else program


def _with_residual(node: Any) -> str | None:
    if not (terms := match(node, aten.add.Tensor)) or terms[2] != 1:
        return None
    for product, residual in (terms[1], terms[0]), terms[:2]:
        if (args := match(product, ops.linear)) and len(product.users) == 1 and movable([product, node]):
            apart = isinstance(residual, fx.Node) and residual is not product and isinstance(value(residual), Tensor)
            fits = apart and len(shape(node)) == 2 and shape(residual) == shape(product)
            if fits and len({value(x).dtype for x in (residual, *args[:2])}) == 1:
                substitute(node, add_linear, [residual, *args])
                return "a linear and the sum after it -> add_linear"
    return None


def _side_by_side(node: Any, with_gradients: bool) -> str | None:
    if not (args := match(node, ops.linear)) or value(x := args[0]).ndim != 2:
        return None

    def joins(other: list[Any]) -> bool:
        alike = other and other[0] is x and other[3] == 1 and (other[2] is None) == (args[2] is None)
        return bool(alike) and value(other[1]).dtype == value(x).dtype and isinstance(value(other[1]).shape[0], int)

    # Each was left in its place until the last, which has all the weights before it.
    group = {user: other for user in sorted(x.users) if user.users and joins(other := match(user, ops.linear))}
    if len(group) not in (2, 3) or node is not max(group) or not movable(list(group)):
        return None
    if any(map(learned, group)) and not with_gradients:
        return None
    late = _readers(list(group), node)
    if not movable([*late, node]) or any(
        source in late or source in group for each in group for source in each.all_input_nodes
    ):
        return None
    _, weights, biases, _ = map(list, zip(*group.values(), strict=True))
    bias = None if args[2] is None else emit(node, aten.cat.default, biases)
    widths = [value(old).shape[1] for old in group]
    parts = emit(node, aten.split_with_sizes.default, emit(node, linears, x, weights, bias), widths, 1)
    for i, old in enumerate(group):
        old.replace_all_uses_with(emit(node, operator.getitem, parts, i))
    for reader in late:
        node.prepend(reader)
    return f"{len(group)} linears of one input -> linears"


def _readers(group: list[fx.Node], last: fx.Node) -> list[fx.Node]:
    """The nodes before `last` that depend on one of `group`, in order."""
    found: list[fx.Node] = []
    node = group[0].next
    while node is not last:
        if node not in group and any(source in group or source in found for source in node.all_input_nodes):
            found.append(node)
        node = node.next
    return found
