"""Shows whether memory and step time stay flat over 300 steps of a tiny model, and what saving SmolLM2 costs a run."""

import os
import statistics
import tempfile
import time
from pathlib import Path

from rich.console import Console

from benchmarks import workloads
from benchmarks.workloads import MODEL, WORKLOADS
from plait import run
from tests import tiny

STEPS, WINDOW = 300, 50


def settings(folder: Path, name: str, **options: object) -> run.Settings:
    data, reward = folder / "data.jsonl", f"{workloads.__file__}:reward"
    return run.Settings.load(data=data, reward=reward, out=folder / name, ignore_eos=True, strict=True, **options)


def resident() -> float:
    """In MiB."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def soak(folder: Path) -> None:
    model = tiny.save("qwen3", folder / "tiny", max_position_embeddings=1024)
    options = settings(
        folder, "soak", model=model, steps=STEPS + 1, prompts_per_step=2, max_new_tokens=16, save_every=10
    )
    print("| steps | median step | resident memory at the end |\n| --- | --- | --- |")
    with run.start(options, Console(quiet=True)) as training:
        training.step()
        while (first := training.done + 1) <= STEPS:
            seconds = statistics.median(training.step()["time/step"] for _ in range(WINDOW))
            print(f"| {first} to {training.done} | {1e3 * seconds:.0f} ms | {resident():.0f} MiB |", flush=True)


def saving(folder: Path) -> None:
    """The whole time of a save with nothing beside it bounds what one costs in the background."""
    options = settings(folder, "save", model=MODEL, prompts_per_step=1, group_size=2, max_new_tokens=2)
    with run.start(options, Console(quiet=True)) as training:
        times = []
        for _ in range(3):
            training.step()
            started = time.perf_counter()
            training.save()
            times.append(time.perf_counter() - started)
    seconds, apart = statistics.median(times), 60 * options.save_minutes
    print(f"\nSaving SmolLM2-135M takes {seconds:.1f} s, or {seconds / apart:.1%} of the {apart:.0f} s between saves.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_rows(Path(folder), WORKLOADS["short"], 8)
        soak(Path(folder))
        saving(Path(folder))


if __name__ == "__main__":
    main()
