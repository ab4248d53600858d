"""Lets a loop under a gradient compute its first trips again, where their activations would not fit in memory."""

import operator
from typing import Any

import torch
from torch import fx

from plait.fx import Program, costs
from plait.fx.graph import has_effect, inputs
from plait.fx.loops import Scan
from plait.fx.spread import BudgetedScan
from plait.ops.library import Eager
from plait.passes.matching import learned, value
from plait.sharding.collectives import collective_of

aten = torch.ops.aten

# Of the memory that the arguments and their gradients leave. Other programs have a claim to the host's.
CPU_SHARE, GPU_SHARE = 0.5, 0.7
_LARGE = 1 << 20  # for every size that varies, so that padding does not count
_SAVE_NOTHING = aten.add.Tensor, aten.sub.Tensor, aten.to.dtype, aten.neg.default, operator.getitem


def recompute(program: Program, budget: int | None = None) -> Program:
    """`budget` is the bytes that one loop may save. How many trips that allows is decided for each micro-batch."""
    if budget is None:
        used = costs.memory(program)
        share = CPU_SHARE if program.target.backend == "cpu" else GPU_SHARE
        budget = int(share * max(program.target.memory(program.mesh.size) - used.arguments - used.gradients, 0))

    def rule(loop: Any) -> str | None:
        if type(loop.target) is not Scan or not loop.args[0] or not learned(loop) or has_effect(loop):
            return None
        body, mesh = loop.target.body, program.mesh
        saved = _saved(body)
        fixed = costs.nbytes([x for x in saved if all(isinstance(size, int) for size in value(x).shape)])
        scaled = (costs.nbytes(saved, _LARGE) - fixed) / max(costs.elements(value(inputs(body)[0]), _LARGE), 1)
        met = {rank for node in body.nodes if (each := collective_of(node.target)) for rank in each.group.ranks}
        partners = mesh.group(*(axis for axis in mesh.sizes if len(met.intersection(mesh.group(axis).ranks)) > 1))
        loop.target = BudgetedScan(body, loop.target.trips, budget, fixed, scaled, partners)
        return f"a loop's trips are computed again where they would save more than {budget / 2**30:.3g} GiB"

    return program.rewrite("recompute", rule)


def _saved(body: fx.Graph) -> list[fx.Node]:
    """An upper bound on what a trip keeps alive: the values that an op with a backward pass of its own reads."""

    def base(node: fx.Node) -> fx.Node:
        return base(node.all_input_nodes[0]) if _is_view(node) else node

    carry = inputs(body)[0]
    readers = [node for node in body.nodes if node.op == "call_function" and learned(node) and not _is_view(node)]
    read = {
        base(source)
        for node in readers
        if node.target not in _SAVE_NOTHING and not isinstance(node.target, Eager)
        for source in node.all_input_nodes
    }
    own = [x for x in read if x is carry or x.op != "placeholder"]
    return [x for x in own if isinstance(x.meta.get("val"), torch.Tensor)]


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) and node.target is not aten.to.dtype
