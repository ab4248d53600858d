"""`value_and_grad`, and the micro-batches over which it accumulates."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from numbers import Number
from typing import Any, Generic, TypeVar

import torch
from torch import SymFloat, SymInt, Tensor

from plait import tree
from plait.errors import PlaitError
from plait.fx.graph import Region
from plait.fx.scope import Like, enter, leave, staging
from plait.torch_private import transforms_active

T = TypeVar("T")

_differentiating = ContextVar("differentiating", default=False)


class Microbatches(Generic[T]):
    """Parts of a batch. `value_and_grad` sums over them in a loop, whose length is not part of a trace.

    With no parts the sums are zero, and `like` shows what a part would look like.
    """

    def __init__(self, items: Iterable[T], like: T | None = None) -> None:
        self.items = tuple(items)
        if not self.items and like is None:
            raise PlaitError("Microbatches needs at least one part, or an example of one as `like`.")
        self.like = self.items[0] if self.items else like

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Microbatches has no {name!r}. Give it to value_and_grad, or loop over its parts.")

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)


@dataclass(frozen=True)
class TracedMicrobatches:
    """`Microbatches` in a trace: `handle` stands for all the parts, and `likes` for the tensors of `like`."""

    handle: Tensor
    like: Any
    likes: list[Like]

    def __iter__(self) -> Iterator[Any]:
        raise PlaitError("Under jit, only value_and_grad can loop over micro-batches.")


@dataclass(frozen=True, eq=False)
class Gradient(Region):
    """`(inputs, parts, captured) -> [value, *aux, gradients]`. The body takes the inputs, then one part's tensors."""

    merge: Callable[[list[Tensor], list[Tensor]], list[Tensor]]
    results: list[Like]

    def __call__(self, inputs: list[Tensor], parts: list[list[list[Tensor]]], captured: list[Any]) -> list[Any]:
        out, grads = accumulate(
            lambda xs, part: self.body(*xs, *part, *captured), inputs, parts[0] if parts else [[]], self.merge
        )
        return [*(out or [like.empty().zero_() for like in self.results]), grads]


def accumulate(
    f: Callable[[list[Tensor], Any], Any], inputs: list[Tensor], parts: Sequence[Any], merge: Callable[[Any, Any], Any]
) -> tuple[Any, list[Tensor]]:
    """Merge `f(inputs, part)` over the parts, and sum the gradients of its first item in place."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    total = None
    for part in parts:
        with _autograd():
            out = f(leaves, part)
            if out[0].requires_grad and leaves:
                out[0].backward(inputs=leaves)
        out = tree.map(Tensor.detach, out)
        total = out if total is None else merge(total, out)
    return total, [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]


def value_and_grad(
    f: Callable[..., Any], argnums: int = 0, has_aux: bool = False, merge: Callable[[Any, Any], Any] | None = None
) -> Callable[..., Any]:
    """Make a function that gives `(f(*args), gradient for args[argnums])`; with `has_aux`, `f` gives `(value, aux)`.

    If an argument is `Microbatches`, `f` gets one part at a time. Values and gradients are then summed, and so is
    aux unless `merge(aux, aux)` says otherwise.
    """

    if not isinstance(argnums, int):
        raise PlaitError("argnums is one position. To differentiate several arguments, pass them as one tuple.")

    def merged(a: tuple[Tensor, Any], b: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        return a[0] + b[0], (merge or partial(tree.map, operator.add))(a[1], b[1])

    @wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if transforms_active():
            raise PlaitError("value_and_grad cannot run under a torch.func transform. Use torch.func.grad_and_value.")
        inputs = tree.named_tensors({"params": args[argnums]})
        leaves, shape = tree.flatten(args[argnums])
        if not inputs or any(map(tree.hides_tensors, leaves)) or not all(map(torch.is_floating_point, inputs.values())):
            raise PlaitError(
                "value_and_grad differentiates with respect to floating-point tensors only: "
                "alone, or in lists, tuples, dicts and classes decorated with plait.tree.node."
            )
        rest, structure = tree.flatten((args[:argnums], args[argnums:][1:], kwargs))
        batches = [leaf for leaf in rest if isinstance(leaf, Microbatches | TracedMicrobatches)]
        if len(batches) > 1:
            raise PlaitError("value_and_grad takes at most one Microbatches.")
        batch = batches[0] if batches else None

        def call(inputs: list[Tensor], part: Any) -> tuple[Tensor, Any]:
            before, after, named = tree.unflatten([part if leaf is batch else leaf for leaf in rest], structure)
            out = f(*before, tree.refill(args[argnums], inputs), *after, **named)
            value, aux = out if has_aux and isinstance(out, tuple | list) else (out, None)
            if not isinstance(value, Tensor) or value.ndim or has_aux == (value is out):
                raise PlaitError(
                    "value_and_grad needs a function that returns a scalar, or (scalar, aux) with has_aux."
                )
            if batch is not None and any(isinstance(x, Number | SymInt | SymFloat) for x in tree.flatten(aux)[0]):
                raise PlaitError("A Python number in aux cannot be merged over micro-batches. Make it a tensor.")
            return value, aux

        (value, aux), grads = (_stage if staging() else _run)(call, inputs, batch, merged)
        blank = tree.unflatten([leaf if isinstance(leaf, Tensor) else None for leaf in leaves], shape)
        return (value, aux) if has_aux else value, tree.refill(blank, grads)

    return differentiated


@contextmanager
def _autograd() -> Iterator[None]:
    """Turn autograd on, or say why the gradients would be zeros. An inner `value_and_grad` gives constants."""
    if torch.is_inference_mode_enabled():
        raise PlaitError("value_and_grad cannot run in inference mode. Use torch.no_grad instead.")
    if _differentiating.get():
        raise PlaitError("value_and_grad cannot be nested. Use torch.func.grad for the inner derivative.")
    token = _differentiating.set(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        _differentiating.reset(token)


def _run(call: Callable[..., Any], named: dict[str, Tensor], batch: Any, merge: Callable[..., Any]) -> tuple[Any, Any]:
    inputs = list(named.values())
    out, grads = accumulate(call, inputs, [None] if batch is None else batch.items, merge)
    return out or tree.map(torch.zeros_like, call(inputs, batch.like)), grads


def _stage(
    call: Callable[..., Any], named: dict[str, Tensor], batch: Any, merge: Callable[..., Any]
) -> tuple[Any, Any]:
    inputs = list(named.values())
    if isinstance(batch, Microbatches):
        raise PlaitError("Under jit, Microbatches must be an argument of the compiled function.")
    likes = [Like.of(x) for x in inputs]
    labels = [*named, *(tree.named_tensors({"part": batch.like}) if batch else ())]
    given = enter(likes + (batch.likes if batch else []), labels)
    with _autograd():
        out = call(given[: len(inputs)], tree.refill(batch.like, given[len(inputs) :]) if batch else None)
    results = [Like.of(leaf) for leaf in tree.tensors(out)]
    if batch and not all(isinstance(size, int) for like in results for size in like.shape or ()):
        raise PlaitError("The aux of a micro-batch cannot have a shape that differs from one micro-batch to another.")

    def merge_leaves(a: list[Tensor], b: list[Tensor]) -> list[Tensor]:
        return tree.tensors(tree.map(lambda _, leaf: leaf, out, merge(tree.refill(out, a), tree.refill(out, b))))

    region = partial(Gradient, merge=merge_leaves, results=results)
    *values, grads = leave(region, tree.tensors(out), (inputs, [batch.handle] if batch else []), [*results, likes])
    return tree.refill(out, values), grads
