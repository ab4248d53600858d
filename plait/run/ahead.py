"""Asynchronous training: the steps ahead of the update are sampled on servers, and scored, while it runs.

Each such step has a thread, and a copy of the weights that were current when it was started. So what it samples
does not depend on timing. A server holds one set of weights, so the steps take turns there. Their rewards overlap.
"""

import copy
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from rich.console import Console
from torch import Tensor

from plait import models, rollout, sharding
from plait.run import engines
from plait.run.display import Display
from plait.run.experience import Experience, collect
from plait.run.prompts import Prompts
from plait.run.reward_pool import answer_of
from plait.run.sampler import Sampler
from plait.run.settings import Settings
from plait.run.trainer import Trainer
from plait.sharding.splits import map_whole

CLOSING_SECONDS = 5  # for a transfer of weights to end


class Ahead:
    """Step n is sampled by the weights after step n - 1 - `staleness`, or by the oldest since the start or `drop`."""

    def __init__(self, settings: Settings, sampler: Sampler, prompts: Prompts) -> None:
        self.settings, self.sampler, self.prompts = settings, sampler, prompts
        self.turns = Turns()
        self._engine = engines.engine(settings, sampler.model, settings.engine, timeout=settings.engine_timeout)
        self._steps: dict[int, Future[Experience]] = {}
        self._dropped = threading.Event()

    def experience(self, step: int) -> Experience:
        """Call it while the weights are those after `step - 1`. It may be asked for the same step again."""
        self._steps.pop(step - 1, None)
        last = max(min(step + self.settings.staleness, self.settings.steps), step)
        started = time.perf_counter()
        with self.sampler.display.phase("waiting for the rollout"):
            if new := [each for each in range(step, last + 1) if each not in self._steps]:
                weights = self.sampler.crew.call(_copy_weights)
                self._steps |= {each: self._start(each, weights, each - step) for each in new}
            try:
                seen = answer_of(self._steps[step])
            except Exception:
                self.drop()  # another try starts afresh
                raise
        return replace(seen, seconds=seen.seconds | {"wait": time.perf_counter() - started})

    def drop(self) -> None:
        """Forget the steps that are under way. One that has the servers gives them up at its next poll."""
        self._dropped.set()
        self._steps, self._dropped = {}, threading.Event()

    def close(self) -> None:
        self.drop()
        self.turns.wait_until_free(CLOSING_SECONDS)
        self._engine.close()

    def _start(self, step: int, weights: models.Params[Tensor], staleness: int) -> Future[Experience]:
        sampler, future = copy.copy(self.sampler), Future[Experience]()
        engine = sampler.engine = _Borrowed(self._engine, weights, self.turns, step, self._dropped)
        sampler.display = _Unseen(self.sampler.display.say)

        def work() -> None:
            try:
                seen = collect(sampler, self.prompts, self.settings, step)
                seconds = seen.seconds | {"rollout": seen.seconds["rollout"] - engine.waited}
                future.set_result(replace(seen, seconds=seconds, staleness=staleness))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name=f"plait-step-{step}", daemon=True).start()
        return future


class Turns:
    """A lock on the servers, which goes to the earliest step that waits for it."""

    def __init__(self) -> None:
        self._changed, self._waiting, self._taken = threading.Condition(), list[int](), False

    @contextmanager
    def take(self, step: int, check: Callable[[], None]) -> Iterator[None]:
        """`check` may raise, to end the wait."""
        with self._changed:
            self._waiting.append(step)
            try:
                while not self._changed.wait_for(lambda: not self._taken and step == min(self._waiting), 0.2):
                    check()
                self._taken = True
            finally:
                self._waiting.remove(step)
        try:
            yield
        finally:
            with self._changed:
                self._taken = False
                self._changed.notify_all()

    def wait_until_free(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken, seconds)


class _Borrowed(rollout.Engine):
    """The servers with one step's weights, from `load` to `release`."""

    def __init__(
        self, engine: rollout.Engine, weights: models.Params[Tensor], turns: Turns, step: int, dropped: threading.Event
    ) -> None:
        self.name, self.exact, self.waited = engine.name, engine.exact, 0.0
        self._engine, self._weights, self._turns, self._step, self._dropped = engine, weights, turns, step, dropped
        self._turn: ExitStack | None = None

    def load(self, params: object) -> None:
        if self._turn is None:
            started, turn = time.perf_counter(), ExitStack()
            turn.enter_context(self._turns.take(self._step, self._check))
            turn.callback(self._engine.release)
            self._turn, self.waited = turn, self.waited + time.perf_counter() - started
        self._check()
        self._engine.load(self._weights)

    def submit(self, request: rollout.Request) -> None:
        self._engine.submit(request)

    def poll(self) -> dict[Hashable, rollout.Completion]:
        self._check()
        return self._engine.poll()

    def release(self) -> None:
        turn, self._turn = self._turn, None
        if turn:
            turn.close()

    def _check(self) -> None:
        if self._dropped.is_set():
            raise CancelledError


class _Unseen(Display):
    """It times a step's phases without showing them."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__(Console(quiet=True, force_interactive=False))
        self._say = say

    def say(self, text: str) -> None:
        self._say(text)


def _copy_weights(trainer: Trainer) -> Any:
    """Whole, in the first rank's host memory."""
    params = trainer.model.cast(trainer.params)
    return map_whole(lambda leaf: sharding.gather(leaf, rank=0).detach().to("cpu", copy=True), params)
