"""Times the first step of a model with SmolLM2's widths at two depths, each from an empty cache."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.workloads import MODEL


def measure(layers: int) -> None:
    import torch

    import plait
    from plait import models, optim, rl, rollout

    model, params = models.load(MODEL, device="cpu")
    model = dataclasses.replace(model, config=dataclasses.replace(model.config, layers=layers))
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-6))
    state = rl.State.create(dataclasses.replace(params, layers=params.layers[:layers]), optimizer)
    engine, update = rollout.engine(model), plait.jit(rl.grpo_step(rl.Objective(model), optimizer), donate="state")

    def step() -> float:
        started = time.perf_counter()
        groups = engine.sample(state.params, [list(range(20))], n=2, sampling=rollout.Sampling(4, ignore_eos=True))
        update(state, rl.pack(groups, [[1.0, -1.0]], device="cpu"))
        return time.perf_counter() - started

    first, second = step(), step()
    print(f"| {layers} | {first - second:.1f} s | {torch._dynamo.utils.counters['stats']['unique_graphs']} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[1]))
    else:
        print("| layers | tracing and compiling | compiled graphs |\n| --- | --- | --- |", flush=True)
        for depth in ("2", "30"):
            with tempfile.TemporaryDirectory() as cache:
                environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
                subprocess.run([sys.executable, "-m", "benchmarks.depth", depth], env=environment, check=True)
