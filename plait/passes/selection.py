"""Replaces each op with the target's kernel for it, and records the choice in a note and in `meta["kernel"]`."""

import warnings
from functools import partial
from typing import Any

from torch import fx

from plait import kernels
from plait.errors import PlaitError
from plait.fx import Program
from plait.passes.exactness import check_exactness
from plait.passes.matching import match, value
from plait.target import Target


def select_kernels(program: Program, strict: bool = False, exact: bool = True) -> Program:
    """An op without a kernel runs as its reference, which is slower and not batch-invariant; `strict` refuses that.

    If the program is meant to be `exact`, the result then goes through `check_exactness`.
    """
    served = [kernel.op for kernel in kernels.available(program.target)]
    program = program.rewrite("select_kernels", partial(_rule, program.target, served, strict))
    return check_exactness(program, strict) if exact else program


def _rule(target: Target, served: list[Any], strict: bool, node: fx.Node) -> str | None:
    if (op := node.meta.get("ends_reference")) is not None:
        return _fall_back(_name(op), target, "the function uses a torch.func transform or autocast", strict)
    if getattr(node.target, "namespace", None) != "plait" and node.target not in served:
        return None
    name, args = _name(node.target), match(node, node.target)
    fakes = fx.map_arg(args, value)
    kernel, reason = kernels.choose(node.target, target, fakes)
    if kernel is None:
        own = node.target.namespace != "plait"  # type: ignore[union-attr]
        return f"{name} stays PyTorch's ({reason})" if own else _fall_back(name, target, reason, strict)
    node.target, node.args, node.kwargs, node.meta["kernel"] = kernel.call, tuple(args), {}, kernel
    kind = "the batch-invariant" if kernel.invariant else "a batch-dependent"
    dtype = str(fakes[0].dtype).removeprefix("torch.")
    return f"{name} -> {kernel.name}, {kind} kernel for {dtype} on {target}" + f" ({reason})" * bool(reason)


def _name(op: Any) -> str:
    return op.name().partition("::")[2]


def _fall_back(name: str, target: Target, reason: str, strict: bool) -> str:
    message = f"{name} has no kernel on {target} ({reason}), so it runs as plain PyTorch and may not be exact"
    if strict:
        raise PlaitError(message + ".")
    warnings.warn(message, stacklevel=1)
    return message
