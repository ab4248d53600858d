"""Traced tensors within objects that are no pytrees, such as the KV cache that a `transformers` model returns."""

import copy
import gc
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

_SHARED = (type, ModuleType, FunctionType, BuiltinFunctionType, FrameType)  # `deepcopy` does not enter these


def tensors_within(value: Any) -> list[Tensor]:
    found, seen, stack = [], set(), [value]
    while stack:
        if id(item := stack.pop()) not in seen and not issubclass(type(item), _SHARED):
            seen.add(id(item))
            if issubclass(type(item), Tensor):
                found.append(item)
            else:
                stack += gc.get_referents(item)
    return found


def refilled(value: Any, tensors: list[Tensor], traced: list[Tensor], values: Iterator[Any]) -> Any:
    """A copy of `value` with the next `values` for the `traced` ones of its `tensors`. It shares the others."""
    return copy.deepcopy(value, {id(x): x for x in tensors} | {id(x): next(values) for x in traced})
