"""This process's links to the other ranks. Every wait on them ends: with a result, or with a `LinkError`.

The process groups are plait's own, each made at its first use by its members alone. PyTorch's default group stays
free for vLLM, and a new set can replace a broken one under programs that are already compiled.
"""

import atexit
import ctypes
import os
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from plait.errors import PlaitError
from plait.launch import launched
from plait.sharding.pulse import BEAT_SECONDS, STALLED, Pulse
from plait.torch_private import all_gather, process_group

T = TypeVar("T")

RANK_TIMEOUT = 60.0
STALL_FACTOR = 30  # a rank that lives may keep the others waiting this many times as long, as when it compiles
MEETING_SECONDS = 600.0
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
SLOT = 4096  # bytes that each rank sends in the first round of an exchange


class LinkError(PlaitError):
    """A rank or a link is lost. The collective has no result, on any rank that waits for it."""


class World:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, epoch: str) -> None:
        self.root, self.rank, self.size, self.timeout, self.epoch = store, rank, size, timeout, epoch
        self.patient = False  # while set, another rank may be busy for any time
        self.error: str | None = None  # one of this rank's own, with which it is waiting for the others
        self._groups: dict[tuple[tuple[int, ...], str, str], dist.ProcessGroup] = {}
        self.pulse = Pulse(self._store("pulse"), rank, size, timeout, self._abort)

    def check(self) -> None:
        if self.pulse.failure:
            self.fail(self.pulse.failure)

    def fail(self, cause: str) -> NoReturn:
        self.pulse.fail(cause)
        raise LinkError(f"The ranks cannot go on: {self.pulse.failure}.") from None

    def launch(
        self,
        ranks: tuple[int, ...],
        collective: Callable[..., Any],
        tensors: Sequence[Tensor],
        overlap: bool,
        options: Any,
        channel: str = "tensors",
    ) -> Callable[[], None]:
        """On a GPU, a collective that overlaps with nothing runs on the current stream, and the host does not wait."""
        self.check()
        group, on_host = self._group(ranks, tensors[0].device, channel), tensors[0].is_cpu
        work = collective(*tensors, group=group, async_op=overlap or on_host, **options)

        def done() -> bool:
            try:
                return work.wait(timedelta(seconds=BEAT_SECONDS))
            except RuntimeError:
                return work.is_completed() and work.wait()  # raises again, unless it was only the time

        return (lambda: self._wait(done)) if on_host else work.wait if overlap else self.check

    def exchange(self, ranks: tuple[int, ...], value: T) -> list[T]:
        """On a channel of its own, so that a rank which has left a computation early is never taken for part of it."""

        def as_tensor(data: bytes) -> Tensor:
            return torch.from_numpy(np.frombuffer(data, np.uint8).copy())

        data, count = pickle.dumps(value), len(ranks)
        heads = torch.empty(count * SLOT, dtype=torch.uint8, device="cpu")
        first = (len(data).to_bytes(8) + data[: SLOT - 8]).ljust(SLOT)
        self.launch(ranks, all_gather, (heads, as_tensor(first)), False, {}, "values")()
        parts = [head.numpy().tobytes() for head in heads.split(SLOT)]
        if any(rests := [max(int.from_bytes(part[:8]) + 8 - SLOT, 0) for part in parts]):
            tails, own = heads.new_empty(sum(rests)), as_tensor(data[SLOT - 8 :])
            sizes = {"output_split_sizes": rests, "input_split_sizes": [len(own)] * count}
            self.launch(ranks, dist.all_to_all_single, (tails, own.repeat(count)), False, sizes, "values")()
            parts = [part + tail.numpy().tobytes() for part, tail in zip(parts, tails.split(rests), strict=True)]
        return [pickle.loads(part[8:]) for part in parts]

    def close(self) -> None:
        self.pulse.stop()
        for group in self._groups.values() if self.pulse.failure else ():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))  # its destructor would wait for the lost rank
        self._groups.clear()

    def _store(self, name: object) -> dist.Store:
        """With a connection of its own, since a call that blocks holds up all others on the same one."""
        return dist.PrefixStore(f"plait/{self.epoch}/{name}", self.root.clone())

    def _group(self, ranks: tuple[int, ...], device: torch.device, channel: str) -> dist.ProcessGroup:
        key = ranks, device.type, channel
        if key not in self._groups:
            made = _in_background(lambda: process_group(self._store(key), ranks.index(self.rank), len(ranks), device))
            self._wait(lambda: bool(wait([made], BEAT_SECONDS).done and made.result()))
            self._groups[key] = made.result()
        return self._groups[key]

    def _wait(self, done: Callable[[], bool]) -> None:
        self.pulse.waiting, limit, started = True, STALL_FACTOR * self.timeout, time.monotonic()
        try:
            while not done():
                self.check()
                if self.error and time.monotonic() > started + self.timeout:  # they may be waiting for it elsewhere
                    self.fail(f"rank {self.rank} has failed: {self.error}")
                if not self.patient and time.monotonic() > started + limit:
                    culprit = self.pulse.name(self.pulse.busy()) or "a link"
                    self.fail(f"{culprit} {STALLED} for {limit:g} s")
        except RuntimeError as error:
            time.sleep(5 * BEAT_SECONDS)  # for a rank to give its own cause, or to be missed
            lost = self.pulse.name(self.pulse.silent(4 * BEAT_SECONDS))
            self.fail(f"{lost} is gone" if lost else f"a link of {self.pulse.name([self.rank])} broke ({error!s:.200})")
        finally:
            self.pulse.waiting = False

    def _abort(self) -> None:
        """Free a host that waits for a GPU which is stuck in a collective."""
        for (_, kind, _), group in list(self._groups.items()):
            if kind != "cpu":
                group.abort()


