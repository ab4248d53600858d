"""Trades exactness for speed, where the vendor's kernel is the faster one."""

from dataclasses import replace
from typing import Any

import torch

from plait import ops
from plait.fx import Program
from plait.ops import partial
from plait.passes.matching import match, substitute
from plait.sharding.collectives import AllReduce


def use_vendor_kernels(program: Program) -> Program:
    """On a GPU, matmuls go to cuBLAS or hipBLASLt, and all-reduces to NCCL or RCCL.

    On a CPU, the exact matmul already is oneDNN's, and gloo's all-reduce is the slower one at decode's sizes.
    """
    return program if program.target.backend == "cpu" else program.rewrite("use_vendor_kernels", _rule)


def _rule(node: Any) -> str | None:
    if isinstance(node.target, AllReduce) and node.target.terms == 1:
        node.target = replace(node.target, exact=False)
        return "all_reduce -> the vendor's, whose bits depend on the size"
    if (args := match(node, partial.linear_terms)) and args[3] == 1:
        node.meta["val"] = node.meta["val"].to(args[0].meta["val"].dtype)
        substitute(node, torch.ops.aten.linear.default, args[:2])
    elif args := match(node, ops.linear):
        substitute(node, torch.ops.aten.linear.default, args[:3])
    else:
        return None
    return "linear -> the vendor's matmul, whose bits depend on the batch"
