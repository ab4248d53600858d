"""Scores completions with reward functions in TRL's convention, in a worker process that can be killed."""

import importlib.util
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from plait.errors import PlaitError
from plait.run import builtin_rewards
from plait.run.data import Data
from plait.run.reward_worker import CONVENTION, Result, Reward
from plait.run.settings import EvalSettings, suggest

IMPORT_SECONDS = 600  # a reward's file may load a model
PROVIDED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
# Not `multiprocessing.Process`, which would import the caller's main module again, and torch with it.
WORKER = "import sys; sys.path[:] = sys.argv[2:]; from plait.run.reward_worker import serve; serve(int(sys.argv[1]))"


@dataclass(frozen=True)
class Scores:
    """Every list has an entry for each completion, and None stands for unscored."""

    by_reward: dict[str, list[float | None]]
    metrics: dict[str, float]
    extras: dict[str, list[Any]]
    timeouts: int

    @property
    def totals(self) -> list[float | None]:
        columns = (
            [value for value in each if value is not None] for each in zip(*self.by_reward.values(), strict=True)
        )
        return [sum(values) if values else None for values in columns]


def parse_reward(text: str) -> Reward:
    if text == "math" and not importlib.util.find_spec("math_verify"):
        raise PlaitError("The math reward needs plait's `math` extra. Install it with: pip install math-verify")
    if text in builtin_rewards.NAMES:
        return Reward(text, None)
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        hint = suggest(text, builtin_rewards.NAMES)
        raise PlaitError(f"Unknown reward {text!r}. Give {', '.join(builtin_rewards.NAMES)} or FILE.py:FUNC.{hint}")
    path = Path(os.path.expanduser(file))  # noqa: PTH111 (Path's can raise)
    if not path.is_file():
        raise PlaitError(f"Cannot find the reward's file {file}.")
    return Reward(name, path)


class Rewards:
    """The rewards of `settings`, summed. `say` gets warnings, and whatever the rewards print."""

    def __init__(self, settings: EvalSettings, say: Callable[[str], None]) -> None:
        self.settings, self.say = settings, say
        self.rewards: dict[str, Reward] = {}
        for reward in map(parse_reward, settings.reward):
            taken = reward.name in self.rewards
            self.rewards[f"{reward.name}#{len(self.rewards) + 1}" if taken else reward.name] = reward
        self._worker: _Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._worker:
            self._worker.kill()
        self._worker = None

    def check(self, data: Data) -> None:
        """Refuse a reward that cannot be imported, or that needs what `data` lacks."""
        for reward in self.rewards.values():
            if reward.file is None:
                self._check_answers(reward, data)
            sources = self._sources(reward, data)
            for name in self._required(reward):
                if name in PROVIDED:
                    continue
                if name not in sources:
                    raise PlaitError(
                        f"The reward {reward} takes {name!r}, but the columns of {data.path} are {data.columns}."
                        f"{suggest(name, [*sources, *PROVIDED])}\n{CONVENTION}"
                    )
                if lacking := [i for i, row in enumerate(data.rows) if sources[name] not in row]:
                    self.say(
                        f"Warning: {reward} gets None for {sources[name]!r} from {len(lacking)} rows that lack it. "
                        f"The first is {data.where(lacking[0])}."
                    )

    def score(
        self, data: Data, rows: Sequence[int], texts: Sequence[str], ids: Sequence[list[int]], state: SimpleNamespace
    ) -> Scores:
        """Call each reward once. `rows`, `texts` and `ids` have an entry per completion; `state` is `trainer_state`."""
        prompts = [data.prompt(row) for row in rows]
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        given = {"prompts": prompts, "completions": completions, "completion_ids": list(ids), "trainer_state": state}
        results, timeouts = {}, 0
        for name, reward in self.rewards.items():
            sources = self._sources(reward, data)
            columns = {key: [data.rows[row].get(column) for row in rows] for key, column in sources.items()}
            self._required(reward)  # after a restart, the import must not count against the call
            try:
                results[name] = self._ask(reward, columns | given, self.settings.reward_timeout)
            except TimeoutError:
                results[name], timeouts = Result([None] * len(rows)), timeouts + 1
                self.say(
                    f"Warning: the reward {reward} was stopped after {self.settings.reward_timeout:g} s, "
                    f"and left {len(rows)} completions unscored. --reward-timeout sets the limit."
                )
        return _combine(results, len(rows), timeouts)

    def _sources(self, reward: Reward, data: Data) -> dict[str, str]:
        """The column behind each keyword argument."""
        answer = {"answer": self.settings.answer_field} if self.settings.answer_field in data.columns else {}
        return answer | {column: column for column in data.columns if column != "prompt"} if reward.file else answer

    def _check_answers(self, reward: Reward, data: Data) -> None:
        field = self.settings.answer_field
        for i, row in enumerate(data.rows):
            if field not in row:
                raise PlaitError(
                    f"{data.where(i)}: the {reward} reward finds no column {field!r} among {list(row)}. "
                    "Name the answer's with --answer-field."
                )
            if not isinstance(row[field], str | int | float) or row[field] != row[field]:  # NaN is an empty cell
                raise PlaitError(f"{data.where(i)}: the {reward} reward needs text or a number in {field!r}.")

    def _required(self, reward: Reward) -> list[str]:
        try:
            return self._ask(reward, None, IMPORT_SECONDS)
        except TimeoutError:
            raise PlaitError(f"Importing the reward {reward} has not ended after {IMPORT_SECONDS} s.") from None

    def _ask(self, reward: Reward, arguments: dict[str, Any] | None, seconds: float) -> Any:
        worker = self._worker = self._worker or _Worker(self.say)
        try:
            answer = worker.ask((reward, arguments), seconds)
        except BaseException as error:
            self.__exit__()  # its late answer must not be taken for the next one
            if not isinstance(error, EOFError | ConnectionError):
                raise
            code = worker.process.returncode
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise PlaitError(f"The process that ran the reward {reward} died: {cause}.") from None
        if isinstance(answer, PlaitError):
            raise answer
        return answer


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are not None."""
    scored = [value for value in values if value is not None]
    return statistics.fmean(scored) if scored else None


def _combine(results: dict[str, Result], count: int, timeouts: int) -> Scores:
    logged: dict[str, list[float]] = {}
    for result in results.values():
        for name, values in result.metrics.items():
            logged.setdefault(name, []).extend(values)
    extras = {name: values for result in results.values() for name, values in result.extras.items()}
    if wrong := [name for name, values in extras.items() if len(values) != count]:
        raise PlaitError(f"log_extra got {len(extras[wrong[0]])} values of {wrong[0]!r} for {count} completions.")
    metrics = {name: sum(values) / len(values) for name, values in logged.items()}
    return Scores({name: result.values for name, result in results.items()}, metrics, extras, timeouts)


class _Worker:
    """In a session of its own: Ctrl-C does not reach it, and one signal ends it with all that it started."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", WORKER, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.relay = threading.Thread(target=self._relay, args=(say,), daemon=True)
        self.relay.start()

    def ask(self, request: Any, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        self.connection.send(request)
        while not self.connection.poll(0.1):
            if self.process.poll() is not None:  # its children may hold the connection open
                raise EOFError
            if time.monotonic() > deadline:
                raise TimeoutError
        return self.connection.recv()

    def kill(self) -> None:
        assert self.process.stdin
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdin.close()
        self.connection.close()
        self.relay.join(timeout=1)

    def _relay(self, say: Callable[[str], None]) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                say(line.rstrip("\n"))
