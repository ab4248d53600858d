"""The ranks of a run. The first holds the data, the rewards and the folder, and tells the others what to compute."""

import functools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from plait import models
from plait.errors import PlaitError
from plait.launch import launched
from plait.run import layouts
from plait.run.display import quiet_libraries
from plait.run.settings import EvalSettings
from plait.run.signals import Signals
from plait.run.trainer import Trainer
from plait.sharding import world

P = ParamSpec("P")
T = TypeVar("T")

REJOIN_FACTOR = 5  # times --rank-timeout: how long ranks wait for a lost one, before torchrun has to restart them all
FOLLOWER = (
    "import sys; sys.path[:] = sys.argv[5:]; from plait.run.crew import follow_parent; follow_parent(*sys.argv[1:5])"
)


class Rank:
    """What one process does on the first rank's word."""

    def __init__(self, signals: Signals) -> None:
        self.signals = signals
        self.trainer: Any = None

    def create(self, settings: EvalSettings, model: models.Model | None) -> None:
        self.close()
        self.trainer = Trainer(settings, model or models.describe(settings.model))

    def steps_applied(self) -> set[int | None]:
        """On all ranks. A process that torchrun has started anew has no trainer yet."""
        if self.trainer:
            self.trainer.drop_saving()
        return set(_exchange(self.trainer and self.trainer.applied))

    def close(self) -> None:
        trainer, self.trainer = self.trainer, None
        if trainer:
            trainer.close()

    def obey(self, work: Callable[..., T], args: tuple[Any, ...]) -> T:
        """A failure that the other ranks do not share would leave them waiting, so it ends the links."""
        try:
            return work(self if work in (Rank.create, Rank.steps_applied) else self.trainer, *args)
        except BaseException as error:
            if world.joined() and not (isinstance(error, PlaitError) and error.shared):
                cause = str(error).partition("\n")[0] if isinstance(error, PlaitError) else repr(error)
                world.current().pulse.fail(f"rank {world.current().rank} has failed: {cause.rstrip('.'):.300}")
            raise

    def follow(self) -> int:
        """Take orders until the last, which is the exit status."""
        with self.signals.held(raising=False):
            while True:
                try:
                    world.current().patient = True
                    order = _exchange(self.signals.number)[0]
                    world.current().patient = False
                    if isinstance(order, int):
                        return order
                    with suppress(PlaitError):  # the first rank has it too, or learns of it as a lost link
                        self.obey(*order)
                except world.LinkError:
                    self.rejoin()

    def rejoin(self, check: Callable[[], None] = lambda: None) -> None:
        def meanwhile() -> None:
            self.signals.check()
            check()

        old = world.current()
        world.meet(old.root, old.rank, old.size, old.timeout, REJOIN_FACTOR * old.timeout, meanwhile)


class Crew:
    """The first rank's side. Under torchrun, the other ranks stay in `join`; otherwise `start` makes them."""

    def __init__(self, settings: EvalSettings, signals: Signals) -> None:
        self.settings, self.signals, self.own = settings, signals, Rank(signals)
        self._followers: list[subprocess.Popen[bytes]] = []
        self._cleanup = ExitStack()

    @property
    def trainer(self) -> Trainer:
        return self.own.trainer

    @property
    def linked(self) -> bool:
        """Whether orders can be given."""
        return self.size == 1 or (world.joined() and not world.current().pulse.failure)

    @property
    def may_recover(self) -> bool:
        """Under torchrun, ranks that have failed to meet again are left to its restarts."""
        return bool(self._followers) or world.joined()

    @functools.cached_property
    def size(self) -> int:
        return layouts.meshes(self.settings)[0].size

    def join(self) -> None:
        world.join_torchrun(timeout=self.settings.rank_timeout, check=self.signals.check)
        if world.current().rank:
            sys.exit(self.own.follow())

    def start(self, model: models.Model) -> None:
        self.model = model
        layouts.check(self.settings, model)
        if self.size > launched()[1]:
            threads = torch.get_num_threads()
            torch.set_num_threads(max(threads // self.size, 1))
            self._cleanup.callback(torch.set_num_threads, threads)
            self._spawn()
        self._create()

    def call(self, work: Callable[Concatenate[Any, P], T], *args: P.args, **_: P.kwargs) -> T:
        """Run a method of `Trainer` on every rank, and give this one's result."""
        if self.size == 1:
            return self.own.obey(work, args)
        with self.signals.held():
            for number in filter(None, _exchange((work, args))[1:]):
                self.signals.deliver(number)
            return self.own.obey(work, args)

    def recover(self, step: int | None) -> bool:
        """Link the ranks again. Gives whether all still stand at `step`; if not, they hold no state now."""
        hung = not world.joined() or world.current().pulse.hung
        if self._followers and (hung or any(each.poll() is not None for each in self._followers)):
            self._dismiss(0)
            self._spawn()
        else:
            self.own.rejoin(self._check_followers)
        if step is not None and self.call(Rank.steps_applied) == {step}:
            return True
        self._create()
        return False

    def close(self, status: int) -> None:
        with self._cleanup:
            linked = world.joined() and not world.current().pulse.failure
            with suppress(world.LinkError):
                if linked and world.current().rank == 0:
                    _exchange(status)
            self._dismiss(10 * linked)
            self.own.close()

    def _create(self) -> None:
        # Rewards and tools stay here, and may be functions that no other process could import.
        settings = replace(self.settings, reward=["exact"], reward_weight=None, reward_per=None, tool=None)
        self.call(Rank.create, settings, self.model if launched()[1] == 1 else None)

    def _spawn(self) -> None:
        """They meet through a file in a private folder, since torchrun's store would listen on every interface."""
        store = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="plait-ranks-"))) / "store"
        environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        timeout = self.settings.rank_timeout
        for rank in range(1, self.size):
            command = [sys.executable, "-c", FOLLOWER, *map(str, (store, rank, self.size, timeout)), *sys.path]
            self._followers.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, process_group=0))
        world.join(dist.FileStore(str(store)), 0, self.size, 0, self.size, timeout=timeout, check=self._check_followers)

    def _check_followers(self) -> None:
        for rank, process in enumerate(self._followers, 1):
            if process.poll() is not None:
                raise world.LinkError(
                    f"The ranks cannot go on: rank {rank} has ended with status {process.returncode}."
                )

    def _dismiss(self, seconds: float) -> None:
        while self._followers:
            with self._followers.pop() as process:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(seconds)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        world.leave()


def _exchange(value: Any) -> list[Any]:
    return world.current().exchange(tuple(range(world.current().size)), value)


def follow_parent(store: str, rank: str, size: str, timeout: str) -> None:
    """The whole life of a rank that the first has started."""

    def die_with_parent() -> None:
        os.read(0, 1)  # standard input closes when it ends, however it ends
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=die_with_parent, daemon=True).start()
    quiet_libraries()
    with Signals(lambda: None) as signals:
        world.join(dist.FileStore(store), int(rank), int(size), int(rank), int(size), timeout=float(timeout))
        own = Rank(signals)
        try:
            own.follow()
        except (PlaitError, KeyboardInterrupt):
            pass  # the first rank reports it
        except BaseException:
            traceback.print_exc()
        own.close()
        os._exit(0)
