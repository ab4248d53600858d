"""Which kernels there are, users' among them, and which one an op gets."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from plait.errors import PlaitError
from plait.kernels import cpu, portable, routing, tables
from plait.kernels.kernel import BACKENDS, Kernel, standing_in
from plait.ops import fused
from plait.target import Target

_registered: dict[str, Kernel] = {}


def register(
    op: Callable[..., Any],
    *,
    targets: Sequence[str],
    dtypes: Sequence[torch.dtype],
    invariant: bool,
    backward: Callable[..., Any] | None = None,
    refuses: Callable[..., str | None] = lambda *args: None,
) -> Callable[[Callable[..., Any]], Kernel]:
    """Make a function the first choice for `op`, in all that this process compiles from now on.

    The function gets all the op's arguments as real tensors, and is never traced. Its gradient is the op's own,
    unless there is a `backward(grads, outputs, *args)`. It replaces an earlier kernel of the same name.
    """
    if not hasattr(op, "namespace") or not hasattr(op, "tags"):
        raise PlaitError(f"{op!r} is not an op. Give one such as plait.ops.rms_norm or torch.ops.aten.silu.default.")
    if isinstance(targets, str) or isinstance(dtypes, torch.dtype) or not targets or not dtypes:
        raise PlaitError("A kernel's targets and dtypes are lists, such as ['cpu'] and [torch.float32].")
    for target in targets:
        if target not in BACKENDS:
            Target.parse(target)

    def add(forward: Callable[..., Any]) -> Kernel:
        kernel = Kernel(op, standing_in(op, forward, backward), tuple(dtypes), refuses, tuple(targets), invariant)
        _registered.pop(kernel.name, None)
        _registered[kernel.name] = kernel
        return kernel

    return add


def unregister(kernel: Kernel) -> None:
    """What is already compiled keeps the kernel."""
    _registered.pop(kernel.name, None)


def available(target: Target) -> tuple[Kernel, ...]:
    """The kernels for `target`, best first."""
    users = [kernel for kernel in reversed(_registered.values()) if kernel.runs_on(target)]
    own = [*users, *_built_in(target.backend)]
    return *own, *(tables.kernel_from(kernel) for kernel in own if kernel.op is fused.rope_attention)


@functools.cache
def _built_in(backend: str) -> tuple[Kernel, ...]:
    everywhere = *portable.KERNELS, *routing.KERNELS
    if backend == "cpu":
        return *(replace(kernel, targets=("cpu",)) for kernel in cpu.KERNELS), *everywhere
    if importlib.util.find_spec("triton") is None:
        return everywhere
    from plait.kernels import gpu

    return *(replace(kernel, targets=("cuda", "rocm")) for kernel in gpu.KERNELS), *everywhere


def choose(op: Any, target: Target, fakes: Sequence[Any]) -> tuple[Kernel | None, str]:
    """The best kernel that takes these arguments; and why the one before it, or else the last one, does not."""
    reason = ""
    for kernel in available(target):
        if kernel.op is op:
            dtype = fakes[0].dtype
            refusal = kernel.refuses(*fakes) if dtype in kernel.dtypes else f"it does not take {_short(dtype)}"
            if refusal is None:
                return kernel, reason
            reason = f"{kernel.name} is refused, as {refusal}"
    return None, reason or "there is none for this op"


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
