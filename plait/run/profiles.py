"""`plait profile`: where the time of a step goes. The step is a run's own, on made-up prompts, and saves nothing."""

import gzip
import json
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console

from plait import models, rollout
from plait.errors import PlaitError
from plait.fx.summary import Table, flop, size
from plait.run import files, updates
from plait.run.commands import announce, ranks
from plait.run.crew import Crew
from plait.run.display import Display
from plait.run.inspection import ProfileSettings
from plait.run.programs import forward_flops
from plait.run.sampler import CrewEngine
from plait.run.timeline import Time, kernel_times
from plait.run.trainer import Trainer
from plait.target import Target, default_device

PHASES = ("rollout", "update")
TRACED_TOKENS = 32  # of each completion in the traced rollout: a trace grows by thousands of events with each
SHOWN_KERNELS = 10


@dataclass(frozen=True, repr=False)
class Profile:
    """`seconds` and `flops` have the `PHASES` and the whole `step`, `kernels` the `PHASES`."""

    title: str
    seconds: dict[str, float]  # medians, without the profiler
    first: dict[str, float]  # the seconds of the step that compiled
    tokens: int  # in all completions
    flops: dict[str, float]  # needed, with each prompt counted once
    ceiling: float  # the FLOP/s of a large matrix product, times the ranks
    peak_bytes: int  # on the first rank
    kernels: dict[str, list[Time]]  # on the first rank, longest first
    trace: Path

    def __repr__(self) -> str:
        rows = [
            (
                phase,
                f"{seconds:.3f}",
                f"{self.first[phase]:.1f}",
                f"{self.tokens / seconds:,.0f}",
                flop(self.flops[phase] / seconds) + "/s",
                f"{self.flops[phase] / seconds / self.ceiling:.1%}",
            )
            for phase, seconds in self.seconds.items()
        ]
        tables = [Table(("Phase", "seconds", "at first", "tokens/s", "needed", "utilisation"), rows)]
        tables += [_kernel_table(phase, times) for phase, times in self.kernels.items()]
        notes = (
            f"Utilisation is of the {flop(self.ceiling)}/s that a large matrix product reaches here.\n"
            f"Peak memory: {size(self.peak_bytes)}.\n"
            f"Wrote {self.trace}, which Perfetto opens. Its rollout has at most {TRACED_TOKENS} new tokens."
        )
        return "\n\n".join([self.title, *map(str, tables), notes])


def profile(settings: ProfileSettings, console: Console | None = None) -> Profile:
    """Progress goes to `console`, by default on standard error."""
    with Display(console or Console(stderr=True)) as display, ranks(settings, display) as (_, make_crew):
        announce(settings, display)
        model, device, new = models.describe(settings.model), default_device(), settings.max_new_tokens
        if settings.prompt_tokens + new > model.config.context:
            raise PlaitError(
                f"--prompt-tokens and --max-new-tokens pass the model's context of {model.config.context}."
            )
        (crew := make_crew()).start(model)
        crew.call(Trainer.prepare)
        step = _Step(settings, model, crew, display)

        first, *timed = [step.timed(key) for key in range(settings.repeats + 1)]
        peak_bytes = _peak_bytes(device)
        if device.type == "cpu":
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # a CUDA build would log an error for the missing GPU
        with torch.profiler.profile() as profiler:
            step.sample(0, min(new, TRACED_TOKENS))
            step.update()
        with display.phase("reading the trace"):
            kernels = _export(profiler, settings.trace)

        forward = forward_flops(settings, model)
        flops = {"rollout": forward, "update": forward * (3 - bool(settings.lora) + bool(settings.beta))}
        return Profile(
            title=f"{settings.prompts_per_step} × {settings.group_size} completions of {new} tokens, after prompts of "
            f"{settings.prompt_tokens}, for {Target.of(device)} on {crew.trainer.mesh}, with {step.engine.name}",
            seconds={phase: statistics.median(each[phase] for each in timed) for phase in first},
            first=first,
            tokens=settings.prompts_per_step * settings.group_size * new,
            flops=flops | {"step": sum(flops.values())},
            ceiling=_matmul_rate(device, model.dtype) * crew.size,
            peak_bytes=peak_bytes,
            kernels=kernels,
            trace=settings.trace,
        )


class _Step:
    """Completions have full length and rewards vary in each group, so that no work is left out."""

    def __init__(self, settings: ProfileSettings, model: models.Model, crew: Crew, display: Display) -> None:
        self.settings, self.crew, self.display, self.engine = settings, crew, display, CrewEngine(crew)
        draw, words = random.Random(0), range(model.config.vocabulary)
        self.prompts = [draw.choices(words, k=settings.prompt_tokens) for _ in range(settings.prompts_per_step)]
        self.groups: list[rollout.Group] = []

    def timed(self, key: int) -> dict[str, float]:
        self.groups = self.sample(key, self.settings.max_new_tokens)
        self.update()
        seconds = {phase: self.display.seconds[phase] for phase in PHASES}
        return seconds | {"step": sum(seconds.values())}

    def sample(self, key: int, tokens: int) -> list[rollout.Group]:
        n = self.settings.group_size
        sampling = rollout.Sampling(tokens, ignore_eos=True, top_k=self.settings.top_k, top_p=self.settings.top_p)
        with self._phase("rollout"):
            return self.engine.sample(None, self.prompts, n=n, key=key, sampling=sampling)  # type: ignore[arg-type]

    def update(self) -> None:
        advantages = [[(-1.0) ** i for i in range(self.settings.group_size)]] * len(self.groups)
        with self._phase("update"):
            self.crew.call(updates.learn, self.groups, advantages, self.settings.lr, self.settings.token_budget, False)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        with self.display.phase(name), torch.profiler.record_function(name):
            yield
            _finish(default_device())


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _export(profiler: torch.profiler.profile, path: Path) -> dict[str, list[Time]]:
    """The times come from the file: the profiler's own summary takes minutes for a real model."""
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(plain := Path(folder, "trace.json")))
        trace = plain.read_bytes()
    with files.replacing(path) as new:
        new.write_bytes(gzip.compress(trace, compresslevel=3))
    return kernel_times(json.loads(trace)["traceEvents"], PHASES)


def _kernel_table(phase: str, times: list[Time]) -> Table:
    total, rest = sum(each.seconds for each in times), times[SHOWN_KERNELS:]
    others = Time(f"{len(rest)} others", sum(each.calls for each in rest), sum(each.seconds for each in rest))
    rows = [
        (each.name[:70], f"{each.calls:,}" * bool(each.calls), f"{each.seconds:.3f}", f"{each.seconds / total:.1%}")
        for each in times[:SHOWN_KERNELS] + [others] * bool(rest)
    ]
    return Table((f"Kernels in the traced {phase}", "calls", "seconds", "share"), rows)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    n, seconds = 8192 if device.type == "cuda" else 1536, []
    x = torch.empty(n, n, device=device, dtype=dtype).normal_(generator=torch.Generator(device))
    for _ in range(6):
        _finish(device)
        started = time.perf_counter()
        torch.mm(x, x)
        _finish(device)
        seconds.append(time.perf_counter() - started)
    return 2 * n**3 / min(seconds)
