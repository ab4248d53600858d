"""The tools and the environment of a run: which there are, and the workers in which they are called."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from plait.errors import PlaitError
from plait.run.data import Data
from plait.run.reward_pool import IMPORT_SECONDS, Pool, answer_of
from plait.run.reward_worker import Arguments, Failure, Frozen, Function
from plait.run.settings.episodes import EpisodeSettings
from plait.run.user_code import locate, pickle_functions


def parse_tools(settings: EpisodeSettings) -> dict[str, list[Function]]:
    """By setting."""
    given: dict[str, Any] = {"tool": settings.tool or [], "environment": filter(None, [settings.environment])}
    advice = {"tool": "Give FILE.py:FUNC.", "environment": "Give FILE.py:CLASS."}
    return {kind: [locate(each, i, kind, advice[kind]) for i, each in enumerate(given[kind])] for kind in given}


class Tools:
    """It is false if there are none, and no environment. `sources` and `schemas` are filled by `check`."""

    def __init__(self, settings: EpisodeSettings, say: Callable[[str], None]) -> None:
        self.settings, self._say, parsed = settings, say, parse_tools(settings)
        self._given, self.environment = parsed["tool"] + parsed["environment"], next(iter(parsed["environment"]), None)
        self._pool = Pool(settings.tool_workers, pickle_functions(settings.tool or [], "tool"), say, "tool_worker")
        self.sources: dict[str, Function] = {}  # by the name that the model calls
        self.schemas: list[dict[str, Any]] = []
        self.hooks: list[str] = []
        self._warned: set[object] = set()

    def __bool__(self) -> bool:
        return bool(self._given)

    def close(self) -> None:
        self._pool.close()

    def check(self, data: Data) -> None:
        """Refuse what cannot be imported or described, and prompts that are no chats."""
        for row in range(len(data.rows)) if self else ():
            if isinstance(data.prompt(row), str):
                raise PlaitError(f"{data.where(row)}: tools and environments need a chat, not plain text. Add --chat.")
        for source in () if self.schemas or self.hooks else self._given:
            offer = answer_of(self._pool.submit(source, Arguments({}, 0), IMPORT_SECONDS))
            if offer is None:
                raise PlaitError(f"Making the {source.kind} {source} has not ended after {IMPORT_SECONDS} s.")
            if isinstance(offer, Failure):
                raise PlaitError(f"{offer.message}\n{offer.traceback}".rstrip())
            for name in (schema["function"]["name"] for schema in offer.schemas):
                if name in self.sources:
                    raise PlaitError(f"Two tools are called {name}: in {self.sources[name]} and {source}. Rename one.")
                self.sources[name] = source
            self.schemas += offer.schemas
            self.hooks += offer.hooks

    def submit(
        self, name: str, arguments: dict[str, Any], state: Frozen | None, seed: int, abandoned: Callable[[], bool]
    ) -> Future[Any]:
        """Call a tool or a hook. The future holds an `Answer`, a `Failure`, or None after a timeout."""
        source = self.sources.get(name, self.environment)
        assert source
        order = {"name": name, "arguments": arguments, "state": state if source is self.environment else None}
        return self._pool.submit(source, Arguments(order, seed), self.settings.tool_timeout, abandoned)

    def warn_once(self, about: object, text: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            self._say(f"Warning: {text}")
