"""The sampler and the compiled update together."""

import dataclasses
import functools
import random

import pytest
import torch
from torch.testing import assert_close

import plait
from plait import models, optim, passes, rl, rollout, tree
from tests import grpo, tiny

OPTIMIZER = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-3))
# Keeps the raw gradient as its state, where Adam would hide a factor of 2.
RECORDER = optim.Optimizer(
    lambda params: tree.map(torch.zeros_like, params), lambda grads, state, params: (grads, grads)
)


def trainer(model, optimizer=OPTIMIZER, target=None, **objective):
    jit = functools.partial(plait.jit, pipeline=passes.default(strict=True), target=target)
    update = jit(rl.grpo_step(rl.Objective(model, **objective), optimizer), donate="state")
    return update, rollout.engine(model, jit=jit, max_running=11, prefill_tokens=50, cache_tokens=1024)


def exact_step(update, engine, state, seed, longest=100):
    """A step on a random mix of everything, whose every token must be compared and found equal."""
    rng = random.Random(seed)
    prompts = [
        [rng.randrange(tiny.VOCABULARY) for _ in range(rng.choice([1, 17, 65, rng.randint(2, longest)]))]
        for _ in range(rng.randint(1, 3))
    ]
    sampling = rollout.Sampling(rng.choice([1, 2, rng.randint(3, longest // 3)]), rng.choice([0.6, 1.0, 1.5]))
    groups = engine.sample(state.params, prompts, n=rng.choice([2, 3, 8]), key=seed, sampling=sampling)
    advantages, device = rl.advantages(grpo.rewards(groups, seed)), state.params.norm.device
    state, metrics = update(state, rl.pack(groups, advantages, token_budget=rng.choice([90, 2048]), device=device))
    tokens = sum(len(completion.ids) for group in groups for completion in group.completions)
    assert [metrics[f"logprob_{name}"] for name in ("compared", "mismatch", "gap")] == [tokens, 0, 0]
    assert 0 < metrics["grad_norm"] < torch.inf
    return state


def load(folder, **options):
    """With many stop tokens, so that completions differ in length."""
    model, params = models.load(folder, **options)
    return dataclasses.replace(model, stop_tokens=frozenset(range(15))), params


@pytest.mark.parametrize(("name", "steps"), [("qwen3", 50), ("llama-biased", 5)])
def test_varied_steps_are_exact_and_compile_nothing_after_the_first(checkpoint, name, steps):
    model, params = load(checkpoint(name), device="cpu")
    update, engine = trainer(model)
    state = exact_step(update, engine, rl.State.create(params, OPTIMIZER), 0)
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed in range(1, steps):
            state.optimizer[1].learning_rate.fill_(1e-3 / seed)
            state = exact_step(update, engine, state, seed)
        large = grpo.groups(0, count=40, n=16)  # Inductor treats sums of over 4096 differently
        batch = rl.pack(large, rl.advantages(grpo.rewards(large)), token_budget=20_000, device="cpu")
        assert update(state, batch)[1]["logprob_compared"] > 4096
        assert update(state, rl.pack(large, [[0.0] * 16] * 40, device="cpu"))[1]["grad_norm"] == 0
    assert len(update.programs) == len(engine.decode.programs) == 1


def test_the_count_sees_one_wrong_bit(checkpoint):
    model, params = load(checkpoint("qwen3"), device="cpu")
    update, engine = trainer(model)
    groups = engine.sample(params, [[5, 6, 7]], n=4, sampling=rollout.Sampling(6))
    logprobs = groups[0].completions[2].logprobs
    logprobs[-1] = torch.tensor(logprobs[-1]).nextafter(torch.tensor(0.0)).item()
    batch = rl.pack(groups, rl.advantages(grpo.rewards(groups)), device="cpu")
    _, metrics = update(rl.State.create(params, OPTIMIZER), batch)
    assert metrics["logprob_mismatch"] == 1 and 0 < metrics["logprob_gap"] < 1e-6


@pytest.mark.parametrize(("name", "kind", "beta"), [("qwen2", "dapo", 0.0), ("qwen3", "grpo", 0.3)])
def test_raw_gradients_match_transformers_however_the_batch_is_split(checkpoint, name, kind, beta):
    model, params = models.load(checkpoint(name), device="cpu")
    reference, hf, hf_reference = tree.map(lambda p: p * 0.9, params), tiny.build(name), tiny.build(name)
    hf_reference.load_state_dict({key: x * 0.9 for key, x in hf.state_dict().items()})
    groups = grpo.groups(2, count=4)
    rewards = [*grpo.rewards(groups)[:3], [1.0] * 3]
    loss, grads = grpo.backward(hf, groups, rewards, kind, beta, hf_reference)

    update, _ = trainer(model, RECORDER, kind=kind, beta=beta)
    for budget in (1, 150, 4096):
        batch = rl.pack(groups, rl.advantages(rewards), token_budget=budget, keep_all=beta > 0, device="cpu")
        state, metrics = update(rl.State.create(params, RECORDER), batch, reference)
        grpo.assert_same_gradients(grpo.by_name(model, state.optimizer), grads)
        assert_close(metrics["loss"], loss)
        assert_close(metrics["grad_norm"], torch.nn.utils.get_total_norm(grads.values()), rtol=1e-4, atol=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU instead")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2)], ids=str)
def test_a_step_on_the_triton_kernels_is_exact_in_the_interpreter(tmp_path, dtype, tolerance):
    pytest.importorskip("triton")
    model, params = load(tiny.save("qwen3", tmp_path, num_hidden_layers=1), device="cpu", dtype=dtype)
    update, engine = trainer(model, RECORDER, target="cuda:sm_90")
    groups = engine.sample(params, [list(range(20, 55))], n=2, sampling=rollout.Sampling(3, 0.7))
    batch = rl.pack(groups, rl.advantages(grpo.rewards(groups)))
    state, metrics = update(rl.State.create(params, RECORDER), batch)
    assert metrics["logprob_compared"] > 2 and metrics["logprob_mismatch"] == 0
    _, grads = grpo.backward(tiny.build("qwen3", num_hidden_layers=1), groups, grpo.rewards(groups))
    grpo.assert_same_gradients(grpo.by_name(model, state.optimizer), grads, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_whole_steps_on_a_gpu_are_exact_in_bfloat16(checkpoint, name):
    model, params = load(checkpoint(name))
    assert model.dtype == torch.bfloat16
    update, engine = trainer(model)
    state = rl.State.create(params, OPTIMIZER)
    for seed in range(10):
        state = exact_step(update, engine, state, seed)
    assert state.params.norm.dtype == torch.float32 and not torch.equal(state.params.norm, params.norm)


@pytest.mark.gpu
def test_gradients_on_a_gpu_match_transformers_and_repeat(checkpoint):
    model, params = load(checkpoint("qwen3"))
    update, engine = trainer(model, RECORDER)
    groups = engine.sample(params, [list(range(20, 90)), [30, 31]], n=8, sampling=rollout.Sampling(40))
    batch = rl.pack(groups, rl.advantages(grpo.rewards(groups)))
    first, second = (grpo.by_name(model, update(rl.State.create(params, RECORDER), batch)[0].optimizer) for _ in "ab")
    assert_close(first, second, rtol=0, atol=0)
    grpo.assert_same_gradients(first, grpo.backward(tiny.build("qwen3").cuda(), groups, grpo.rewards(groups))[1], 0.1)
