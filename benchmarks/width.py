"""Times a step of the Python API on the CPU, on both engines, for many shapes and features. Prints a Markdown table."""

import argparse
import itertools
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

from transformers import Qwen3MoeConfig

import plait
from benchmarks.flops import forward_flops
from benchmarks.gpu.timing import timed
from benchmarks.gpu.workloads import random_model
from benchmarks.workloads import LARGER, MODEL
from plait import lora, models, optim, rl, rollout

LONG = 60  # seconds. A shorter step is taken again, since the first of its kind may compile, and pages memory in
MIXTURE = Qwen3MoeConfig(
    vocab_size=49_152,
    hidden_size=576,
    num_hidden_layers=8,
    tie_word_embeddings=True,
    num_attention_heads=9,
    num_key_value_heads=3,
    head_dim=64,
    num_experts=32,
    num_experts_per_tok=4,
    moe_intermediate_size=384,
)


@dataclass(frozen=True)
class Setup:
    """What a compiled program depends on."""

    model: str | None = MODEL  # or else MIXTURE
    beta: float = 0.0
    rank: int = 0


@dataclass(frozen=True)
class Case:
    prompts: tuple[int, ...] = (48,) * 4  # their lengths
    group: int = 8
    sampling: rollout.Sampling = rollout.Sampling(32, ignore_eos=True)
    turns: int = 1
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
    "three turns": Case(sampling=rollout.Sampling(64, ignore_eos=True, stop=("e",)), turns=3),
    "KL": Case(setup=Setup(beta=0.04)),
    "LoRA": Case(setup=Setup(rank=8)),
    "experts": Case(setup=Setup(None)),
    "SmolLM2-360M": Case(setup=Setup(LARGER)),
}


@contextmanager
def stepper(setup: Setup, folder: str) -> Iterator[Callable[[Case], tuple[str, float]]]:
    """A function that takes a step, and gives its row and its seconds."""
    if setup.rank:
        model, shape = models.describe(setup.model), lora.Lora(setup.rank)
        base, params = lora.load_base(setup.model, model, shape), lora.init(model, shape)
    else:
        model, params = models.load(setup.model) if setup.model else random_model(MIXTURE, folder)
        base = params if setup.beta else None
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-6))
    state = rl.State.create(params, optimizer)
    del params
    update = plait.jit(rl.grpo_step(rl.Objective(model, beta=setup.beta), optimizer), donate="state")
    environment = SimpleNamespace(step=lambda turn, room: range(100, 108))

    def sample(engine: rollout.Engine, case: Case, prompts: list[list[int]]) -> list[rollout.Group]:
        if case.turns > 1:
            engine = rollout.Episodes(engine, lambda request: environment, case.turns)
        params = lora.merge(model, base, state.params) if setup.rank else state.params
        return engine.sample(params, prompts, n=case.group, sampling=case.sampling)

    def step(case: Case) -> tuple[str, float]:
        draw = random.Random(0)
        prompts = [draw.choices(range(100, 5000), k=length) for length in case.prompts]
        (groups, sampling), (same, on_vllm) = (timed(partial(sample, each, case, prompts)) for each in (embedded, vllm))
        ours, theirs = ([(c.ids, c.logprobs) for group in each for c in group.completions] for each in (groups, same))
        assert ours == theirs, "the engines drew different samples"
        advantages = [[(-1.0) ** i for i in range(case.group)]] * len(groups)
        (_, metrics), learning = timed(lambda: update(state, rl.pack(groups, advantages), base))
        tokens = sum(len(each.sampled) for group in groups for each in group.completions)
        assert metrics["logprob_compared"] == tokens and metrics["logprob_mismatch"] == 0
        forward = forward_flops(groups, model.config) / 1e9
        passes = 3 + bool(setup.beta) - bool(setup.rank)
        row = (
            f"{sum(case.prompts):,} + {tokens:,} | {sampling:.1f} s | {forward / sampling:.0f} | {on_vllm:.1f} s "
            f"| {learning:.1f} s | {passes * forward / learning:.0f}"
        )
        return row, sampling + on_vllm + learning

    with closing(rollout.engine(model, "embedded")) as embedded, closing(rollout.engine(model, "vllm")) as vllm:
        step(Case((9, 9), 2, replace(SHORT.sampling, max_new_tokens=3)))  # compiles
        yield step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args().cases
    print("| case | prompt + new tokens | rollout | its GFLOP/s | on vLLM | update | its GFLOP/s |")
    print("| --- " * 7 + "|", flush=True)
    for setup, alike in itertools.groupby(names, lambda name: CASES[name].setup):
        with tempfile.TemporaryDirectory() as folder, stepper(setup, folder) as step:
            for name in alike:
                row, seconds = step(CASES[name])
                print(f"| {name} | {row if seconds > LONG else step(CASES[name])[0]} |", flush=True)
        del step


if __name__ == "__main__":
    main()
