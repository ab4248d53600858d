"""Turns a plain PyTorch function into an op: one node in a trace, and the function itself everywhere else."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("plait", "FRAGMENT")

TYPES_ONLY = ContextVar("types_only", default=False)


@contextmanager
def types_only(wanted: bool) -> Iterator[None]:
    """For a trace that keeps ops whole: a reference need only give the right type, and may skip its work."""
    before = TYPES_ONLY.set(wanted)
    try:
        yield
    finally:
        TYPES_ONLY.reset(before)


class Eager:
    """A node's target that is no op: Python calls it, between compiled regions. Its result is a list."""

    @property
    def __name__(self) -> str:
        return re.sub(r"(?<=.)([A-Z])", r"_\1", type(self).__qualname__).lower()


def op(reference: F) -> F:
    """Define `plait::<name>` to mean `reference`. Autograd and the `torch.func` transforms see through it."""
    name = reference.__name__
    _LIBRARY.define(name + torch.library.infer_schema(reference, mutates_args=()))
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        _LIBRARY.impl(name, reference, key)
    overload = getattr(torch.ops.plait, name).default
    overload.__doc__ = reference.__doc__
    return cast(F, overload)
