"""What a kernel is, and how to keep the compiler from looking inside one."""

import itertools
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.target import Target
from plait.torch_private import defaults_filled, signature_of

F = TypeVar("F", bound=Callable[..., Any])

BACKENDS = ("cpu", "cuda", "rocm")

_LIBRARY = torch.library.Library("plait_kernels", "FRAGMENT")


@dataclass(frozen=True)
class Kernel:
    """An implementation of `op`, for a first argument of one of `dtypes`.

    `call` has the op's signature. It is traced by `torch.compile`, so each reduction must lie in an `opaque` function.
    `refuses` sees the op's arguments as fake tensors, and gives the reason if it cannot take their shapes.
    `targets` are backends, or whole targets such as `cuda:sm_90`. It is `invariant` if a token's bits never depend on
    the rest of the batch.
    """

    op: Callable[..., Any]
    call: Callable[..., Any]
    dtypes: tuple[torch.dtype, ...]
    refuses: Callable[..., str | None] = lambda *args: None
    targets: tuple[str, ...] = BACKENDS
    invariant: bool = True

    @property
    def name(self) -> str:
        return self.call.__name__

    def runs_on(self, target: Target) -> bool:
        return target.backend in self.targets or str(target) in self.targets


def opaque(fake: Callable[..., Any], backward: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """Register a function, under its own name, as an op that `torch.compile` calls without tracing it.

    It returns new contiguous tensors, and `fake(*args)` empty ones like them. `backward(grads, outputs, *args)`
    is traced, and returns the gradients of the leading arguments; in `grads`, an unused output has None.
    """

    def register(forward: F) -> F:
        return cast(
            F, _define(forward.__name__, torch.library.infer_schema(forward, mutates_args=()), forward, fake, backward)
        )

    return register


def standing_in(op: Any, forward: Callable[..., Any], backward: Callable[..., Any] | None) -> Callable[..., Any]:
    """`forward` as an opaque function with the signature, the result types and by default the gradient of `op`."""
    if "!" in signature_of(op) or "*" in signature_of(op):
        raise PlaitError(f"{op} writes to a tensor or has keyword-only arguments, so it cannot be given a kernel.")

    def run(*args: Any) -> Any:
        given = {x.untyped_storage() for x in tree.tensors(args)}
        outputs = forward(*defaults_filled(op, args))
        return tree.map(
            lambda x: x.clone() if x.untyped_storage() in given else x, tree.map(Tensor.contiguous, outputs)
        )

    def by_reference(grads: Any, outputs: Any, *args: Any) -> list[Tensor | None]:
        with torch.enable_grad():
            real = [isinstance(x, Tensor) and x.is_floating_point() for x in args]
            leaves = [x.detach().requires_grad_() if wanted else x for x, wanted in zip(args, real, strict=True)]
            pairs = [(y, grad) for y, grad in zip(tree.tensors(op(*leaves)), grads, strict=True) if grad is not None]
            ys, cotangents = zip(*pairs, strict=True)
            found = iter(torch.autograd.grad(ys, list(itertools.compress(leaves, real)), cotangents, allow_unused=True))
        return [next(found) if wanted else None for wanted in real]

    # A new name for each definition: a cell can run again, and the cache on disk never serves an earlier backward.
    overload = _define(
        f"user_{uuid.uuid4().hex}",
        signature_of(op),
        run,
        lambda *args: tree.map(lambda x: x.new_empty(x.shape), op(*args)),
        backward or by_reference,
    )

    def call(*args: Any) -> Any:
        return overload(*args)

    call.__name__ = re.sub(r"\W", "_", getattr(forward, "__name__", "kernel"))
    return call


def _define(name: str, signature: str, forward: Any, fake: Any, backward: Callable[..., Any] | None) -> Any:
    _LIBRARY.define(name + signature)
    _LIBRARY.impl(name, forward, "CompositeExplicitAutograd")
    overload = getattr(torch.ops.plait_kernels, name).default
    torch.library.register_fake(overload, fake, lib=_LIBRARY)
    if backward is not None:
        torch.library.register_autograd(overload, _adapt(backward), setup_context=_save, lib=_LIBRARY)
    return overload


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, ...]) -> None:
    """Keep everything: once compiled, only what the backward function reads stays alive."""
    outputs = output if isinstance(output, tuple) else (output,)
    ctx.set_materialize_grads(False)
    ctx.constants = {i: x for i, x in enumerate(inputs) if not isinstance(x, Tensor)}
    ctx.save_for_backward(*outputs, *(x if isinstance(x, Tensor) else None for x in inputs))


def _adapt(backward: Callable[..., Any]) -> Callable[..., Any]:
    def adapted(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        args = [ctx.constants.get(i, x) for i, x in enumerate(saved[len(grads) :])]
        leading = backward(grads, saved[: len(grads)], *args)
        return tuple(
            leading[i] if needed and i < len(leading) else None for i, needed in enumerate(ctx.needs_input_grad)
        )

    return adapted
