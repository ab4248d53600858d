"""Watches a function while it is traced, for what the trace itself would lose."""

import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from plait.errors import PlaitError
from plait.torch_private import in_custom_function, is_custom_function_call, recording_graph, transforms_active


class UsesTransforms(BaseException):
    """The function calls a `torch.func` transform, which only a trace below autograd sees through."""


class Observer(TorchFunctionMode):
    """Marks the nodes at which gradients stop, and refuses a custom backward, which a trace would silently drop."""

    def __init__(self, whole_ops: bool) -> None:
        self.whole_ops, self.graph = whole_ops, recording_graph()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if in_custom_function():
            raise _custom_backward(_forward_owner())
        if is_custom_function_call(func):
            raise _custom_backward(args[0].__name__)
        if self.whole_ops and transforms_active():
            raise UsesTransforms
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            func = Tensor.detach
        stops = not torch.is_grad_enabled() or func in (Tensor.detach, torch.detach)
        last = next(iter(reversed(self.graph.nodes)), None)
        out = func(*args, **(kwargs or {}))
        for node in reversed(self.graph.nodes) if stops else ():
            if node is last:
                break
            node.meta["stops_gradient"] = True
        return out


def user_line(frames: traceback.StackSummary) -> str:
    """Where the innermost of `frames` that is not the compiler's stands."""
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    frame = [frame for frame in frames if not frame.filename.startswith(ours)][-1]
    return f"{frame.filename}:{frame.lineno}"


def _forward_owner() -> str:
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    names = (code.co_qualname.split(".")[-2:][0] for code in codes if code.co_name == "forward")
    return next(names, "a torch.autograd.Function")


def _custom_backward(name: str) -> PlaitError:
    return PlaitError(
        f"jit cannot keep the custom backward of {name}, at {user_line(traceback.extract_stack())}. "
        "Define it with torch.library.custom_op instead."
    )
