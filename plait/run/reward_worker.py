"""The process in which users' reward code runs, on the main thread. It imports no torch.

A request is a reward and its arguments, or None to ask which it requires. The answer is a value or a `PlaitError`.
"""

import asyncio
import importlib.util
import inspect
import json
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from plait.errors import PlaitError
from plait.run import builtin_rewards
from plait.run.settings import suggest

CONVENTION = "A reward is f(prompts, completions, <columns>, **kwargs), and returns a number for each completion."


class Reward(NamedTuple):
    name: str
    file: Path | None  # None for a built-in one

    def __str__(self) -> str:
        return f"{self.file}:{self.name}" if self.file else self.name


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


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    _die_with_parent(connection)
    runner = asyncio.Runner()  # one loop for all calls, since clients that rewards keep are bound to theirs
    with suppress(EOFError, ConnectionError):
        while True:
            reward, arguments = connection.recv()
            try:
                connection.send(_required(reward) if arguments is None else _call(reward, arguments, runner))
            except PlaitError as error:
                connection.send(error)
            except (Exception, SystemExit) as error:
                connection.send(PlaitError(_describe(reward, error)))


def _die_with_parent(connection: Connection) -> None:
    """Standard input closes when the parent ends, however it ends. This process group then follows it.

    A process waits for that, not a thread: a reward that is stuck in C code never lets a thread run.
    """
    if os.fork() == 0:
        connection.close()
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


@cache
def _import(file: Path) -> ModuleType:
    """Under its own name where that is free, so that its neighbours and its own pools can import it."""
    sys.path.insert(0, str(file.parent))
    taken = sys.modules.get(file.stem)
    if taken and getattr(taken, "__file__", None) == str(file):
        return taken
    name = f"{file.stem}_{len(sys.modules)}" if taken else file.stem
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _function(reward: Reward) -> Callable[..., Any]:
    members = vars(_import(reward.file.absolute()) if reward.file else builtin_rewards)
    functions = {name: value for name, value in members.items() if callable(value)}
    if reward.name not in functions:
        raise PlaitError(f"{reward.file} has no function {reward.name!r}.{suggest(reward.name, functions)}")
    return functions[reward.name]


def _required(reward: Reward) -> list[str]:
    """Import the reward, and name the arguments that it cannot do without."""
    signature = inspect.signature(_function(reward))
    parameters = signature.parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    sees_completions = _accepted(signature, dict.fromkeys(["completions", "completion_ids"]))
    if not sees_completions or any(p.kind is p.POSITIONAL_ONLY for p in required):
        raise PlaitError(f"The reward {reward}{signature} has the wrong signature.\n{CONVENTION}")
    return [p.name for p in required]


def _accepted(signature: inspect.Signature, arguments: dict[str, Any]) -> dict[str, Any]:
    takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in signature.parameters}


def _call(reward: Reward, arguments: dict[str, Any], runner: asyncio.Runner) -> Result:
    function, result, count = _function(reward), Result(), len(arguments["completions"])
    arguments |= {"log_metric": result.log_metric, "log_extra": result.log_extra}
    returned = function(**_accepted(inspect.signature(function), arguments))
    if inspect.iscoroutine(returned):
        returned = runner.run(returned)

    returned = returned.tolist() if hasattr(returned, "tolist") else returned
    if isinstance(returned, str | bytes | Mapping | set) or not isinstance(returned, Iterable):
        raise PlaitError(
            f"The reward {reward} returned {returned!r:.60}, not a list with a number for each completion."
        )
    result.values = [_number(reward, value) for value in returned]
    if len(result.values) != count:
        raise PlaitError(f"The reward {reward} returned {len(result.values)} values for {count} completions.")
    return result


def _number(reward: Reward, value: Any) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and not math.isinf(number := float(value)):
            return None if math.isnan(number) else number
    raise PlaitError(
        f"The reward {reward} gave {value!r:.60} for a completion. Give a finite number, or None to skip it."
    )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _describe(reward: Reward, error: BaseException) -> str:
    """The exception, and the last line of the user's file that it passed through."""
    file = str(reward.file.absolute()) if reward.file else None
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = f"\nAt {reward.file}, line {frames[-1].lineno}: {frames[-1].line}" if frames else ""
    return f"The reward {reward} raised {type(error).__name__}: {' '.join(str(error).split()):.300}{place}"
