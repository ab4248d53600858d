"""Reward functions in TRL's convention: which there are, whether the data suits them, and where they run."""

import importlib.util
import itertools
import os
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Self

from plait.errors import PlaitError
from plait.run import builtin_rewards
from plait.run.data import Data
from plait.run.prompt_form import ABSENT, lookup
from plait.run.reward_pool import IMPORT_SECONDS, Pool, answer_of
from plait.run.reward_worker import CONVENTION, Failure, Function
from plait.run.scoring import Scorer, Scores, Scoring, mean
from plait.run.settings import EvalSettings, suggest
from plait.run.tools import Tools
from plait.run.user_code import locate, pickle_functions

__all__ = ["Rewards", "Scores", "Scoring", "mean", "parse_rewards"]

PROVIDED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
ENVIRONMENTS = Function("environment")  # the reward that an environment gives


class Rewards:
    """The rewards of `settings`, weighted and summed. `say` gets warnings, and whatever the rewards print.

    Those that are called once in a step share one worker, in their order, since they may keep state as they do in TRL.
    The others run in a pool. An environment may give a reward too, so `tools` is checked and closed with them.
    """

    def __init__(self, settings: EvalSettings, say: Callable[[str], None]) -> None:
        self.settings, self.say = settings, say
        self.rewards: dict[str, Function] = {}
        for reward in parse_rewards(settings):
            self._add(reward)
        self._pickled = pickle_functions(settings.reward, "reward")
        self.tools = Tools(settings, say)
        self._pools: dict[bool, Pool] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.tools.close()
        while self._pools:
            self._pools.popitem()[1].close()

    def check(self, data: Data) -> None:
        """Refuse a reward that cannot be imported, or that needs what `data` lacks."""
        self.tools.check(data)
        named = any(reward.builtin and reward.name == ENVIRONMENTS.name for reward in self.rewards.values())
        if named and "get_reward" not in self.tools.hooks:
            raise PlaitError("--reward environment needs an --environment with a method get_reward.")
        if not named and "get_reward" in self.tools.hooks:
            self._add(ENVIRONMENTS)
        provided = (*PROVIDED, "environments") if self.tools.environment else PROVIDED
        for reward, pool, sources in self._scorers(data).values():
            if reward.builtin and reward.name in builtin_rewards.NAMES:
                self._check_answers(reward, data, sources.get("answer", self.settings.answer_field))
            if isinstance(required := answer_of(pool.submit(reward, None, IMPORT_SECONDS)), Failure):
                raise PlaitError(f"{required.message}\n{required.traceback}".rstrip())
            for name in (name for name in required if name not in provided):
                if name not in sources:
                    raise PlaitError(
                        f"The reward {reward} takes {name!r}, but the columns of {data.path} are {data.columns}."
                        f"{suggest(name, [*sources, *provided])}\n{CONVENTION}"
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
        self,
        data: Data,
        rows: Sequence[int],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        state: SimpleNamespace,
        played: Sequence[dict[str, Any]] = (),
    ) -> Scores:
        """`rows` has an entry for each completion, as `Scoring.add`'s lists do. Neighbours of one row are a group."""
        with self.scoring(data, state) as scoring:
            for slot, (row, run) in enumerate(itertools.groupby(range(len(rows)), rows.__getitem__)):
                places = list(run)
                span = slice(places[0], places[-1] + 1)
                scoring.add(slot, row, texts[span], ids[span], played[span])
            return scoring.finish()

    def _add(self, reward: Function) -> None:
        self.rewards[f"{reward.name}#{len(self.rewards) + 1}" if reward.name in self.rewards else reward.name] = reward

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

    def _check_answers(self, reward: Function, data: Data, column: str) -> None:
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


def parse_rewards(settings: EvalSettings) -> list[Function]:
    rewards = []
    for slot, given in enumerate(settings.reward):
        reward = _parse(given, slot)
        per = settings.reward_per[slot % len(settings.reward_per)] if settings.reward_per else "step"
        weight = settings.reward_weight[slot] if settings.reward_weight else 1.0
        rewards.append(reward._replace(per="completion" if reward.builtin else per, weight=weight))
    return rewards


def _parse(given: str | Callable[..., Any], slot: int) -> Function:
    if given == "math" and not importlib.util.find_spec("math_verify"):
        raise PlaitError("The math reward needs plait's `math` extra. Install it with: pip install math-verify")
    if isinstance(given, str) and given in (*builtin_rewards.NAMES, ENVIRONMENTS.name):
        return Function(given)
    hint = suggest(str(given), builtin_rewards.NAMES)
    return locate(given, slot, "reward", f"Give {', '.join(builtin_rewards.NAMES)} or FILE.py:FUNC.{hint}")
