"""Reward functions in TRL's convention: which there are, whether the data suits them, and where they run."""

import importlib.util
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from plait.errors import PlaitError
from plait.run import builtin_rewards
from plait.run.data import Data
from plait.run.prompt_form import ABSENT, lookup
from plait.run.reward_pool import IMPORT_SECONDS, Pool, answer_of
from plait.run.reward_worker import CONVENTION, FROM_PYTHON, Failure, Reward
from plait.run.scoring import Scorer, Scores, Scoring, mean
from plait.run.settings import EvalSettings, suggest

__all__ = ["Rewards", "Scores", "Scoring", "mean", "parse_rewards"]

PROVIDED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class Rewards:
    """The rewards of `settings`, weighted and summed. `say` gets warnings, and whatever the rewards print.

    Those that are called once in a step share one worker, in their order, since they may keep state as they do in TRL.
    The others run in a pool.
    """

    def __init__(self, settings: EvalSettings, say: Callable[[str], None]) -> None:
        self.settings, self.say = settings, say
        self.rewards: dict[str, Reward] = {}
        for reward in parse_rewards(settings):
            taken = reward.name in self.rewards
            self.rewards[f"{reward.name}#{len(self.rewards) + 1}" if taken else reward.name] = reward
        self._pickled = _pickle({slot: given for slot, given in enumerate(settings.reward) if callable(given)})
        self._pools: dict[bool, Pool] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._pools:
            self._pools.popitem()[1].close()

    def check(self, data: Data) -> None:
        """Refuse a reward that cannot be imported, or that needs what `data` lacks."""
        for reward, pool, sources in self._scorers(data).values():
            if reward.builtin:
                self._check_answers(reward, data, sources.get("answer", self.settings.answer_field))
            if isinstance(required := answer_of(pool.submit(reward, None, IMPORT_SECONDS)), Failure):
                raise PlaitError(f"{required.message}\n{required.traceback}".rstrip())
            for name in (name for name in required if name not in PROVIDED):
                if name not in sources:
                    raise PlaitError(
                        f"The reward {reward} takes {name!r}, but the columns of {data.path} are {data.columns}."
                        f"{suggest(name, [*sources, *PROVIDED])}\n{CONVENTION}"
                    )
                if lacking := [i for i, row in enumerate(data.rows) if lookup(row, sources[name], ABSENT) is ABSENT]:
                    self.say(
                        f"Warning: {reward} gets None for {sources[name]!r} from {len(lacking)} rows that lack it. "
                        f"The first is {data.where(lacking[0])}."
                    )

    def scoring(self, data: Data, state: SimpleNamespace) -> Scoring:
        """For a `with` block that `add`s each group when it is sampled, then `finish`es. `state` is `trainer_state`."""
        return Scoring(self._scorers(data), data, state, self.settings.reward_timeout, self.say)

    def score(
        self, data: Data, rows: Sequence[int], texts: Sequence[str], ids: Sequence[list[int]], state: SimpleNamespace
    ) -> Scores:
        """`rows`, `texts` and `ids` have an entry for each completion. Neighbours of one row count as a group."""
        with self.scoring(data, state) as scoring:
            for slot, (row, run) in enumerate(itertools.groupby(range(len(rows)), rows.__getitem__)):
                places = list(run)
                scoring.add(slot, row, [texts[i] for i in places], [ids[i] for i in places])
            return scoring.finish()

    def _scorers(self, data: Data) -> dict[str, Scorer]:
        column = data.answer_column(self.settings.answer_field)
        answer = {"answer": column} if column else {}
        every = answer | {column: column for column in data.columns if column != "prompt"}
        return {
            name: Scorer(reward, self._pool(reward.per == "step"), answer if reward.builtin else every)
            for name, reward in self.rewards.items()
        }

    def _pool(self, single: bool) -> Pool:
        if single not in self._pools:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            size = 1 if single else self.settings.reward_workers or min(cores, 8)
            self._pools[single] = Pool(size, self._pickled, self.say)
        return self._pools[single]

    def _check_answers(self, reward: Reward, data: Data, column: str) -> None:
        blank = []
        for i, row in enumerate(data.rows):
            if (answer := lookup(row, column, ABSENT)) is ABSENT:
                raise PlaitError(
                    f"{data.where(i)}: the {reward} reward finds no column {column!r} among {list(row)}. "
                    "Name the answer's with --answer-field."
                )
            if not isinstance(answer, builtin_rewards.ANSWERS) or answer != answer:  # NaN is an empty cell
                raise PlaitError(f"{data.where(i)}: the {reward} reward needs text or a number in {column!r}.")
            if isinstance(answer, str) and not answer.strip():
                blank.append(i)
        if blank:
            self.say(f"Warning: {column!r} is empty in {len(blank)} rows. The first is {data.where(blank[0])}.")


def parse_rewards(settings: EvalSettings) -> list[Reward]:
    rewards = []
    for slot, given in enumerate(settings.reward):
        reward = _parse(given) if isinstance(given, str) else Reward(_name(given), slot=slot)
        per = settings.reward_per[slot % len(settings.reward_per)] if settings.reward_per else "step"
        weight = settings.reward_weight[slot] if settings.reward_weight else 1.0
        rewards.append(reward._replace(per="completion" if reward.builtin else per, weight=weight))
    return rewards


def _parse(text: str) -> Reward:
    if text == "math" and not importlib.util.find_spec("math_verify"):
        raise PlaitError("The math reward needs plait's `math` extra. Install it with: pip install math-verify")
    if text in builtin_rewards.NAMES:
        return Reward(text)
    if text.startswith(FROM_PYTHON):
        raise PlaitError(f"The reward {text} was a function given from Python. Give it again there, as `reward=`.")
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        hint = suggest(text, builtin_rewards.NAMES)
        raise PlaitError(f"Unknown reward {text!r}. Give {', '.join(builtin_rewards.NAMES)} or FILE.py:FUNC.{hint}")
    path = Path(os.path.expanduser(file))  # noqa: PTH111 (Path's can raise)
    if not path.is_file():
        raise PlaitError(f"Cannot find the reward's file {file}.")
    return Reward(name, path)


def _name(function: Any) -> str:
    function = getattr(function, "func", function)  # of a `functools.partial`
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _pickle(functions: dict[int, Callable[..., Any]]) -> bytes:
    """Together, so that they go on sharing their globals; by value, if they were defined in a script or a notebook."""
    if not functions:
        return b""
    import cloudpickle  # type: ignore[import-untyped]

    try:
        return cloudpickle.dumps(functions)
    except Exception as error:  # any object's `__reduce__` may run
        raise PlaitError(
            f"Cannot send the reward {', '.join(map(_name, functions.values()))} to a worker process: {error}.\n"
            "Create such an object inside the function, or give the reward as FILE.py:FUNC."
        ) from None
