"""Replaces each op with the target's kernel for it, and records the choice."""

import warnings
from functools import partial
from typing import Any

from torch import fx

from plait import kernels
from plait.errors import PlaitError
from plait.fx import Program
from plait.passes.matching import match, value
from plait.target import Target


def select_kernels(program: Program, strict: bool = False) -> Program:
    """An op without a kernel runs as its reference, which is slower and not batch-invariant; `strict` refuses that."""
    return program.rewrite("select_kernels", partial(_rule, program.target, strict))


def _rule(target: Target, strict: bool, node: fx.Node) -> str | None:
    if (op := node.meta.get("ends_reference")) is not None:
        return _fall_back(_name(op), target, "the function uses a torch.func transform", strict)
    candidates = [kernel for kernel in kernels.available(target) if kernel.op is node.target]
    if not candidates and getattr(node.target, "namespace", None) != "plait":
        return None
    name, args = _name(node.target), match(node, node.target)
    fakes = fx.map_arg(args, value)
    dtype = str(fakes[0].dtype).removeprefix("torch.")
    reason = "there is none for this op"
    for kernel in candidates:
        refusal = kernel.refuses(*fakes) if fakes[0].dtype in kernel.dtypes else f"it does not take {dtype}"
        if refusal is None:
            node.target, node.args, node.kwargs = kernel.call, tuple(args), {}
            return f"{name} -> {kernel.name}, the batch-invariant kernel for {dtype} on {target}"
        reason = f"{kernel.name} is refused, as {refusal}"
    return _fall_back(name, target, reason, strict)


def _name(op: Any) -> str:
    return op.name().partition("::")[2]


def _fall_back(name: str, target: Target, reason: str, strict: bool) -> str:
    message = f"{name} has no kernel on {target} ({reason}), so it runs as plain PyTorch and may not be exact"
    if strict:
        raise PlaitError(message + ".")
    warnings.warn(message, stacklevel=1)
    return message
