"""`jit`: trace a pure function, run passes over it, and compile it."""

import functools
import inspect
import itertools
import logging
import time
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plait import heap
from plait.errors import PlaitError
from plait.fx.compile import compile_graph
from plait.fx.donation import donate
from plait.fx.graph import outputs
from plait.fx.lowered import Lowered
from plait.fx.observer import refuse_autocast
from plait.fx.program import Pass, Program
from plait.fx.scope import tracing
from plait.fx.signature import Call
from plait.fx.trace import Trace, trace
from plait.sharding import Layout, Mesh, Sharded, layouts, mesh_of
from plait.target import Target
from plait.torch_private import transforms_active

log = logging.getLogger("plait.fx")

MANY_PROGRAMS = 8


class Jitted:
    """A compiled function. It keeps one program for each kind of call that it has seen."""

    def __init__(
        self, f: Callable[..., Any], pipeline: Sequence[Pass], donate: Sequence[str], atomic: bool, target: str | None
    ) -> None:
        functools.update_wrapper(self, f, updated=())
        self.f, self.pipeline, self.donate, self.atomic, self.target = f, pipeline, donate, atomic, target
        self.name, self.parameters = _name(f), inspect.signature(f)
        for name in donate:
            if name not in self.parameters.parameters:
                raise PlaitError(f"Cannot donate {name!r}: {self.name} has no such parameter.")
        self.programs: list[tuple[Trace, Callable[..., list[Any]]]] = []

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it takes its instance as a constant."""
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tracing() or transforms_active():
            return self.f(*args, **kwargs)
        refuse_autocast()
        call = self._bind(args, kwargs)
        for traced, run in self.programs:
            if traced.signature.admits(call):
                return _run(traced, run, call)
        if (
            mesh_of(call.arguments).size > 1
            and torch.is_grad_enabled()
            and any(x.requires_grad for x in call.examples())
        ):
            raise PlaitError("Autograd cannot reach into a sharded function. Use plait.value_and_grad inside it.")

        if len(self.programs) == MANY_PROGRAMS:
            warnings.warn(
                f"{self.name} has been compiled {MANY_PROGRAMS} times. Each new value of a Python number compiles "
                "again, so pass those that change as tensors.",
                stacklevel=2,
            )
        log.info("Compiling %s", self.name, extra={"compiling": True})
        started = time.perf_counter()
        try:
            with heap.growing():
                traced, lowered = self._lower(call, self.target, mesh_of(call.arguments), call.layouts)
                lowered.program.mesh.connect()
                if self.atomic:  # the donated state is updated again and again, with temporaries of about its size
                    donated = (call.inputs[i] for i in traced.donations.values())
                    heap.retain(self, 2 * sum(x.nbytes for x in donated if x.is_cpu))
                self.programs.append((traced, compile_graph(lowered.program.graph)))
                return _run(*self.programs[-1], call)
        finally:
            log.info(
                "The first call of %s took %.1f s", self.name, time.perf_counter() - started, extra={"compiling": False}
            )

    def lower(
        self,
        *args: Any,
        target: str | None = None,
        mesh: Mesh | None = None,
        axes: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Lowered:
        """The program for these arguments, which are neither run nor donated, and may be fake tensors.

        `target` need not be this machine. With a `mesh`, which needs no processes, whole arguments are taken as
        `plait.shard` would spread them; `axes` has the logical axes of any that do not know their own, by name.
        """
        call = self._bind(args, kwargs)
        spread = call.layouts
        if mesh is not None and not any(spread):
            named = [layouts(value, mesh, (axes or {}).get(name)) for name, value in call.arguments.items()]
            rest = itertools.chain(*named)
            spread = [next(rest) if isinstance(x, Tensor) else None for x in call.inputs]
        elif mesh not in (None, mesh_of(call.arguments)):
            raise PlaitError(f"These arguments are sharded for {mesh_of(call.arguments)}. Lower whole ones for {mesh}.")
        return self._lower(call, target or self.target, mesh or mesh_of(call.arguments), spread)[1]

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        bound = self.parameters.bind(*args, **kwargs)
        bound.apply_defaults()
        return Call(dict(bound.arguments))

    def _lower(self, call: Call, target: str | None, mesh: Mesh, spread: list[Layout | None]) -> tuple[Trace, Lowered]:
        def f(arguments: dict[str, Any]) -> Any:
            bound = inspect.BoundArguments(self.parameters, arguments)
            return self.f(*bound.args, **bound.kwargs)

        earlier = [traced.signature.pattern for traced, _ in self.programs if traced.signature.kind == call.kind]
        traced = trace(f, call, call.pattern(earlier), self.donate)
        if not traced.signature.admits(call):
            raise PlaitError(
                "These micro-batches cannot share one program. Pad each axis that varies to a size of 2 or more, "
                "do not branch on its size, and read it with x.shape[0]: len(x) and int() fix it."
            )
        given = tuple(each.splits if each else () for each in spread)
        returned = {i: given[j] for i, j in traced.donations.items()}
        hardware = Target.parse(target) if target else Target.of(call.device())
        program = Program(traced.graph, hardware, (), mesh, given, returned)
        stages = {"trace": program}
        for rewrite in self.pipeline:
            program = stages[_name(rewrite)] = rewrite(program)
        if mesh.size > 1:
            traced = _sharded_results(traced, program, spread)
        if traced.donations:
            stages["donate"] = donate(program, traced.donations, self.atomic)
        return traced, Lowered(stages, self.name)


def _sharded_results(traced: Trace, program: Program, spread: list[Layout | None]) -> Trace:
    if not program.local:
        raise PlaitError("A function of sharded arguments needs the pass `shard` in its pipeline.")
    kinds = [
        Layout(program.mesh, tuple(node.meta["val"].shape), how) if (how := program.returned[i]) else None
        for i, node in enumerate(outputs(traced.graph))
    ]
    for i, j in traced.donations.items():
        kinds[i] = spread[j]

    def rebuild(values: Sequence[Any]) -> Any:
        return traced.rebuild([Sharded(x, kind) if kind else x for x, kind in zip(values, kinds, strict=True)])

    return replace(traced, rebuild=rebuild)


def _name(f: Callable[..., Any]) -> str:
    return _name(f.func) if isinstance(f, functools.partial) else getattr(f, "__name__", type(f).__name__)


def _run(traced: Trace, run: Callable[..., list[Any]], call: Call) -> Any:
    return traced.rebuild(run(*call.values(), *traced.constants))


def jit(
    f: Callable[..., Any] | None = None,
    *,
    pipeline: Sequence[Pass] = (),
    donate: str | Sequence[str] = (),
    atomic: bool = True,
    target: str | None = None,
) -> Any:
    """Compile a pure function of pytrees. Leaves that are not tensors are constants of the program.

    The arguments named in `donate` are overwritten with the part of the result that looks like them. That happens
    in one last step, so after an error or an interrupt they are whole: all old, or all new. `atomic=False` gives
    up that promise, for scratch buffers such as a KV cache, which are then written as the program goes.
    """
    if f is None:
        return functools.partial(jit, pipeline=pipeline, donate=donate, atomic=atomic, target=target)
    return Jitted(f, pipeline, (donate,) if isinstance(donate, str) else tuple(donate), atomic, target)
