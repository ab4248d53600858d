"""Times whole GRPO steps on each layout, counts the bytes that the first rank sends, and times the fixed tree."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from rich.console import Console

from benchmarks import workloads
from benchmarks.workloads import MODEL, WORKLOADS
from plait import kernels, run, tree
from plait.kernels.cpu.matmul import onednn_linear
from plait.run.trainer import Trainer
from plait.sharding.collectives import AllReduce

LAYOUTS = {"one": {}, "dp2": {"dp": 2}, "cp2": {"cp": 2}, "tp3": {"tp": 3}}
ROWS = {"decode": 32, "update": 1200}  # of SmolLM2's width, as in the workload "short"


def written() -> int:
    """By this process, to sockets and files alike. A step's logs are a few kilobytes."""
    return int(dict(line.split() for line in Path("/proc/self/io").read_text().splitlines())["wchar:"])


def milliseconds(*works: Callable[[], object]) -> list[float]:
    """The median of each, taken in turn."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(41):
        for work, each in zip(works, times, strict=True):
            started = time.perf_counter()
            work()
            each.append(1e3 * (time.perf_counter() - started))
    return [statistics.median(each) for each in times]


def all_reduces(trainer: Trainer) -> dict[str, list[float]]:
    exact, stock = (AllReduce(trainer.mesh.everyone, exact=each) for each in (True, False))
    return {
        f"all-reduce on {trainer.mesh.size} ranks, {rows} rows": milliseconds(
            lambda x=x: exact([x]), lambda x=x: stock([x])
        )
        for rows in ROWS.values()
        for x in [torch.ones(rows, 576)]
    }


def projections() -> dict[str, list[float]]:
    weight = kernels.constant(torch.randn(576, 1536))
    return {
        f"the MLP's output projection, {rows} rows": milliseconds(
            lambda x=x: onednn_linear(x, weight, None, 3), lambda x=x: onednn_linear(x, weight, None, 1)
        )
        for rows in ROWS.values()
        for x in [torch.randn(rows, 1536)]
    }


def measure(name: str, folder: Path, steps: int) -> tuple[list[str], dict[str, list[float]]]:
    """Print the layout's row. Gives its first step's samples, and the times of its all-reduces."""
    workload = WORKLOADS["short"]
    settings = run.Settings(
        model=MODEL,
        data=folder / "data.jsonl",
        reward=[f"{workloads.__file__}:reward"],
        out=folder / name,
        prompts_per_step=workload.prompts,
        group_size=workload.group,
        max_new_tokens=workload.new_tokens,
        ignore_eos=True,
        strict=True,
        **LAYOUTS[name],
    )
    with run.start(settings, Console(quiet=True)) as training:
        first, before = training.step(), written()
        lines = [training.step() for _ in range(steps)]
        sent, mesh = (written() - before) / steps, training.trainer.mesh
        for line in lines:
            workload.check(line)
        seconds = [
            statistics.median(line[f"time/{phase}"] for line in lines) for phase in ("step", "rollout", "update")
        ]
        state = sum(x.nbytes for x in tree.tensors(training.state))
        cells = [*(f"{each:.1f} s" for each in seconds), f"{sent / 1e6:,.0f} MB", f"{state / 1e6:,.0f} MB"]
        print(f"| {mesh} | {' | '.join(cells)} | {first['grad_norm']:.6f} |", flush=True)
        reductions = training.crew.call(all_reduces) if name in ("dp2", "tp3") else {}
    return (folder / name / "samples.jsonl").read_text().splitlines()[: workload.prompts], reductions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after the first")
    options = parser.parse_args()
    print("| layout | step | rollout | update | sent by a rank | state of a rank | first gradient norm |")
    print("| --- " * 7 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_rows(Path(folder), WORKLOADS["short"], options.steps + 1)
        samples, reductions = zip(
            *(measure(name, Path(folder), options.steps) for name in options.layouts), strict=True
        )
    assert all(each == samples[0] for each in samples), "the layouts drew different first samples"
    print("\nEvery layout drew the same first samples, with the same log-probabilities.")
    print("\n| work | in the fixed tree | in the library's own order |\n| --- | --- | --- |")
    for table in projections(), *reductions:
        for work, (ours, theirs) in table.items():
            print(f"| {work} | {ours:.2f} ms | {theirs:.2f} ms |")


if __name__ == "__main__":
    from benchmarks import layouts  # under its own name, by which the other ranks find `all_reduces`

    layouts.main()
