"""A process that stands between plait and a reward worker, so that nothing the worker starts outlives either."""

import ctypes
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

SET_PARENT_DEATH_SIGNAL, SET_CHILD_SUBREAPER = 1, 36  # options of Linux's `prctl`


def fork(in_reaper: Callable[[], None]) -> None:
    """Return in a child. This process ends it when standard input has a byte or closes, as it does when plait dies.

    A process waits for that, not a thread of the worker: a reward that is stuck in C code never lets a thread run.
    On Linux it also adopts orphans, and so finds those that have left the process group.
    """
    _prctl(SET_CHILD_SUBREAPER, 1)
    if (worker := os.fork()) == 0:
        _prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        return
    in_reaper()
    dismissed = threading.Event()

    def watch() -> None:
        os.read(0, 1)
        dismissed.set()
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    while [pid for pid in _children() if _end(pid)]:  # each leaves its own children to this process
        pass
    if dismissed.is_set():
        os.killpg(0, signal.SIGKILL)
    _exit_as(os.waitstatus_to_exitcode(ended[1]))


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _children() -> list[int]:
    children = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has just ended
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(process.name))
    return children


def _end(child: int) -> bool:
    with suppress(OSError):
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        return True
    return False


def _exit_as(code: int) -> None:
    """With the worker's status or signal, for plait to name."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)
