"""Times each command on a small input and a large one, from the start of its process. Prints a Markdown table."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from benchmarks import workloads
from benchmarks.asynchronous import server
from benchmarks.gpu.timing import timed
from benchmarks.workloads import LARGER, MODEL, WORKLOADS
from plait import models

SCORED = f"--model {MODEL} --reward rewards.py:reward"
TRAIN = (
    f"train {SCORED} --steps 1 --prompts-per-step 1 --group-size 2 --max-new-tokens 4 --data {{0}}.jsonl --out {{0}}"
)
PROFILE = f"profile --model {MODEL} --repeats 1 --prompts-per-step"

# Each command's line, what varies in it, and its small and large value.
CASES = {
    "train": (TRAIN, "a tiny step, a save and the model, with {} rows of data", 16, 160_000),
    "eval": (f"eval {SCORED} --max-new-tokens 16 --data {{}}.jsonl", "{} prompts", 16, 160),
    "sample": (f"sample --model {MODEL} --max-new-tokens 16 --prompt Hello --samples {{}}", "{} samples", 16, 160),
    "verify": (f"verify --model {MODEL} --tokens {{}}", "{} tokens in each completion", 4, 40),
    "profile": (PROFILE + " {} --max-new-tokens 4", "{} groups", 1, 10),
    "graph": ("graph --model {0} --out {0}-graph", "{} parameters", "135M", "360M"),
    "export": ("export {0} --out {0}-export", "{} parameters", "135M", "360M"),
    "report": ("report run-{}", "{} steps", 1000, 10_000),
}


def seconds(line: str) -> float:
    command = [sys.executable, "-m", "plait", *line.split()]
    return timed(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))[1]


def prepare() -> None:
    """The inputs, in the working folder. A first run of the commands that compile fills the compiler's cache."""
    shutil.copy(workloads.__file__, "rewards.py")
    rows = [json.dumps(row) + "\n" for row in workloads.rows(WORKLOADS["short"], 40)]
    for count in 4, 16, 160, 160_000:
        Path(f"{count}.jsonl").write_text("".join(rows[i % len(rows)] for i in range(count)))
    for name, model in ("135M", MODEL), ("360M", LARGER):
        Path(name).symlink_to(models.load(model)[0].folder)
    for line in TRAIN.format(4), CASES["verify"][0].format(2):
        seconds(line)
    for steps in 1000, 10_000:
        Path(f"run-{steps}").mkdir()
        for log in "metrics.jsonl", "samples.jsonl":
            record = json.loads(Path("4", log).read_text())
            lines = (json.dumps(record | {"step": step + 1}) + "\n" for step in range(steps))
            Path(f"run-{steps}", log).write_text("".join(lines))


def table() -> Iterator[str]:
    yield "| command | on | small | large |\n| --- | --- | --- | --- |"
    yield f"| `plait --help` | | {seconds('--help'):.2f} s | |"
    for name, (line, what, *sizes) in CASES.items():
        both = " and ".join(f"{size:,}" if isinstance(size, int) else size for size in sizes)
        small, large = (seconds(line.format(size)) for size in sizes)
        yield f"| `plait {name}` | {what.format(both)} | {small:.1f} s | {large:.1f} s |"
    started = time.perf_counter()
    with server(MODEL):
        yield f"| `plait serve` | until it listens | {time.perf_counter() - started:.1f} s | |"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        prepare()
        for row in table():
            print(row, flush=True)
