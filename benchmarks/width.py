"""Times one step of the Python API on the CPU for each of many shapes and features, and prints a Markdown table."""

import argparse
import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import plait
from benchmarks.flops import forward_flops
from benchmarks.gpu.timing import timed
from benchmarks.workloads import MODEL
from plait import lora, models, optim, rl, rollout


@dataclass(frozen=True)
class Setup:
    """What a compiled program depends on."""

    model: str = MODEL
    beta: float = 0.0
    rank: int = 0


@dataclass(frozen=True)
class Case:
    prompts: tuple[int, ...] = (48,) * 4  # their lengths
    group: int = 8
    sampling: rollout.Sampling = rollout.Sampling(32, ignore_eos=True)
    setup: Setup = Setup()


SHORT = Case()
CASES = {
    "short": SHORT,
    "1 × 2": Case((48,), 2),
    "16 × 2": Case((48,) * 16, 2),
    "1 × 64": Case((48,), 64),
    "uneven": Case((7, 30, 150, 700), 8, rollout.Sampling(128, ignore_eos=True, stop=("y",))),
    "2,000 tokens": Case((2000,), 4),
    "8,000 tokens": Case((8000,), 4),
    "top-p 0.9": Case(sampling=replace(SHORT.sampling, top_p=0.9)),
    "KL": Case(setup=Setup(beta=0.04)),
    "LoRA": Case(setup=Setup(rank=8)),
    "SmolLM2-360M": Case(setup=Setup(MODEL.replace("135M", "360M"))),
}


@functools.lru_cache(maxsize=1)
def stepper(setup: Setup) -> Callable[[Case], str]:
    """A function that takes a step, and gives its row."""
    model, shape = models.describe(setup.model), lora.Lora(setup.rank or 1)
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-6))
    base = lora.load_base(setup.model, model, shape) if setup.rank else models.load(setup.model)[1]
    state = rl.State.create(lora.init(model, shape) if setup.rank else base, optimizer)
    base = base if setup.rank or setup.beta else None
    update = plait.jit(rl.grpo_step(rl.Objective(model, beta=setup.beta), optimizer), donate="state")
    engine, draw = rollout.engine(model, "embedded"), random.Random(0)

    def step(case: Case) -> str:
        prompts = [draw.choices(range(100, 5000), k=length) for length in case.prompts]

        def sample() -> list[rollout.Group]:
            params = lora.merge(model, base, state.params) if setup.rank else state.params
            return engine.sample(params, prompts, n=case.group, sampling=case.sampling)

        groups, sampling = timed(sample)
        advantages = [[(-1.0) ** i for i in range(case.group)]] * len(groups)
        (_, metrics), learning = timed(lambda: update(state, rl.pack(groups, advantages), base))
        tokens = sum(len(each.ids) for group in groups for each in group.completions)
        assert metrics["logprob_compared"] == tokens and metrics["logprob_mismatch"] == 0
        forward = forward_flops(groups, model.config) / 1e9
        passes = 3 + bool(setup.beta) - bool(setup.rank)
        return (
            f"{sum(case.prompts):,} + {tokens:,} | {sampling:.1f} s | {forward / sampling:.0f} "
            f"| {learning:.1f} s | {passes * forward / learning:.0f}"
        )

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    print("| case | prompt + new tokens | rollout | its GFLOP/s | update | its GFLOP/s |\n" + "| --- " * 6 + "|")
    for name in parser.parse_args().cases:
        case = CASES[name]
        step = stepper(case.setup)
        step(replace(case, prompts=(9, 9), group=2, sampling=replace(case.sampling, max_new_tokens=3)))  # compiles
        print(f"| {name} | {step(case)} |", flush=True)


if __name__ == "__main__":
    main()
