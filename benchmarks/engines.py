"""Times the engines' rollouts, a weight sync to a server, and a hit in each KV tier. Prints Markdown tables."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch

from benchmarks.workloads import MODEL, WORKLOADS
from plait import models, rollout
from plait.rollout.runner import bytes_per_token

ROUNDS = 3
RNG = random.Random(0)


def prompt(tokens: int) -> list[int]:
    return RNG.choices(range(100, 20_000), k=tokens)


def medians(work: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Seconds for each piece of work, taken in turns after one round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(ROUNDS + 1):
        for name, f in work.items():
            started = time.perf_counter()
            f()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def rollouts(model: models.Model, params: models.Params[torch.Tensor]) -> None:
    engines = [
        rollout.engine(model, "embedded"),
        *(rollout.engine(model, "vllm", numerics=n) for n in ("exact", "native")),
    ]
    print("\n| workload | engine | rollout | completion tokens/s |\n| --- | --- | --- | --- |")
    for name, workload in WORKLOADS.items():
        prompts = [prompt(workload.prompt_tokens) for _ in range(workload.prompts)]
        options = {"n": workload.group, "sampling": rollout.Sampling(workload.new_tokens, ignore_eos=True)}
        work = {
            e.name: lambda e=e, prompts=prompts, options=options: e.sample(params, prompts, **options) for e in engines
        }
        for engine, seconds in medians(work).items():
            tokens = workload.prompts * workload.group * workload.new_tokens
            print(f"| {name} | {engine} | {seconds:.1f} s | {tokens / seconds:.0f} |", flush=True)
    for engine in engines:
        engine.close()


def sync(model: models.Model, params: models.Params[torch.Tensor], folder: Path) -> None:
    command = [sys.executable, "-m", "plait", "serve", "--model", MODEL, "--port", "0", "--weights-dir", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stdout if line.startswith("Serving"))
            engines = {
                "in process": rollout.engine(model, "vllm"),
                "to a server, over NIXL": rollout.engine(model, url),
                "to a server, through a folder": rollout.engine(model, url, weights_dir=folder),
            }
            work = {name: lambda e=e: (params.norm.add_(1e-4), e.load(params)) for name, e in engines.items()}
            print("\n| weight sync | time |\n| --- | --- |")
            for name, seconds in medians(work).items():
                print(f"| {name} | {seconds:.2f} s |", flush=True)
                engines[name].close()
        finally:
            server.terminate()


def tiers(model: models.Model, params: models.Params[torch.Tensor], folder: Path, length: int = 1024) -> None:
    """The cache holds one prompt and the small host tier two, so each of four is pushed out before it returns."""
    size, prompts = length * bytes_per_token(model), [prompt(length) for _ in range(4)]
    sources = {
        "computed again": (),
        "host memory": (rollout.Tiers(8 * size),),
        "a folder": (rollout.Tiers(int(2.2 * size), (folder,)),),
    }
    print(f"\n| {length} prompt tokens from | time to the first token |\n| --- | --- |")
    for name, connectors in sources.items():
        with closing(rollout.engine(model, "vllm", cache_tokens=length + 32, connectors=connectors)) as engine:
            engine.load(params)
            times = []
            for ids in prompts * 2:
                started = time.perf_counter()
                engine.submit(rollout.Request(0, tuple(ids), rollout.Sampling(1), (0,)))
                while not engine.poll():
                    pass
                times.append(time.perf_counter() - started)
            print(f"| {name} | {statistics.median(times[len(prompts) :]):.2f} s |", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    loaded, parts = models.load(MODEL), sys.argv[1:] or ["sync", "tiers", "rollouts"]
    with tempfile.TemporaryDirectory() as scratch:
        # Rollouts come last, since vLLM's stock CPU worker changes `torch` for the rest of the process.
        for part in parts:
            rollouts(*loaded) if part == "rollouts" else {"sync": sync, "tiers": tiers}[part](*loaded, Path(scratch))
