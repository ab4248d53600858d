"""Times whole GRPO steps of plait and of TRL on the CPU, in turns, and prints a Markdown table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.sides import SIDES
from benchmarks.workloads import WORKLOADS, write_rows


class Side:
    """A running trainer, which has taken its first step."""

    def __init__(self, name: str, workload: str, data: Path) -> None:
        environment = os.environ | {
            "TORCHINDUCTOR_CACHE_DIR": str(data.parent / f"{name}-cache"),
            "TMPDIR": str(data.parent),  # where Inductor keeps its precompiled headers
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command, started = [sys.executable, "-m", "benchmarks.sides", name, workload, str(data)], time.perf_counter()
        self.process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        self._read()
        self.first = time.perf_counter() - started
        self.steps: list[dict[str, float]] = []

    def step(self) -> None:
        print(file=self.process.stdin)
        self.steps.append(self._read())

    def median(self, key: str) -> float:
        return statistics.median(step[key] for step in self.steps)

    def close(self) -> None:
        self.process.communicate()

    def _read(self) -> dict[str, float]:
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.process.args} ended with {self.process.wait()}")
        return json.loads(line)


def measure(workload: str, names: list[str], steps: int, folder: Path) -> None:
    data = write_rows(folder, WORKLOADS[workload], steps + 1)
    sides = {name: Side(name, workload, data) for name in names}
    for _ in range(steps):
        for side in sides.values():
            side.step()
    for side in sides.values():
        side.close()
    best_peer = min((side.median("step") for name, side in sides.items() if "trl" in name), default=float("nan"))
    for name, side in sides.items():
        step, rollout, times = side.median("step"), side.median("rollout"), [each["step"] for each in side.steps]
        print(
            f"| {workload} | {name} | {step:.1f} s ({min(times):.1f} to {max(times):.1f}) | {rollout:.1f} s "
            f"| {step - rollout:.1f} s | {best_peer / step:.2f}× | {side.steps[-1]['peak']:.2f} GiB "
            f"| {side.first:.0f} s |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after the first")
    options = parser.parse_args()
    print("| workload | trainer | step | rollout | rest | speed against the best TRL | peak memory | first step |")
    print("| --- " * 8 + "|", flush=True)
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            measure(workload, options.sides, options.steps, Path(folder))


if __name__ == "__main__":
    main()
