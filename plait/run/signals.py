"""Ctrl-C and SIGTERM, as an exception that arrives only where it is safe."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from plait.errors import PlaitError


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class Signals:
    """Raises `Stopped` at once, or at the end of a `held` block. Ctrl-C again, a second later, does not wait."""

    def __init__(self, on_signal: Callable[[], None]) -> None:
        self.on_signal = on_signal
        self.number, self._since, self._holding = 0, 0.0, 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if not isinstance(error, Stopped | PlaitError):
            self.check()  # a library may have wrapped the exception, or Ctrl-C may have ended its C++ compiler

    def check(self) -> None:
        if self.number:
            raise Stopped(self.number) from None

    @contextmanager
    def held(self, raising: bool = True) -> Iterator[None]:
        self._holding += 1
        try:
            yield
        finally:
            self._holding -= 1
        if raising and not self._holding:
            self.check()

    def deliver(self, number: int) -> None:
        """Take note of a signal, which another rank may have got."""
        if not self.number:
            self.number, self._since = number, time.monotonic()
            self.on_signal()

    def _handle(self, number: int, frame: object) -> None:
        if not self.number:
            self.deliver(number)
            if not self._holding:
                self.check()
        elif number == signal.SIGINT and time.monotonic() > self._since + 1:  # wrappers pass one signal on twice
            self.check()
