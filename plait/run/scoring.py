"""The scoring of one step: groups come in as they are sampled, and their scores go out in order."""

import statistics
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from plait.errors import PlaitError
from plait.run.data import Data
from plait.run.prompt_form import lookup
from plait.run.reward_pool import Pool, answer_of
from plait.run.reward_worker import Arguments, Failure, Function, Result


@dataclass(frozen=True)
class Scores:
    """Every list has an entry for each completion, and None stands for unscored."""

    by_reward: dict[str, list[float | None]]  # before weighting
    metrics: dict[str, float]
    extras: dict[str, list[Any]]
    timeouts: int
    weights: dict[str, float] = field(default_factory=dict)
    incomparable: frozenset[int] = frozenset()  # completions that lack, by a timeout, a reward that their group has

    @property
    def totals(self) -> list[float | None]:
        weights, totals = [self.weights.get(name, 1.0) for name in self.by_reward], []
        for i, values in enumerate(zip(*self.by_reward.values(), strict=True)):
            terms = [weight * value for weight, value in zip(weights, values, strict=True) if value is not None]
            totals.append(sum(terms) if terms and i not in self.incomparable else None)
        return totals


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are not None."""
    scored = [value for value in values if value is not None]
    return statistics.fmean(scored) if scored else None


class Scorer(NamedTuple):
    reward: Function
    pool: Pool
    sources: dict[str, str]  # the column behind each keyword argument


class _Completion(NamedTuple):
    slot: int
    sample: int
    row: int
    text: str
    ids: list[int]


class _Call(NamedTuple):
    completions: list[_Completion]
    answer: Future[Result | Failure | None]  # None after a timeout


class Scoring:
    """`Rewards.scoring` makes one. Leaving its `with` block breaks off the calls that are still under way."""

    def __init__(
        self, scorers: dict[str, Scorer], data: Data, state: SimpleNamespace, seconds: float, say: Callable[[str], None]
    ) -> None:
        self._scorers, self._data, self._state, self._seconds, self._say = scorers, data, state, seconds, say
        self._groups: dict[int, list[_Completion]] = {}
        self._calls: dict[tuple[str, int], list[_Call]] = {}  # by reward and slot
        self._played: dict[int, Sequence[dict[str, Any]]] = {}
        self._abandoned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandoned = True

    def add(
        self, slot: int, row: int, texts: Sequence[str], ids: Sequence[list[int]], played: Sequence[dict[str, Any]] = ()
    ) -> None:
        """Hand over the group at place `slot` of the step, without waiting. A slot that comes again is replaced.

        `played` has, for each episode, the arguments that differ from a single turn's.
        """
        self._played[slot] = played or [{}] * len(texts)
        group = [_Completion(slot, i, row, *each) for i, each in enumerate(zip(texts, ids, strict=True))]
        self._groups[slot] = group
        for name, scorer in self._scorers.items():
            parts = {"step": [], "group": [group], "completion": [[each] for each in group]}[scorer.reward.per]
            self._calls[name, slot] = [self._call(scorer, part, self._seconds) for part in parts]

    def finish(self) -> Scores:
        """Wait for the scores, in the order of the slots. Of several failures, the first in that order is raised."""
        slots = sorted(self._groups)
        completions = [each for slot in slots for each in self._groups[slot]]
        places = {(each.slot, each.sample): i for i, each in enumerate(completions)}
        by_reward: dict[str, list[float | None]] = {name: [None] * len(places) for name in self._scorers}
        extras: dict[str, list[Any]] = {}
        logged: dict[str, list[float]] = {}
        timeouts, incomparable = 0, set()
        calls = {
            name: [self._call(scorer, completions, self._seconds)]
            if scorer.reward.per == "step" and completions
            else [call for slot in slots for call in self._calls[name, slot]]
            for name, scorer in self._scorers.items()
        }
        for name, scorer in self._scorers.items():
            late: list[_Completion] = []
            for call in calls[name]:
                if isinstance(result := answer_of(call.answer), Failure):
                    raise PlaitError(self._explain(scorer, call.completions, result))
                if result is None:
                    timeouts, late = timeouts + 1, late + call.completions
                    continue
                for metric, values in result.metrics.items():
                    logged.setdefault(metric, []).extend(values)
                for i, each in enumerate(call.completions):
                    by_reward[name][places[each[:2]]] = result.values[i]
                    for column, extra in result.extras.items():
                        extras.setdefault(column, [None] * len(places))[places[each[:2]]] = extra[i]
            if late:
                self._warn(scorer.reward, late)
            if scorer.reward.per == "completion":
                incomparable |= {places[each[:2]] for each in late}
        metrics = {name: sum(values) / len(values) for name, values in logged.items()}
        weights = {name: scorer.reward.weight for name, scorer in self._scorers.items()}
        return Scores(by_reward, metrics, extras, timeouts, weights, frozenset(incomparable))

    def _call(self, scorer: Scorer, completions: list[_Completion], seconds: float) -> _Call:
        rows = [self._data.rows[each.row] for each in completions]
        prompts = [self._data.prompt(each.row) for each in completions]
        values = {key: [lookup(row, column) for row in rows] for key, column in scorer.sources.items()} | {
            "prompts": prompts,
            "completions": [
                each.text if isinstance(prompt, str) else [{"role": "assistant", "content": each.text}]
                for prompt, each in zip(prompts, completions, strict=True)
            ],
            "completion_ids": [each.ids for each in completions],
            "trainer_state": self._state,
        }
        played = [self._played[each.slot][each.sample] for each in completions]
        values |= {name: [each[name] for each in played] for name in played[0]}
        key = f"{scorer.reward.name} {getattr(self._state, 'global_step', 0)} {completions[0]}"
        arguments = Arguments(values, None if scorer.reward.per == "step" else zlib.crc32(key.encode()))
        return _Call(completions, scorer.pool.submit(scorer.reward, arguments, seconds, lambda: self._abandoned))

    def _explain(self, scorer: Scorer, completions: list[_Completion], failure: Failure) -> str:
        if failure.completion is not None:
            completions = [completions[failure.completion]]
        elif failure.crashed:
            completions = self._narrow(scorer, completions, failure)
        return f"{failure.message}\nIt was scoring {self._rows(completions)}.\n{failure.traceback}".rstrip()

    def _narrow(self, scorer: Scorer, completions: list[_Completion], failure: Failure) -> list[_Completion]:
        """The first row on which the reward fails alone as it did on all of them; or else all."""
        rows, deadline = dict.fromkeys(each.row for each in completions), time.monotonic() + self._seconds
        for row in rows if len(rows) > 1 else ():
            if (left := deadline - time.monotonic()) <= 0:
                break
            call = self._call(scorer, [each for each in completions if each.row == row], left)
            if answer_of(call.answer) == failure:
                return call.completions
        return completions

    def _warn(self, reward: Function, late: list[_Completion]) -> None:
        finer = "" if reward.per == "completion" else " If it judges each alone, --reward-per completion loses fewer."
        self._say(
            f"Warning: the reward {reward} was stopped after {self._seconds:g} s, and left {len(late)} completions "
            f"unscored, of {self._rows(late)}. --reward-timeout sets the limit.{finer}"
        )

    def _rows(self, completions: list[_Completion]) -> str:
        first, *others = (self._data.where(row) for row in dict.fromkeys(each.row for each in completions))
        shown = [first, *(other.removeprefix(f"{self._data.path}, ") for other in others[:7])]
        return "; ".join(shown) + (f" and {len(others) - 7} more" if len(others) > 7 else "")
