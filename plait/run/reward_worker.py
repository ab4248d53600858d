"""The process in which users' code runs, on the main thread, and what it does for rewards. It imports no torch.

A request is a function and its `Arguments`, or None to ask which it requires. The answer is a value or a `Failure`.
"""

import asyncio
import importlib.util
import inspect
import json
import math
import pickle
import random
import signal
import sys
import traceback
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from plait.run import builtin_rewards, reaper
from plait.run.settings import suggest

CONVENTION = "A reward is f(prompts, completions, <columns>, **kwargs), and returns a number for each completion."
FROM_PYTHON = "python:"


class Function(NamedTuple):
    """Where to find a reward, a tool or an environment."""

    name: str
    file: Path | None = None
    slot: int | None = None  # among the functions that were given from Python
    per: str = "completion"  # what one call of a reward gets
    weight: float = 1.0
    kind: str = "reward"

    @property
    def builtin(self) -> bool:
        return self.file is None and self.slot is None

    def __str__(self) -> str:
        return f"{self.file}:{self.name}" if self.file else self.name if self.builtin else FROM_PYTHON + self.name


class Arguments(NamedTuple):
    values: dict[str, Any]
    seed: int | None  # for the global generators, where calls go to whichever worker is free


class Frozen(NamedTuple):
    """An environment between calls."""

    source: Function
    pickled: bytes

    @classmethod
    def of(cls, instance: object, source: Function) -> "Frozen":
        import cloudpickle  # type: ignore[import-untyped]

        return cls(source, cloudpickle.dumps(instance))

    def thaw(self) -> Any:
        _function(self.source, b"")  # its class is pickled by name
        return pickle.loads(self.pickled)


class Failure(NamedTuple):
    message: str
    traceback: str = ""
    completion: int | None = None  # among those of the call, if one is at fault
    crashed: bool = False  # by an exception or by death, so that any completion may be at fault


@dataclass
class Result:
    values: list[float | None] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)  # from `log_metric`
    extras: dict[str, list[Any]] = field(default_factory=dict)  # from `log_extra`

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """As plain values: the parent must be able to unpickle them without the user's modules."""
        self.extras.setdefault(str(column), []).extend(json.loads(json.dumps(list(values), default=_plain)))


def _respond(reward: Function, function: Any, arguments: Arguments | None, wait: Callable[[Any], Any]) -> Any:
    return _call(reward, function, arguments, wait) if arguments else _required(reward, function)


def serve(descriptor: int, respond: Callable[..., Any] = _respond) -> None:
    connection = Connection(descriptor)
    reaper.fork(connection.close)
    runner = asyncio.Runner()  # one loop for all calls, since clients that rewards keep are bound to theirs

    def wait(returned: Any) -> Any:
        return runner.run(returned) if inspect.iscoroutine(returned) else returned

    with suppress(EOFError, ConnectionError):
        pickled = connection.recv()
        while True:
            source, arguments = connection.recv()
            answer: object
            try:
                function = _function(source, pickled)
                if arguments and arguments.seed is not None:
                    _seed(arguments.seed)
                answer = respond(source, function, arguments, wait)
            except Refusal as error:
                answer = error.failure
            except BaseException as error:
                answer = describe(source, error)
            signal.alarm(0)  # one that the function left would end a later call
            connection.send(answer)


class Refusal(Exception):
    def __init__(self, message: str, completion: int | None = None) -> None:
        self.failure = Failure(message, completion=completion)


_unpickle = cache(pickle.loads)


def _seed(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


@cache
def import_file(file: Path) -> ModuleType:
    """Under its own name where that is free, so that its neighbours and its own pools can import it."""
    sys.path.insert(0, str(file.parent))
    taken = sys.modules.get(file.stem)
    if taken and getattr(taken, "__file__", None) == str(file):
        return taken
    name = f"{file.stem}_{zlib.crc32(bytes(file))}" if taken else file.stem
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _function(source: Function, pickled: bytes) -> Callable[..., Any]:
    if source.slot is not None:
        return _unpickle(pickled)[source.slot]
    members = vars(import_file(source.file.absolute()) if source.file else builtin_rewards)
    functions = {name: value for name, value in members.items() if callable(value)}
    if source.name not in functions:
        what = "class" if source.kind == "environment" else "function"
        raise Refusal(f"{source.file} has no {what} {source.name!r}.{suggest(source.name, functions)}")
    return functions[source.name]


def _required(reward: Function, function: Callable[..., Any]) -> list[str]:
    """The arguments that the reward cannot do without."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    sees_completions = _accepted(signature, dict.fromkeys(["completions", "completion_ids", "environments"]))
    if not sees_completions or any(p.kind is p.POSITIONAL_ONLY for p in required):
        raise Refusal(f"The reward {reward}{signature} has the wrong signature.\n{CONVENTION}")
    return [p.name for p in required]


def _accepted(signature: inspect.Signature, arguments: dict[str, Any]) -> dict[str, Any]:
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in signature.parameters}


def _call(reward: Function, function: Callable[..., Any], arguments: Arguments, wait: Callable[[Any], Any]) -> Result:
    result, count = Result(), len(arguments.values["completions"])
    values = arguments.values | {"log_metric": result.log_metric, "log_extra": result.log_extra}
    values = _accepted(inspect.signature(function), values)
    if "environments" in values:  # unless it is a column
        values["environments"] = [each.thaw() if isinstance(each, Frozen) else each for each in values["environments"]]
    returned = wait(function(**values))

    returned = returned.tolist() if hasattr(returned, "tolist") else returned
    if isinstance(returned, str | bytes | Mapping | set) or not isinstance(returned, Iterable):
        raise Refusal(f"The reward {reward} returned {returned!r:.60}, not a list with a number for each completion.")
    if len(returned := list(returned)) != count:
        raise Refusal(f"The reward {reward} returned {len(returned)} values for {count} completions.")
    for name, extra in result.extras.items():
        if len(extra) != count:
            raise Refusal(
                f"The reward {reward} gave log_extra {len(extra)} values of {name!r} for {count} completions."
            )
    result.values = [_number(reward, value, completion) for completion, value in enumerate(returned)]
    return result


def _number(reward: Function, value: Any, completion: int) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and not math.isinf(number := float(value)):
            return None if math.isnan(number) else number
    raise Refusal(
        f"The reward {reward} gave {value!r:.60} for a completion. Give a finite number, or None to skip it.",
        completion,
    )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def describe(source: Function, error: BaseException) -> Failure:
    """The exception, and its traceback from the user's first frame on."""
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), "<frozen importlib", str(Path(asyncio.__file__).parent))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    message = f"The {source.kind} {source} raised {type(error).__name__}: {' '.join(str(report).split()):.300}"
    return Failure(message, "".join(report.format()).rstrip()[-10_000:], crashed=True)
