"""Compares a kernel with the op that it implements: values, gradients, and bits across batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.kernels.kernel import Kernel
from plait.torch_private import defaults_filled, parameters_of

# The largest error, relative to the largest expected value: a few roundings, and in float32 a long sum's as well.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-6, torch.float16: 2**-9, torch.bfloat16: 2**-6}

# The parameters of ops whose first axis is the batch's.
PER_TOKEN = (
    *("x", "self", "input", "q", "k", "v", "cos", "sin", "positions", "indices"),
    *("hidden", "temperature", "targets", "uniform", "cut", "logprobs"),
)
BATCHES = (1, 2, 3, 5, 8, 13, 32, 57, 130, 520)


def check(
    kernel: Kernel, *args: Any, per_token: Sequence[str] = PER_TOKEN, used: Sequence[int] | None = None
) -> list[Tensor]:
    """Raise a `PlaitError` unless `kernel` is right on `args`. Gives its outputs, and then its gradients.

    The outputs in `used`, by default all, and the gradients of the arguments that require one, are compared with the
    op's in float64. If the kernel says that it is invariant, parts of the batch must give the bits that the whole
    gave: the arguments named in `per_token` are cut along their first axis.
    """
    args = defaults_filled(kernel.op, args)
    named = dict(zip(parameters_of(kernel.op), args, strict=True))
    dtype = args[0].dtype if args[0].is_floating_point() else torch.float32
    ours = differentiate(kernel.call, args, dtype, used)
    exact = differentiate(kernel.op, widened(args), dtype, used)
    gradients = [f"gradient for {name}" for name, x in named.items() if _wants_gradient(x)]
    outputs = [f"output {i}" for i in range(len(exact) - len(gradients))]
    if len(ours) != len(exact):
        raise PlaitError(f"{kernel.name} does not give the op's {len(outputs)} outputs.")
    usual = _listed(kernel.op(*tree.map(lambda x: x.detach().to("meta"), args)))
    for i, actual in zip(used or range(len(usual)), ours, strict=False):
        if actual.dtype != usual[i].dtype:
            raise PlaitError(
                f"{kernel.name}'s output {i} is {actual.dtype}, not {usual[i].dtype}.".replace("torch.", "")
            )
    for what, actual, expected in zip([*outputs, *gradients], ours, exact, strict=True):
        if problem := difference(actual, expected, dtype):
            raise PlaitError(f"{kernel.name}'s {what} {problem}.")
    if kernel.invariant:
        _check_invariance(kernel, named, per_token)
    return ours


def difference(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    """How `actual` is further from `expected` than a computation in `dtype` may be."""
    if actual.shape != expected.shape:
        return f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
    error = (actual.detach().double() - expected.detach()).abs().max()
    allowed = TOLERANCE[dtype] * expected.detach().abs().max() * expected.is_floating_point()
    return None if error <= allowed else f"is off by {error:.3g}, where {allowed:.3g} is allowed"


def differentiate(
    f: Callable[..., Any], args: Sequence[Any], dtype: torch.dtype, used: Sequence[int] | None = None
) -> list[Tensor]:
    """The outputs in `used`, then the gradients of the arguments that require one, for seeded cotangents."""
    outputs = _listed(f(*args))
    outputs = outputs if used is None else [outputs[i] for i in used]
    if not (leaves := [x for x in args if _wants_gradient(x)]):
        return outputs
    real = [x for x in outputs if x.requires_grad]
    seed = torch.Generator(outputs[0].device).manual_seed(1)
    cotangents = [torch.randn(x.shape, generator=seed, device=x.device).to(dtype).to(x.dtype) for x in real]
    return [*outputs, *torch.autograd.grad(real, leaves, cotangents, materialize_grads=True)]


def widened(args: Sequence[Any]) -> list[Any]:
    return [
        x.detach().double().requires_grad_(x.requires_grad) if isinstance(x, Tensor) and x.is_floating_point() else x
        for x in args
    ]


def _wants_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _listed(outputs: Any) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


@torch.no_grad()
def _check_invariance(kernel: Kernel, named: dict[str, Any], per_token: Sequence[str]) -> None:
    cut = [name for name, x in named.items() if name in per_token and isinstance(x, Tensor)]
    if not cut or (count := len(named[cut[0]])) < 2:
        raise PlaitError(f"To check that {kernel.name} is invariant, give it several tokens, named in `per_token`.")
    whole = _listed(kernel.call(*named.values()))
    for rows in _parts(count, from_start="segments" in named):
        part = named | {name: named[name][rows].clone() for name in cut}
        if "segments" in named:
            start, length, offset = named["segments"].unbind(1)
            part["segments"] = torch.stack(
                [start.clamp(max=rows.stop), length.minimum(rows.stop - start).relu(), offset], 1
            )
        for alone, together in zip(_listed(kernel.call(*part.values())), whole, strict=True):
            if not torch.equal(alone, together[rows]):
                raise PlaitError(
                    f"{kernel.name} is not batch-invariant: rows {rows.start} to {rows.stop - 1} get other bits "
                    f"alone than among {count}. Fix that, or declare it with invariant=False."
                )


def _parts(count: int, from_start: bool) -> Iterator[slice]:
    """A token needs the ones before it in attention, so there only later ones are taken away."""
    for size in BATCHES:
        if size < count:
            yield slice(0, size)
            if not from_start:
                yield slice(count - size, count)
