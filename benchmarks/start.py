"""Times the first step from the start of the process, with the compiler's cache empty and filled."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.step import Side
from benchmarks.workloads import WORKLOADS, write_rows

WARM_STARTS = 3


def first_step(workload: str, data: Path) -> float:
    (side := Side("plait", workload, data)).close()
    return side.first


if __name__ == "__main__":
    print("| workload | cold | warm |\n| --- | --- | --- |", flush=True)
    for name, workload in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            data = write_rows(Path(folder), workload, 1)
            cold, *warm = (first_step(name, data) for _ in range(1 + WARM_STARTS))
        print(f"| {name} | {cold:.0f} s | {statistics.median(warm):.1f} s ({min(warm):.1f} to {max(warm):.1f}) |")
