"""A server's engine and its weights. One thread runs it, and others send it work."""

import itertools
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.models import Params
from plait.rollout.protocol import Request, Sampling
from plait.rollout.remote import weights
from plait.rollout.vllm.engine import Vllm


class Service:
    """`checksum` names the weights that the engine holds. While it is None they are not whole, and nothing samples."""

    def __init__(self, engine: Vllm, params: Params[Tensor], weights_dir: Path | None, local: bool) -> None:
        self.engine, self.params, self.weights_dir, self.local = engine, engine.model.cast(params), weights_dir, local
        self.checksum: str | None = weights.checksum(tree.tensors(self.params))
        self.version, self.beats = 0, 0
        self._inbox: queue.SimpleQueue[tuple[Callable[[], None], Future[Any]]] = queue.SimpleQueue()
        self._waiting: dict[Any, Future[Any]] = {}
        self._ids = itertools.count()
        engine.sample(self.params, [[0]], n=1, sampling=Sampling(2))  # compile now, and never while a client waits
        engine.load(self.params)

    def sample(
        self, checksum: str, prompt: Sequence[int], sampling: Sampling, seed: Sequence[int], **extra: Any
    ) -> Future[Any]:
        """The future holds the completion, and what the connectors say about it. Cancel it to drop the request."""
        request, future = Request(next(self._ids), tuple(prompt), sampling, tuple(seed)), Future[Any]()

        def submit() -> None:
            if checksum != self.checksum:
                raise PlaitError("It holds other weights than the request names. Is another run using it?")
            self.engine.submit(request, **extra)
            self._waiting[request.id] = future

        self._inbox.put((submit, future))
        return future

    def update(self, version: int, checksum: str | None, source: weights.Offer, span: slice) -> Future[Any]:
        future = Future[Any]()

        def replace() -> None:
            self.checksum = None
            self.engine.release()
            while self._waiting:
                _settle(self._waiting.popitem()[1], PlaitError("Its weights were replaced. Is another run using it?"))
            weights.fetch(source, tree.tensors(self.params)[span], self.weights_dir, self.local, self._beat)
            if checksum is not None:
                if weights.checksum(tree.tensors(self.params)) != checksum:
                    raise PlaitError("The weights that arrived do not have the checksum that was sent.")
                self.engine.load(self.params)
                self.version, self.checksum = version, checksum
            _settle(future, None)

        self._inbox.put((replace, future))
        return future

    def run(self, alive: Callable[[], bool]) -> None:
        while alive():
            self._take_work(0 if self.engine.busy else 0.2)
            if dropped := {key for key, future in self._waiting.items() if future.cancelled()}:
                self.engine.abort(dropped)
                self._waiting = {key: future for key, future in self._waiting.items() if key not in dropped}
            passes = self.engine.passes
            for request, result, handoff in self.engine.step() if self.engine.busy else ():
                _settle(self._waiting.pop(request.id), result if isinstance(result, PlaitError) else (result, handoff))
            if self.engine.passes != passes or not self._waiting:
                self._beat()

    def _take_work(self, wait: float) -> None:
        """All that has come, so that a group reaches vLLM's scheduler together."""
        with suppress(queue.Empty):
            while True:
                work, future = self._inbox.get(timeout=wait)
                wait = 0
                try:
                    work()
                except PlaitError as error:
                    _settle(future, error)

    def _beat(self) -> None:
        self.beats += 1


def _settle(future: Future[Any], outcome: Any) -> None:
    with suppress(InvalidStateError):  # its client has gone
        future.set_exception(outcome) if isinstance(outcome, PlaitError) else future.set_result(outcome)
