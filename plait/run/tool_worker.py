"""What a worker does for tools and environments. Between calls an environment is pickled, so any worker can go on."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from plait.run import reward_worker
from plait.run.reward_worker import Arguments, Failure, Frozen, Function, Refusal, describe

HOOKS = ("reset", "get_reward", "get_reply")  # an environment's other public methods are tools


class Offer(NamedTuple):
    schemas: list[dict[str, Any]]
    hooks: list[str]


class Answer(NamedTuple):
    text: str | None
    state: Frozen | None  # the environment after the call
    raised: Failure | None = None  # by a tool. `text` is then the exception's


def _answer(source: Function, function: Any, arguments: Arguments | None, wait: Callable[[Any], Any]) -> Any:
    """`arguments.values` is empty to ask for the `Offer`, and otherwise has `name`, `arguments` and `state`."""
    if arguments is None:
        return []
    if not (order := arguments.values):
        return _offer(source, function)
    name, instance = order["name"], None
    if source.kind == "environment":
        instance = order["state"].thaw() if order["state"] else function()
        function = getattr(instance, name)
    if instance is not None and name in HOOKS:
        given = order["arguments"]
        if not isinstance(text := wait(function(**given) if name == "reset" else function(given["text"])), str | None):
            raise Refusal(f"{name} of the environment {source} must return text or None, not {text!r:.60}.")
        return Answer(text, _freeze(source, instance))
    try:
        text, raised = str(wait(function(**order["arguments"]))), None
    except BaseException as error:
        text, raised = str(error), describe(source, error)
    return Answer(text, None if instance is None else _freeze(source, instance), raised)


serve = partial(reward_worker.serve, respond=_answer)


def _offer(source: Function, function: Any) -> Offer:
    if source.kind == "tool":
        if inspect.isclass(function):
            raise Refusal(f"The tool {source} is a class. Give it as --environment.")
        return Offer([_schema(function, str(source))], [])
    _freeze(source, instance := function())
    methods = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_")]
    if "reset" not in methods:
        raise Refusal(f"The environment {source} has no method `reset(self, **row)`.")
    tools = [_schema(getattr(instance, name), f"{source}.{name}") for name in methods if name not in HOOKS]
    return Offer(tools, [name for name in methods if name in HOOKS])


def _schema(function: Callable[..., Any], label: str) -> dict[str, Any]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise Refusal(
            f"Cannot describe the tool {label} to the model. {error}\n"
            "A tool needs type hints, and a docstring with a line for each argument under `Args:`."
        ) from None


def _freeze(source: Function, instance: object) -> Frozen:
    try:
        return Frozen.of(instance, source)
    except Exception as error:  # any object's `__reduce__` may run
        raise Refusal(
            f"The environment {source} must be picklable between calls: {error}.\n"
            "Keep connections and open files in a global of its module, or leave them out in `__getstate__`."
        ) from None
