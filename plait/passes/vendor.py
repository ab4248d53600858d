"""Trades exactness for speed, where the vendor's kernel is the faster one."""

import torch
from torch import fx

from plait import ops
from plait.fx import Program
from plait.passes.matching import match, substitute


def use_vendor_kernels(program: Program) -> Program:
    """On a GPU, matmuls go to cuBLAS or hipBLASLt. On a CPU, the exact kernel already is oneDNN's."""
    return program if program.target.backend == "cpu" else program.rewrite("use_vendor_kernels", _rule)


def _rule(node: fx.Node) -> str | None:
    if not (args := match(node, ops.linear)):
        return None
    substitute(node, torch.ops.aten.linear.default, args[:3])
    return "linear -> the vendor's matmul, whose bits depend on the batch"
