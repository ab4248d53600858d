"""From the events of a PyTorch profiler's trace to the time in each kernel."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Event = dict[str, Any]  # its `ts` and `dur` are microseconds

INDUCTOR = "Inductor's code"


class Time(NamedTuple):
    name: str
    calls: int
    seconds: float


def kernel_times(events: Sequence[Event], phases: Sequence[str]) -> dict[str, list[Time]]:
    """For each phase that `record_function` has marked, longest first. One entry is the time outside of all kernels."""
    spans = sorted(
        (event for event in events if event.get("ph") == "X"), key=lambda event: (event["ts"], -event["dur"])
    )
    marks = {event["name"]: event for event in spans if event.get("cat") == "user_annotation"}
    return {phase: _times(spans, marks[phase]) for phase in phases}


def _times(spans: list[Event], phase: Event) -> list[Time]:
    inside = [event for event in spans if phase["ts"] <= event["ts"] < phase["ts"] + phase["dur"]]
    on_gpu = [event for event in inside if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    on_host = (event for event in inside if event["tid"] == phase["tid"])
    calls, spent = Counter[str](), Counter[str]()
    for name, count, duration in ((x["name"], 1, x["dur"]) for x in on_gpu) if on_gpu else _outermost(on_host):
        calls[name] += count
        spent[name] += duration
    spent["(idle)" if on_gpu else "(Python, and waiting)"] = max(phase["dur"] - spent.total(), 0)
    return [Time(name, calls[name], duration / 1e6) for name, duration in spent.most_common()]


def _outermost(events: Iterator[Event]) -> Iterator[tuple[str, int, Any]]:
    """An op counts with all that it calls. Inductor's loops have no events: they get the rest of their graph's time."""
    op_end = graph_end = -1.0
    for event in events:
        name, start, duration = event["name"], event["ts"], event["dur"]
        if start < op_end:
            continue
        if name.startswith("## Call CompiledFxGraph"):
            graph_end = start + duration
            yield INDUCTOR, 1, duration
        elif event.get("cat") == "cpu_op" and "::" in name and not name.startswith(("autograd::", "torch::")):
            op_end = start + duration
            yield name.removeprefix("plait_kernels::"), 1, duration
            if start < graph_end:
                yield INDUCTOR, 0, -duration
