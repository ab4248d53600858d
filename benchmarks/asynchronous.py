"""Trains the demo against a real `plait serve`, with a reward that sleeps, with and without `--staleness`.

The server and the trainer have half of the cores each, as they would have devices of their own. Every step counts,
the first and its compiling too; the evaluations do not. Prints a Markdown table.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).parents[1] / "examples"
SLEEP = "BENCHMARK_REWARD_SECONDS"


def slow(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """The demo's reward, as late as a judge's or a sandbox's. An evaluation, which has no groups, does not wait."""
    if len(completions) > 1:
        time.sleep(float(os.environ[SLEEP]))
    return [float(each[0]["content"].strip() == right) for each, right in zip(completions, answer, strict=True)]


@contextmanager
def server(model: str) -> Iterator[str]:
    command = [sys.executable, "-m", "plait", "serve", "--model", model, "--port", "0", "--cache-tokens", "8192"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (url := next((line.split()[-1] for line in process.stdout if line.startswith("Serving")), None)):
                sys.exit(f"The server ended with {process.wait()}")
            yield url
        finally:
            process.terminate()


def measure(options: argparse.Namespace, folder: Path) -> None:
    from dataclasses import replace

    from rich.console import Console

    from plait import run

    subprocess.run([sys.executable, EXAMPLES / "year.py", folder], check=True)
    demo = run.Settings.load(EXAMPLES / "year.toml", data=folder / "train.jsonl", eval_data=folder / "held-out.jsonl")
    workers, rows, rates = demo.prompts_per_step * (options.staleness + 1), [], []
    demo = replace(demo, reward=f"{__file__}:slow", reward_per="group", reward_workers=workers, steps=options.steps)
    with server(demo.model) as url:
        for staleness in options.staleness, 0:  # whichever is first fills the compiler's cache
            settings = replace(demo, engine=url, staleness=staleness, out=folder / f"run-{staleness}")
            outcome = run.train(settings if staleness else replace(settings, eval_data=None), Console(stderr=True))
            lines = [json.loads(line) for line in (settings.out / "metrics.jsonl").read_text().splitlines()]
            rates.append(3600 * len(lines) / sum(line["time/step"] for line in lines))
            phases = (
                statistics.median(line[f"time/{name}"] for line in lines) for name in ("rollout", "reward", "update")
            )
            last = statistics.fmean(line["reward"] for line in lines[-2:])
            held_out = f"{outcome.before['reward']:.2f} to {outcome.after['reward']:.2f}" if outcome.after else ""
            times = " | ".join(f"{seconds:.1f} s" for seconds in phases)
            rows.append(
                f"| {staleness} | {rates[-1]:.0f} | {times} | {lines[0]['reward']:.2f} to {last:.2f} | {held_out} |"
            )
    print("| staleness | steps per hour | rollout | reward | update | training reward | held-out reward |")
    print("| --- " * 7 + "|", *reversed(rows), sep="\n")
    print(f"\nAsynchronous training takes {rates[0] / rates[1]:.2f}× the steps per hour.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--staleness", type=int, choices=range(1, 9), default=2)
    parser.add_argument("--sleep", type=float, default=6, help="seconds that the reward takes")
    options, cores = parser.parse_args(), os.cpu_count() or 2
    os.environ |= {SLEEP: str(options.sleep), "OMP_NUM_THREADS": str(max(cores // 2, 1)), "CUDA_VISIBLE_DEVICES": ""}
    print(f"{cores} cores, {options.steps} steps, a reward of {options.sleep:g} s\n")
    with tempfile.TemporaryDirectory() as folder:
        measure(options, Path(folder))


if __name__ == "__main__":
    main()
