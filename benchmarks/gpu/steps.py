"""Whole GRPO steps on the embedded sampler, against the hardware's floors."""

import functools
import statistics
from typing import Any

import torch

import plait
from benchmarks.flops import forward_flops
from benchmarks.gpu.timing import kernel_times, timed
from benchmarks.gpu.workloads import COPY, MATMUL, PEAK, WORKLOADS, build, decode_bytes
from plait import optim, passes, rl, rollout


def measure(name: str, numerics: str, steps: int, layers: int | None = None, profile: bool = False) -> dict[str, Any]:
    """Medians of `steps` steps after the first. An exact step counts only if no token's value differs."""
    workload, exact = WORKLOADS[name], numerics == "exact"
    model, params = build(workload, layers)
    jit = functools.partial(plait.jit, pipeline=passes.default(strict=exact, exact=exact))
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-6))
    state = rl.State.create(params, optimizer)
    del params
    update = jit(rl.grpo_step(rl.Objective(model), optimizer), donate="state")
    engine = rollout.engine(model, "embedded", numerics=numerics, jit=jit, cache_tokens=workload.tokens * 9 // 8)

    def sample(key: int, tokens: int = workload.new_tokens) -> list[rollout.Group]:
        sampling = rollout.Sampling(tokens, ignore_eos=True)
        return engine.sample(state.params, prompts[key], n=workload.group, key=key, sampling=sampling)

    def learn(groups: list[rollout.Group]) -> None:
        nonlocal state
        rewards = [[sum(each.ids) % 1000 / 1000 for each in group.completions] for group in groups]
        state, metrics = update(state, rl.pack(groups, rl.advantages(rewards)))
        assert metrics["logprob_compared"] == workload.prompts * workload.group * workload.new_tokens
        assert metrics["logprob_mismatch"] == 0 if exact else metrics["logprob_gap"] < 5, metrics
        assert 0 < metrics["grad_norm"] < torch.inf

    prompts, rounds = [workload.draw_prompts(key) for key in range(steps + 1)], []
    for key in range(steps + 1):
        groups, sampling = timed(functools.partial(sample, key))
        rounds.append((sampling, timed(functools.partial(learn, groups))[1]))
    sampling, learning = map(statistics.median, zip(*(rounds[1:] or rounds), strict=True))
    prefill = min(timed(lambda: sample(0, 1))[1] for _ in range(2))
    if profile:
        with kernel_times(f"{name}, {numerics}, rollout"):
            groups = sample(0)
        with kernel_times(f"{name}, {numerics}, update"):
            learn(groups)

    flops, floor = 3 * forward_flops(groups, model.config), decode_bytes(workload, model.config) / COPY
    decoding = (sampling - prefill) * workload.new_tokens / (workload.new_tokens - 1)
    return {
        "workload": name,
        "numerics": numerics,
        "step": f"{sampling + learning:.2f} s",
        "rollout": f"{sampling:.2f} s",
        "update": f"{learning:.2f} s",
        "decode, tokens/s": f"{workload.prompts * workload.group * workload.new_tokens / decoding:,.0f}",
        "decode, of its floor": f"{floor / decoding:.0%}",
        "update's utilisation": f"{flops / PEAK / learning:.0%}",
        "step, of its floor": f"{(floor + flops / MATMUL) / (sampling + learning):.0%}",
        "peak memory": f"{torch.cuda.max_memory_allocated() / 2**30:.0f} GiB",
        "first step": f"{sum(rounds[0]):.0f} s",
    }
