"""Worker processes that can be killed, each driven by a thread, so that their caller never waits."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from plait.run.reward_worker import Arguments, Failure, Function

IMPORT_SECONDS = 600  # a user's file may load a model
# Not `multiprocessing.Process`, which would import the caller's main module again, and torch with it.
WORKER = "import sys; sys.path[:] = sys.argv[2:]; from plait.run.{} import serve; serve(int(sys.argv[1]))"


def answer_of(future: Future[Any]) -> Any:
    """Wait in short spells: a signal that another thread takes, or that comes just before, does not end a wait."""
    while not wait([future], 0.2).done:
        pass
    return future.result()


class Pool:
    """Up to `size` workers, started when they are needed. `pickled` holds the functions that were given from Python.

    A worker runs `serve` of `module`.
    """

    def __init__(self, size: int, pickled: bytes, say: Callable[[str], None], module: str = "reward_worker") -> None:
        self._pickled, self._say, self._module = pickled, say, module
        self._threads = ThreadPoolExecutor(size, "plait-reward")
        self._idle: list[_Worker] = []
        self._closed = False

    def submit(
        self, function: Function, arguments: Arguments | None, seconds: float, abandoned: Callable[[], bool] = bool
    ) -> Future[Any]:
        """The worker's answer, or None if `seconds` pass first. The call is broken off once `abandoned()` holds."""
        return self._threads.submit(self._ask, function, arguments, seconds, lambda: self._closed or abandoned())

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(cancel_futures=True)
        while self._idle:
            self._idle.pop().kill()

    def _ask(
        self, function: Function, arguments: Arguments | None, seconds: float, abandoned: Callable[[], bool]
    ) -> Any:
        if abandoned():
            raise CancelledError
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = _Worker(self._pickled, self._say, self._module)
        try:
            answer = worker.ask(function, arguments, seconds, abandoned)
        except BaseException as error:
            worker.kill()  # its late answer must not be taken for the next one
            if isinstance(error, TimeoutError):
                stuck = Failure(f"Importing the {function.kind} {function} has not ended after {IMPORT_SECONDS} s.")
                return None if function in worker.required else stuck
            if not isinstance(error, EOFError | OSError):
                raise
            code = worker.process.returncode
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return Failure(f"The process that ran the {function.kind} {function} died: {cause}.", crashed=True)
        self._idle.append(worker)
        return answer


class _Worker:
    """In a session of its own, which Ctrl-C does not reach. `process` is its reaper."""

    def __init__(self, pickled: bytes, say: Callable[[str], None], module: str) -> None:
        self.required: dict[Function, list[str]] = {}  # for the functions that it has imported
        self._unsent = [pickled]
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", WORKER.format(module), str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.relay = threading.Thread(target=self._relay, args=(say,), daemon=True)
        self.relay.start()

    def ask(
        self, function: Function, arguments: Arguments | None, seconds: float, abandoned: Callable[[], bool]
    ) -> Any:
        if self._unsent:
            self.connection.send(self._unsent.pop())
        if function not in self.required:  # the import does not count against the call
            if isinstance(answer := self._exchange((function, None), IMPORT_SECONDS, abandoned), Failure):
                return answer._replace(crashed=False)
            self.required[function] = answer
        return self._exchange((function, arguments), seconds, abandoned) if arguments else self.required[function]

    def kill(self) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process.stdin as reaper:
            reaper.write("\n")  # closing alone would not do if this process has forked since
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.connection.close()
        self.relay.join(timeout=1)

    def _exchange(self, request: Any, seconds: float, abandoned: Callable[[], bool]) -> Any:
        deadline = time.monotonic() + seconds
        try:
            self.connection.send(request)
            while not self.connection.poll(0.1):
                if self.process.poll() is not None:  # its children may hold the connection open
                    raise EOFError
                if abandoned():
                    raise CancelledError
                if time.monotonic() > deadline:
                    raise TimeoutError
            return self.connection.recv()
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)  # for the reaper to pass on how the worker ended
            raise

    def _relay(self, say: Callable[[str], None]) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                say(line.rstrip("\n"))
