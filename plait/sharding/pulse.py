"""Signs of life between ranks, by way of the rendezvous store, so that a lost rank can be named."""

import itertools
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch.distributed as dist

BEAT_SECONDS = 0.5
SILENT, STALLED = "gave no sign of life", "has held a collective up"


class Pulse:
    """A thread that reports this rank and listens for the others. `on_failure` is called from it, once."""

    def __init__(self, store: dist.Store, rank: int, size: int, limit: float, on_failure: Callable[[], None]) -> None:
        self.store, self.rank, self.size, self.limit, self.on_failure = store, rank, size, limit, on_failure
        self.waiting = False  # is this rank in a collective?
        self.failure: str | None = None
        self._heard = [time.monotonic()] * size
        self._beats = [b""] * size
        self._checked = self._answered = time.monotonic()
        self._stopped, self._published = threading.Event(), threading.Event()
        # The store's calls block while its link is down, so the judging has a thread of its own.
        self._threads = [threading.Thread(target=each, daemon=True) for each in (self._beat, self._judge)]
        for thread in self._threads:
            thread.start()

    @property
    def hung(self) -> bool:
        """Whether the failure is a rank that does not answer, as opposed to one that has said what is wrong."""
        return any(cause in (self.failure or "") for cause in (SILENT, STALLED))

    def fail(self, cause: str) -> None:
        """Tell the others. The first cause to reach the store is the one that all report."""
        self.failure = self.failure or cause
        self._published.wait(4 * BEAT_SECONDS)

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(2 * BEAT_SECONDS)

    def silent(self, seconds: float) -> list[int]:
        now = time.monotonic()
        return [rank for rank, heard in enumerate(self._heard) if rank != self.rank and now - heard > seconds]

    def busy(self) -> list[int]:
        """The ranks that are in no collective."""
        return [rank for rank, beat in enumerate(self._beats) if beat.split()[1:2] == [b"False"]]

    def name(self, ranks: Iterable[int]) -> str:
        hosts = {rank: self._beats[rank].decode().split()[2:] for rank in ranks}
        return " and ".join(" on ".join([f"rank {rank}", *host]) for rank, host in hosts.items())

    def _beat(self) -> None:
        keys = [str(rank) for rank in range(self.size)]
        with suppress(RuntimeError):  # the store is gone, which `_judge` will report
            for key in keys:
                self.store.compare_set(key, "", "0")
            for count in itertools.count(1):
                self.store.set(keys[self.rank], f"{count} {self.waiting} {socket.gethostname()}")
                for rank, beat in enumerate(self.store.multi_get(keys)):
                    if beat != self._beats[rank]:
                        self._beats[rank], self._heard[rank] = beat, time.monotonic()
                self._answered = time.monotonic()
                if self.failure:
                    self.store.compare_set("failure", "", self.failure)
                if self.store.check(["failure"]):
                    self.failure = self.store.get("failure").decode()
                    self._published.set()
                if self._stopped.wait(BEAT_SECONDS):
                    return

    def _judge(self) -> None:
        while not self.failure:
            if self._stopped.wait(BEAT_SECONDS):
                return
            now, checked, self._checked = time.monotonic(), self._checked, time.monotonic()
            if now - checked > self.limit / 2:  # this process itself has been stopped, and could hear nothing
                self._heard, self._answered = [now] * self.size, now
            elif now - self._answered > self.limit - 2 * BEAT_SECONDS:
                self.failure = f"{self.name([self.rank])} has not reached the rendezvous host for {self.limit:g} s"
            elif silent := self.silent(self.limit):
                self.failure = f"{self.name(silent)} {SILENT} for {self.limit:g} s"
        self.on_failure()
