"""What a run shows: a line for each step and, on a terminal, a live view of the work in hand."""

import logging
import math
import os
import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from plait.run.text import number, printable

COMPILING = "Compiling. This takes a while the first time; the result is kept on disk."


def quiet_libraries() -> None:
    """For a process that is plait's own."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # A CUDA build of PyTorch says this whenever it compiles for the CPU.
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in str(record.msg))


class Display(logging.Handler):
    """While it is open it also shows what plait's loggers say."""

    def __init__(self, console: Console | None = None) -> None:
        super().__init__()
        self.console = console or Console()
        self.step, self.steps, self.stopping = 0, 0, False
        self.seconds: dict[str, float] = {}  # how long each phase took, the last time
        self._phase, self._since, self._done, self._total = "", time.perf_counter(), 0, 0
        self._compiling, self._compiled, self._announced = 0, False, False
        self._durations: deque[float] = deque(maxlen=20)
        self._last: dict[str, Any] = {}
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(console=self.console, get_renderable=self._render, transient=True, refresh_per_second=4)

    def __enter__(self) -> Self:
        log = logging.getLogger("plait")
        self._level = log.level
        log.setLevel(min(log.getEffectiveLevel(), logging.INFO))
        log.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        logging.getLogger("plait").removeHandler(self)
        logging.getLogger("plait").setLevel(self._level)

    def emit(self, record: logging.LogRecord) -> None:
        if (compiling := getattr(record, "compiling", None)) is not None:
            self._compiling += 1 if compiling else -1
            if not self._announced and not self._live.is_started:
                self.say(COMPILING)
            self._compiled = self._announced = True
        else:
            self.say("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage())

    def say(self, text: str) -> None:
        self.console.print(Text(printable(text), "yellow" if text.startswith("Warning:") else ""), soft_wrap=True)

    def stop_soon(self) -> None:
        self.stopping = True

    @contextmanager
    def phase(self, name: str, total: int = 0) -> Iterator[None]:
        """Show and time a piece of work, which `advance` counts up to `total`."""
        if self.console.is_interactive:
            self._live.start()  # not earlier: a download draws its own bars
        self._phase, self._since, self._done, self._total = name, time.perf_counter(), 0, total
        self._announced = False
        yield
        self.seconds[name] = time.perf_counter() - self._since

    def advance(self, *_: object) -> None:
        self._done += 1

    def finish_step(self, metrics: dict[str, Any]) -> None:
        if not self._compiled:
            self._durations.append(metrics["time/step"])
        self.step, self._last, self._compiled = metrics["step"], metrics, False
        parts = [
            f"step {self.step:>{len(str(self.steps))}}/{self.steps}",
            f"reward {number(metrics['reward']):>6}",
            f"grad {number(metrics['grad_norm']):>6}",
            f"length {metrics['completions/mean_length']:5.1f}",
            f"stale {stale}" if (stale := metrics.get("staleness")) else f"mismatch {metrics['logprob_mismatch']}",
            *([f"gap {metrics['logprob_gap'] or math.nan:.1g}"] if metrics["logprob_mismatch"] else []),
        ]
        rest = [f"{metrics['time/step']:.1f}s"] if self._live.is_started else [self._speed(), self._left()]
        self.say("  ".join(parts + rest).rstrip())

    def _speed(self) -> str:
        phases = "  ".join(f"{name} {self._last[f'time/{name}']:.1f}s" for name in ("rollout", "reward", "update"))
        return f"{self._last['tokens_per_second']:,.0f} tokens/s  ({phases})"

    def _left(self) -> str:
        """Judged by the steps that compiled nothing."""
        if not self._durations or self.step == self.steps:
            return ""
        return f"{timedelta(seconds=round(statistics.median(self._durations) * (self.steps - self.step)))} left"

    def _render(self) -> Group:
        count = f" {self._done}/{self._total}" if self._total else ""
        status = Text(f"{self._phase}{count}  {time.perf_counter() - self._since:.0f}s")
        if self.stopping:
            status.append("  Stopping once it is safe. Ctrl-C again stops without saving.", "yellow")
        elif self._compiling > 0:
            status.append(f"  {COMPILING}", "cyan")
        self._spinner.update(text=status)
        if not self.steps:
            return Group(self._spinner)
        progress = Table.grid(padding=(0, 2))
        progress.add_row(ProgressBar(self.steps, self.step, width=36), f"{self.step}/{self.steps} steps", self._left())
        last = [Text(f"reward {number(self._last['reward'])}  {self._speed()}", "bold")] if self._last else []
        return Group("", progress, *last, self._spinner)
