"""Clocks for work on a GPU."""

import collections
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

T = TypeVar("T")


def timed(f: Callable[[], T]) -> tuple[T, float]:
    started = now()
    result = f()
    return result, now() - started


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def kernel_times(title: str, lines: int = 24) -> Iterator[None]:
    """Print the kernels that the block spends most time in."""
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        started = now()
        yield
        seconds = now() - started
    times: dict[str, list[int]] = collections.defaultdict(list)
    for event in recording.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            times[event.name()].append(event.duration_ns())
    print(f"{title}: {seconds:.3f} s, of which {sum(map(sum, times.values())) / 1e9:.3f} s in kernels")
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))[:lines]:
        print(f"{sum(each) / 1e6:8.1f} ms {len(each):6} × {sum(each) / len(each) / 1e3:7.1f} µs  {name[:90]}")
