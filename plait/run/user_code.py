"""How settings name users' functions, and how those that were given from Python reach a worker."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from plait.errors import PlaitError
from plait.run.reward_worker import FROM_PYTHON, Function


def locate(given: str | Callable[..., Any], slot: int, kind: str, advice: str) -> Function:
    """`given` is FILE.py:NAME, or the function at place `slot` of the setting `kind`. `advice` is for other text."""
    if not isinstance(given, str):
        return Function(_name(given), slot=slot, kind=kind)
    if given.startswith(FROM_PYTHON):
        raise PlaitError(f"The {kind} {given} was a function given from Python. Give it again there, as `{kind}=`.")
    file, _, name = given.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise PlaitError(f"Unknown {kind} {given!r}. {advice}")
    path = Path(os.path.expanduser(file))  # noqa: PTH111 (Path's can raise)
    if not path.is_file():
        raise PlaitError(f"Cannot find the {kind}'s file {file}.")
    return Function(name, path, kind=kind)


def pickle_functions(given: Sequence[Any], kind: str) -> bytes:
    """Together, so that they go on sharing their globals; by value, if they were defined in a script or a notebook."""
    if not (functions := {slot: each for slot, each in enumerate(given) if callable(each)}):
        return b""
    import cloudpickle  # type: ignore[import-untyped]

    try:
        return cloudpickle.dumps(functions)
    except Exception as error:  # any object's `__reduce__` may run
        raise PlaitError(
            f"Cannot send the {kind} {', '.join(map(_name, functions.values()))} to a worker process: {error}.\n"
            f"Create such an object inside the function, or give the {kind} as FILE.py:FUNC."
        ) from None


def _name(function: Any) -> str:
    function = getattr(function, "func", function)  # of a `functools.partial`
    return getattr(function, "__name__", type(function).__name__).strip("<>")
