"""A run's episodes: conversations whose tools and environments are called in worker processes."""

import zlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from plait import models, rollout
from plait.errors import PlaitError
from plait.rollout.conversation import FAILURES, ToolFailure, Transcript
from plait.run.prompts import Prompts
from plait.run.reward_pool import answer_of
from plait.run.reward_worker import Failure, Frozen
from plait.run.tools import Tools


@dataclass
class Played(Transcript):
    prompt: list[dict[str, Any]] = field(default_factory=list)  # with the environment's observation
    state: Frozen | None = None


def play(
    engine: rollout.Engine, tools: Tools, chat: models.Chat, prompts: Prompts, rows: Sequence[int], **options: Any
) -> list[rollout.Group]:
    """As `engine.sample`, with an episode for each completion."""
    players: dict[Any, _Player] = {}
    try:
        for slot, row in enumerate(rows):
            for i in range(options["n"]):
                players[slot, i] = _Player(tools, chat, prompts, row, f"{options.get('key', 0)} {slot} {row}", i)
        for (slot, _), player in players.items():
            player.begin()
            if player.record.prompt != players[slot, 0].record.prompt:
                raise PlaitError(
                    f"reset of the environment {tools.environment} gave different texts for {player.where}, but a "
                    "group has one prompt.\nLet it depend only on the row, `random` and `numpy.random`."
                )
        ids = [prompts.encode(row, players[slot, 0].record.prompt) for slot, row in enumerate(rows)]
        episodes = rollout.Episodes(engine, lambda request: players[request.id], tools.settings.max_turns)
        return episodes.sample(None, ids, **options)  # type: ignore[arg-type]
    finally:
        for player in players.values():
            player.abandoned = True


class _Player(rollout.Conversation):
    """One episode. Each call's random numbers follow from its place, and `reset`'s are the same in a whole group."""

    record: Played

    def __init__(self, tools: Tools, chat: models.Chat, prompts: Prompts, row: int, group: str, sample: int) -> None:
        super().__init__(chat, {name: partial(self._use, name) for name in tools.sources}, self._reply)
        self.workers, self.where, self.abandoned = tools, prompts.data.where(row), False
        self.record, self._seed = Played(prompt=prompts.data.prompt(row)), group
        columns = dict.fromkeys(prompts.data.columns) | prompts.data.rows[row] | {"prompt": self.record.prompt}
        self._reset = self._submit("reset", columns) if tools.environment else None
        self._seed += f" {sample}"

    def begin(self) -> None:
        """As in TRL, what `reset` returns is added to the prompt's last message."""
        if self._reset is None:
            return
        try:
            observation = self._result("reset", self._reset)
        except ToolFailure as failure:
            raise PlaitError(
                f"reset of the environment {self.workers.environment}, for {self.where}: {failure}"
            ) from None
        if observation:
            *earlier, last = self.record.prompt
            self.record.prompt = [*earlier, last | {"content": (last.get("content") or "") + observation}]

    def _use(self, name: str, /, **arguments: Any) -> str | None:
        return self._result(name, self._submit(name, arguments))

    def _reply(self, text: str) -> str | None:
        try:
            return self._use("get_reply", text=text) if "get_reply" in self.workers.hooks else None
        except ToolFailure as failure:
            self.record.calls += 1
            self.record.failures[failure.kind] += 1
            return None

    def _submit(self, name: str, arguments: dict[str, Any]) -> Future[Any]:
        seed = zlib.crc32(f"{self._seed} {len(self.record.messages)} {self.record.calls}".encode())
        return self.workers.submit(name, arguments, self.record.state, seed, lambda: self.abandoned)

    def _result(self, name: str, future: Future[Any]) -> str | None:
        """What the model may have caused is a `ToolFailure`. A fault of the environment itself ends the run."""
        if (answer := answer_of(future)) is None:
            kind, text = "timed_out", f"The call was stopped after {self.workers.settings.tool_timeout:g} s."
            cause = f"{name} outlasted --tool-timeout"
        elif isinstance(answer, Failure):
            if answer.traceback or not answer.crashed:
                raise PlaitError(f"{answer.message}\nIt was playing {self.where}.\n{answer.traceback}".rstrip())
            kind, text, cause = "crashed", "The process that ran the call died.", answer.message.rstrip(".")
        else:
            self.record.state = answer.state or self.record.state
            if not answer.raised:
                return answer.text
            kind, text, cause = "raised", answer.text, answer.raised.message.rstrip(".")
        if name != "reset":
            self.workers.warn_once((name, kind), f"{cause}, for {self.where}. tools/{kind} counts such calls.")
        raise ToolFailure(kind, text)


def reward_arguments(completion: rollout.Completion) -> dict[str, Any]:
    """What rewards get for an episode, in place of or besides what they get for a single turn."""
    if (record := getattr(completion, "record", None)) is None:
        return {}
    environment = {"environments": record.state} if record.state else {}
    return {"prompts": record.prompt, "completions": record.messages} | environment


def episode_metrics(completions: Sequence[rollout.Completion]) -> dict[str, float]:
    if not (episodes := [each for each in completions if isinstance(each, rollout.Episode)]):
        return {}
    count, calls = len(episodes), sum(each.record.calls for each in episodes)
    failures = sum((each.record.failures for each in episodes), Counter[str]())
    return {
        "episodes/mean_turns": sum(each.turns for each in episodes) / count,
        "episodes/given_tokens": sum(stop - start for each in episodes for start, stop in each.given),
        "episodes/out_of_turns": sum(each.ending == "turns" for each in episodes) / count,
        "episodes/out_of_tokens": sum(each.ending == "tokens" for each in episodes) / count,
        "tools/call_frequency": calls / count,
        "tools/failure_frequency": (failures.total() - failures["malformed"]) / max(calls, 1),
        **{f"tools/{kind}": failures[kind] for kind in FAILURES},
    }
