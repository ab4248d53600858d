"""What a kernel is, and how to keep the compiler from looking inside one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("plait_kernels", "FRAGMENT")


@dataclass(frozen=True)
class Kernel:
    """A batch-invariant implementation of `op`, for a first argument of one of `dtypes`.

    `call` has the op's signature. It is traced by `torch.compile`, so each reduction must lie in an `opaque` function.
    `refuses` sees the op's arguments as fake tensors, and gives the reason if it cannot take their shapes.
    """

    op: Callable[..., Any]
    call: Callable[..., Any]
    dtypes: tuple[torch.dtype, ...]
    refuses: Callable[..., str | None] = lambda *args: None

    @property
    def name(self) -> str:
        return self.call.__name__


def opaque(fake: Callable[..., Any], backward: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """Register a function, under its own name, as an op that `torch.compile` calls without tracing it.

    It returns new contiguous tensors, and `fake(*args)` empty ones like them. `backward(grads, outputs, *args)`
    is traced, and returns the gradients of the leading arguments; in `grads`, an unused output has None.
    """

    def register(forward: F) -> F:
        name = forward.__name__
        _LIBRARY.define(name + torch.library.infer_schema(forward, mutates_args=()))
        _LIBRARY.impl(name, forward, "CompositeExplicitAutograd")
        overload = getattr(torch.ops.plait_kernels, name).default
        torch.library.register_fake(overload, fake, lib=_LIBRARY)
        if backward is not None:
            torch.library.register_autograd(overload, _adapt(backward), setup_context=_save, lib=_LIBRARY)
        return cast(F, overload)

    return register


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
