"""Finds plait's ops in plain PyTorch, so that anybody's model gets their fusions and kernels.

A rule rewrites only what the graph proves, and only if the target has a kernel for the result.
"""

from functools import partial

from plait.fx import Program
from plait.passes.matching import explaining
from plait.passes.spelling import norm, sdpa


def recognize(program: Program) -> Program:
    """Find RMSNorm, and RoPE that is followed by causal `scaled_dot_product_attention`."""
    for rule in (norm.rule, sdpa.rule):
        program = program.rewrite("recognize", explaining(partial(rule, program.target)))
    return program