_world: World | None = None


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if _world:
        return _world.rank, _world.size
    return launched()


def settle(device: torch.device) -> None:
    """Make sure that all collectives so far have worked. On a GPU, an aborted one would leave wrong numbers."""
    if _world:
        if device.type != "cpu":
            torch.cuda.synchronize(device)
        _world.check()


def joined() -> bool:
    return _world is not None


def current() -> World:
    if _world is None:
        raise PlaitError("This process has joined no others. Under torchrun, call mesh.connect() first.")
    return _world


def join_torchrun(**options: Any) -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    join(store, rank, size, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]), **options)


def join(store: dist.Store, rank: int, size: int, local_rank: int, local_size: int, **options: Any) -> None:
    """Take this rank's GPU, and `meet` the others. Ranks that all share a machine listen on loopback only."""
    if torch.cuda.is_available():
        if local_size > (gpus := torch.cuda.device_count()):
            raise PlaitError(f"This machine has {gpus} GPUs for {local_size} ranks. Start at most {gpus} on it.")
        torch.cuda.set_device(local_rank)
    if local_size == size:
        for name, interface in LOOPBACK.items():
            os.environ.setdefault(name, interface)
    meet(store, rank, size, **options)


def meet(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: float = RANK_TIMEOUT,
    patience: float = MEETING_SECONDS,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Wait up to `patience` seconds for all ranks, calling `check` meanwhile, and replace the links with new ones."""
    global _world
    leave()
    given_up = threading.Event()

    def persist() -> str:
        while not given_up.wait(0.05):
            with suppress(RuntimeError):  # the link to the store may come back
                return _agree(store, rank, size, given_up)
        return ""

    meeting, deadline = _in_background(persist), time.monotonic() + patience
    try:
        while not wait([meeting], 0.1).done:
            check()
            if time.monotonic() > deadline:
                raise LinkError(f"Not all of the {size} ranks have joined within {patience:g} s.")
        _world = World(store, rank, size, timeout, meeting.result())
    except RuntimeError as error:
        raise LinkError(f"Rank {rank} cannot reach the rendezvous host: {error!s:.200}") from None
    finally:
        given_up.set()


@atexit.register
def leave() -> None:
    global _world
    if _world:
        _world.close()
    _world = None


def _agree(root: dist.Store, rank: int, size: int, given_up: threading.Event) -> str:
    """A name that is new to the store, once every rank has seen every other's ticket.

    The store outlives restarts, so an old ticket may still stand in a rank's place. It never signs the new name.
    """
    store = dist.PrefixStore("plait/meeting", root.clone())
    tickets, signatures = ([f"{kind}/{each}" for each in range(size)] for kind in ("ticket", "signature"))
    store.set(tickets[rank], uuid.uuid4().hex)
    name = signed = ""
    while not given_up.wait(0.05):
        if signed and store.check([f"met/{signed}"]):
            return signed
        if store.check(tickets):
            name = uuid.uuid5(uuid.NAMESPACE_OID, str(store.multi_get(tickets))).hex
        if name != signed:
            store.set(signatures[rank], signed := name)
        if name and store.check(signatures) and set(store.multi_get(signatures)) == {name.encode()}:
            store.set(f"met/{name}", "yes")
    return ""


def _in_background(work: Callable[[], T]) -> Future[T]:
    """In a thread that the process need not wait for, as it would for an executor's."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
