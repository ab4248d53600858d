"""`jit`: trace a pure function, run passes over it, and compile it."""

import difflib
import functools
import inspect
import logging
import time
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from plait.errors import PlaitError
from plait.fx import dump
from plait.fx.compile import compile_graph
from plait.fx.donation import donate
from plait.fx.observer import refuse_autocast
from plait.fx.program import Pass, Program
from plait.fx.scope import tracing
from plait.fx.signature import Call
from plait.fx.trace import Trace, trace
from plait.target import Target
from plait.torch_private import transforms_active

log = logging.getLogger("plait.fx")

MANY_PROGRAMS = 8


@dataclass(frozen=True)
class Lowered:
    """A function's program after each stage: `trace`, each pass by its name, and `donate` if it donates."""

    stages: dict[str, Program]

    @property
    def program(self) -> Program:
        return list(self.stages.values())[-1]

    def text(self, stage: str | None = None) -> str:
        """The graph after `stage`, by default the last."""
        if stage is not None and stage not in self.stages:
            raise PlaitError(f"There is no stage {stage!r}. The stages are {', '.join(self.stages)}.")
        return dump.text(self.stages[stage] if stage else self.program)

    def diff(self, stage: str) -> str:
        """What `stage` changed."""
        after, names = self.text(stage), list(self.stages)
        earlier = names[max(names.index(stage) - 1, 0)]
        return "".join(
            difflib.unified_diff(self.text(earlier).splitlines(True), after.splitlines(True), earlier, stage)
        )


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

        if len(self.programs) == MANY_PROGRAMS:
            warnings.warn(
                f"{self.name} has been compiled {MANY_PROGRAMS} times. Each new value of a Python number compiles "
                "again, so pass those that change as tensors.",
                stacklevel=2,
            )
        log.info("Compiling %s", self.name, extra={"compiling": True})
        started = time.perf_counter()
        try:
            traced, lowered = self._lower(call, self.target)
            self.programs.append((traced, compile_graph(lowered.program.graph)))
            return _run(*self.programs[-1], call)
        finally:
            log.info(
                "The first call of %s took %.1f s", self.name, time.perf_counter() - started, extra={"compiling": False}
            )

    def lower(self, *args: Any, target: str | None = None, **kwargs: Any) -> Lowered:
        """The program for these arguments, which are neither run nor donated. `target` need not be this machine."""
        return self._lower(self._bind(args, kwargs), target or self.target)[1]

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        bound = self.parameters.bind(*args, **kwargs)
        bound.apply_defaults()
        return Call(dict(bound.arguments))

    def _lower(self, call: Call, target: str | None) -> tuple[Trace, Lowered]:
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
        program = Program(traced.graph, Target.parse(target) if target else Target.of(call.device()))
        stages = {"trace": program}
        for rewrite in self.pipeline:
            program = stages[_name(rewrite)] = rewrite(program)
        if traced.donations:
            stages["donate"] = donate(program, traced.donations, self.atomic)
        return traced, Lowered(stages)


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
