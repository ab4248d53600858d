"""Episodes of several turns, on any engine: the model and an environment take turns to add token ids."""

import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal, Protocol

import numpy as np
from torch import Tensor

from plait.errors import PlaitError
from plait.models import Params
from plait.rollout.protocol import Completion, Engine, EngineLost, Request
from plait.sharding import Mesh

LATER_TURN = 1 << 31  # added to a turn's number in its seed, which then equals no other request's


class Environment(Protocol):
    """The other side of one episode. If it has an attribute `record`, the finished `Episode` carries that."""

    def step(self, turn: Completion, room: int) -> Sequence[int] | None:
        """The ids that follow the model's `turn`, or None if the episode is done. It runs in a thread of its own.

        It sees every turn. A reply of more than `room` ids is dropped and ends the episode, and at 0 any reply is.
        """


@dataclass(frozen=True)
class Episode(Completion):
    """All turns and the replies between them. A given token's log-probability is 0."""

    ending: Literal["done", "turns", "tokens"] = "done"  # or the limit that cut it short
    record: Any = None

    @property
    def turns(self) -> int:
        return len(self.given) + 1


@dataclass
class _Play:
    """An episode under way."""

    first: Request
    environment: Environment
    turns: list[Completion] = field(default_factory=list)
    replies: list[list[int]] = field(default_factory=list)

    def joined(self) -> tuple[list[int], list[float], tuple[tuple[int, int], ...]]:
        ids, logprobs, given = list[int](), list[float](), []
        for i, turn in enumerate(self.turns):
            ids, logprobs = ids + turn.ids, logprobs + turn.logprobs
            for reply in self.replies[i : i + 1]:
                given.append((len(ids), len(ids) + len(reply)))
                ids, logprobs = ids + reply, logprobs + [0.0] * len(reply)
        return ids, logprobs, tuple(given)

    def left(self) -> int:
        used = sum(len(turn.ids) for turn in self.turns) + sum(map(len, self.replies))
        return self.first.sampling.max_new_tokens - used

    def request(self, keep: bool) -> Request:
        first, later = self.first, (LATER_TURN + len(self.turns),) if self.turns else ()
        prompt, sampling = (*first.prompt, *self.joined()[0]), replace(first.sampling, max_new_tokens=self.left())
        return replace(first, prompt=prompt, sampling=sampling, seed=first.seed + later, keep=keep)

    def episode(self, ending: Any, record: Any) -> Episode:
        ids, logprobs, given = self.joined()
        routes = None
        for turn in self.turns:  # each token keeps the experts of the turn that first computed it
            if turn.routes is not None:
                routes = turn.routes if routes is None else np.concatenate([routes, turn.routes[len(routes) :]])
        return Episode(
            ids, logprobs, self.turns[-1].finish_reason, self.turns[0].version, routes, given, ending, record
        )


class Episodes(Engine):
    """`engine`, with an `Episode` for each request. `environment(request)` makes that episode's other side.

    A request's `max_new_tokens` is for all turns and replies together. On a mesh, the first rank's environments play.
    """

    def __init__(self, engine: Engine, environment: Callable[[Request], Environment], max_turns: int = 8) -> None:
        if max_turns < 1:
            raise PlaitError(f"max_turns must be at least 1, not {max_turns}.")
        self.engine, self.environment, self.max_turns = engine, environment, max_turns
        self.name, self.exact = engine.name, engine.exact
        self._ranks = getattr(engine, "mesh", Mesh()).everyone
        self._forget()

    def _forget(self) -> None:
        self._plays: dict[Hashable, _Play] = {}
        self._due: list[Hashable] = []  # it is the model's turn
        self._sent: dict[Hashable, None] = {}  # and the engine has it: a set in an order that all ranks share
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lost = False

    def load(self, params: Params[Tensor]) -> None:
        """After a lost engine, episodes go on from their last reply, so that no environment sees a turn twice."""
        if not self._lost:
            self._forget()
        self.engine.load(params)
        self._lost, self._due, self._sent = False, [*self._sent, *self._due], {}

    def submit(self, request: Request) -> None:
        if request.id not in self._plays:
            self._plays[request.id] = _Play(request, self.environment(request))
            self._due.append(request.id)

    def poll(self) -> dict[Hashable, Completion]:
        for name, turn in self._sample().items():
            del self._sent[name]
            play = self._plays[name]
            play.turns.append(turn)
            room = max(play.left() - 1, 0) if len(play.turns) < self.max_turns else 0
            if self._ranks.index == 0:
                arguments = name, play.environment, turn, room, self._answers
                threading.Thread(target=_step, args=arguments, name="plait-episode", daemon=True).start()

        finished: dict[Hashable, Completion] = {}
        for name, reply, record in self._ranks.together(self._answered)[0]:
            play = self._plays[name]
            if reply is None:
                ending = "tokens" if play.turns[-1].finish_reason == "length" else "done"
            elif len(play.turns) >= self.max_turns:
                ending = "turns"
            elif len(reply) >= play.left():
                ending = "tokens"
            else:
                play.replies.append(reply)
                self._due.append(name)
                continue
            finished[name] = self._plays.pop(name).episode(ending, record)
        return finished

    def release(self) -> None:
        self._forget()
        self.engine.release()

    def close(self) -> None:
        self._forget()
        self.engine.close()

    def _sample(self) -> dict[Hashable, Completion]:
        due, self._due = self._due, []
        self._sent |= dict.fromkeys(due)
        try:
            for play in (self._plays[name] for name in due):
                self.engine.submit(play.request(keep=len(play.turns) + 1 < self.max_turns))
            return self.engine.poll()
        except EngineLost:
            self._lost = True
            raise

    def _answered(self) -> list[tuple[Hashable, list[int] | None, Any]]:
        """The answers that have come. It waits a moment for one only if the engine has nothing to do."""
        answers, idle = list[Any](), bool(self._plays) and not self._sent and self._ranks.index == 0
        with suppress(queue.Empty):
            while True:
                answers.append(self._answers.get(block=idle and not answers, timeout=0.2))
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return answers


def _step(name: Hashable, environment: Environment, turn: Completion, room: int, answers: queue.SimpleQueue) -> None:
    try:
        if (reply := environment.step(turn, room)) is not None:
            if isinstance(reply, str) or not all(isinstance(token, Integral) for token in reply):
                raise PlaitError(f"An environment must reply with a list of token ids or None, not {reply!r:.60}.")
            reply = [int(token) for token in reply]
        answers.put((name, reply, getattr(environment, "record", None)))
    except BaseException as error:
        answers.put(error)
