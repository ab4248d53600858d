"""Asks `shard` for a reduce-scatter before each norm and an all-gather after it, in the place of an all-reduce."""

import torch
from torch import fx

from plait import ops
from plait.fx import Program
from plait.passes.matching import learned, value


def scatter_norms(program: Program) -> Program:
    """The traffic is the same, and each rank norms and saves only some of the tokens.

    Without a backward pass nothing is saved, and one collective is quicker than two.
    """
    if program.mesh.tp == 1:
        return program
    normed = {
        str(value(node).shape) for node in program.nodes() if node.target is ops.rms_norm and value(node).ndim == 2
    }

    def rule(node: fx.Node) -> None:
        if node.target in (ops.linear, torch.ops.aten.embedding.default) and learned(node):
            node.meta["scatter"] = str(value(node).shape) in normed

    return program.rewrite("scatter_norms", rule)
