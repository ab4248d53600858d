"""Watches a function while it is traced, for what the trace itself would lose."""

import inspect
import itertools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from plait import tree
from plait.errors import PlaitError
from plait.fx.scope import Like
from plait.fx.source import torch_call, user_line
from plait.torch_private import (
    Recording,
    autocast_active,
    dynamo_errors,
    in_custom_function,
    is_custom_function_call,
    transforms_active,
)

DETACH = torch.ops.aten.detach.default
_DATA: Any = Tensor.data


class UsesTransforms(BaseException):
    """The function uses a `torch.func` transform or autocast, which only a trace below autograd sees through."""


class Observer(TorchFunctionMode):
    """Marks each node with its line and whether gradients stop there, and refuses what would be silently dropped."""

    def __init__(self, whole_ops: bool) -> None:
        self.whole_ops, self.recording = whole_ops, Recording()

    def __exit__(self, kind: Any, error: Any, raised: Any) -> None:
        super().__exit__(kind, error, raised)
        if isinstance(error, dynamo_errors()):  # `torch.cond` and its kin compile their branches by themselves
            what, line = torch_call(raised), user_line(raised)
            raise PlaitError(
                f"jit cannot trace {what}, at {line}. Use torch.where for a choice, and plait.scan for a loop."
            ) from None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        _refuse_untraceable(func, args, kwargs)
        if self.whole_ops and (transforms_active() or autocast_active()):
            self.whole_ops = False  # the transform's clean-up comes through here too, and must not be stopped
            raise UsesTransforms
        if self.whole_ops and func is torch.autograd.grad:  # the transforms call it too, and are traced below it
            raise _untraceable("torch.autograd.grad", "plait.value_and_grad or torch.func.grad")
        if func == _DATA.__get__:
            func = Tensor.detach
        stops = not torch.is_grad_enabled() or func in (Tensor.detach, torch.detach)
        nodes = self.recording.graph.nodes
        last = next(iter(reversed(nodes)), None)
        with self.recording.keeping_sources(tree.tensors((args, kwargs))):
            out = func(*args, **kwargs)
        for node in itertools.takewhile(lambda node: node is not last, reversed(nodes)):
            node.meta["source"] = user_line()
            # Only a trace below autograd holds the `detach` nodes of its bookkeeping.
            node.meta["stops_gradient"] = stops or (self.whole_ops and node.target is DETACH)
        if not self.whole_ops and getattr(func, "namespace", None) == "plait":
            next(iter(reversed(nodes))).meta["ends_reference"] = func
        return out


def _refuse_untraceable(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    if in_custom_function():
        raise _custom_backward(_forward_owner())
    if is_custom_function_call(func):
        raise _custom_backward(args[0].__name__)
    if func in (Tensor.backward, torch.autograd.backward):
        raise _untraceable("backward()", "plait.value_and_grad")
    if func == _DATA.__set__ and not _same_memory(*args):  # `x.data -= y` ends by assigning x its own data
        raise _untraceable("an assignment to .data", "copy_")
    if func in (Tensor.numpy, Tensor.__array__):
        raise _untraceable("a conversion to NumPy", "PyTorch's ops, or torch.library.custom_op")
    if kwargs.get("generator") is not None:
        raise _untraceable("a torch.Generator", "the global one, or pass the random numbers in")


def refuse_autocast() -> None:
    if autocast_active():
        raise PlaitError("jit does not follow a torch.autocast around it. Enter autocast inside the function.")


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage() and str(Like.of(a)) == str(Like.of(b))


def _untraceable(what: str, remedy: str) -> PlaitError:
    return PlaitError(f"jit cannot trace {what}, at {user_line()}. Use {remedy}.")


def _forward_owner() -> str:
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    names = (code.co_qualname.split(".")[-2:][0] for code in codes if code.co_name == "forward")
    return next(names, "a torch.autograd.Function")


def _custom_backward(name: str) -> PlaitError:
    return PlaitError(
        f"jit cannot keep the custom backward of {name}, at {user_line()}. "
        "Define it with torch.library.custom_op instead."
    )
