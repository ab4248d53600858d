"""A mixture of experts on one device: gradients, exactness, learning, and router replay."""

import dataclasses
import functools
import importlib.util
import statistics
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import plait
from plait import PlaitError, models, optim, passes, rl, rollout, tree
from plait.rl import routing
from tests import grpo, tiny
from tests.experts import hard

JIT = functools.partial(plait.jit, pipeline=passes.default(strict=True))
uncompiled = torch.compiler.set_stance("force_eager")


@pytest.mark.parametrize("name", ["moe", "moe-mixed"])
def test_raw_gradients_match_transformers(checkpoint, name):
    (model, params), groups = models.load(checkpoint(name), device="cpu"), grpo.groups(2)
    loss, expected = grpo.backward(tiny.build(name), groups, grpo.rewards(groups))
    batch = rl.pack(groups, rl.advantages(grpo.rewards(groups)), token_budget=150, device="cpu")
    gradient = plait.value_and_grad(rl.Objective(model), has_aux=True)
    for f in (gradient, uncompiled(JIT(gradient))):  # the references, and the kernels
        (value, _), grads = f(params, batch)
        assert_close(value, loss)
        grpo.assert_same_gradients(grpo.by_name(model, grads), expected)


def test_with_nearly_tied_routers_steps_are_exact_compile_once_and_raise_the_reward(tmp_path):
    model, params = models.load(hard.save(tmp_path))
    optimizer, sampling = optim.adamw(0.01), rollout.Sampling(8, 1.2)
    update, state = (
        JIT(rl.grpo_step(rl.Objective(model), optimizer), donate="state"),
        rl.State.create(params, optimizer),
    )
    engine, means = rollout.engine(model, "embedded", jit=JIT, cache_tokens=1024), []
    for step in range(12):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            groups = engine.sample(state.params, hard.PROMPTS[step % 2 :], n=8, key=step, sampling=sampling)
            rewards = [[statistics.mean(token < 150 for token in each.ids) for each in g.completions] for g in groups]
            state, metrics = update(state, rl.pack(groups, rl.advantages(rewards), keep_all=True))
        assert metrics["logprob_compared"] > 50 and metrics["logprob_mismatch"] == 0
        assert step or metrics["experts/idle"] >= 6 / 24
        means.append(np.mean(rewards))
    assert means[0] < 0.65 and means[-1] > 0.85

    if importlib.util.find_spec("vllm"):
        with closing(rollout.engine(model, "vllm", jit=JIT, cache_tokens=1024)) as vllm:
            for weights in (params, state.params):
                draws = (each.sample(weights, hard.PROMPTS, n=3, sampling=sampling) for each in (engine, vllm))
                ours, theirs = ([(c.ids, c.logprobs) for g in groups for c in g.completions] for groups in draws)
                assert ours == theirs


@uncompiled
def test_replay_closes_the_gap_that_a_routers_last_bits_open(tmp_path):
    model, params = models.load(hard.save(tmp_path), device="cpu")
    engine = rollout.engine(model, "embedded", numerics="native", prefill_tokens=25, cache_tokens=512)
    groups = engine.sample(params, hard.PROMPTS, n=3, sampling=rollout.Sampling(9))
    unnamed = [
        dataclasses.replace(g, completions=[dataclasses.replace(c, routes=None) for c in g.completions]) for g in groups
    ]
    torch.manual_seed(0)
    drifted = tree.map(lambda p: p * (1 + 1e-6 * torch.randn_like(p)), params)  # as other kernels would round
    gradient = JIT(plait.value_and_grad(rl.Objective(model), has_aux=True))

    def step(params, groups):
        batch = rl.pack(groups, rl.advantages(grpo.rewards(groups)), device="cpu")
        (_, metrics), grads = gradient(params, batch)
        return metrics, grpo.by_name(model, grads), len(batch.like.tokens)

    same, expected, tokens = step(params, groups)
    assert (same["routing_compared"], same["routing_mismatch"], same["logprob_mismatch"]) == (3 * tokens, 0, 0)
    replayed, grads, _ = step(drifted, groups)
    assert tokens / 2 < replayed["routing_mismatch"] <= tokens and replayed["logprob_gap"] < 1e-4
    grpo.assert_same_gradients(grads, expected, 1e-3)
    assert step(drifted, unnamed)[0]["logprob_gap"] > 0.1
    assert step(params, [groups[0], *unnamed[1:]])[0]["logprob_mismatch"] == 0


def test_load_and_disagreement_on_a_case_worked_by_hand():
    routes = np.array([[[0, 1]], [[2, 0]], [[0, 3]]])
    group = rollout.Group((5, 6), [rollout.Completion([7, 8], [-1.0, -1.0], "length", 1, routes)], rollout.Sampling())
    (batch,) = rl.pack([group], [[1.0]], device="cpu")
    metrics = routing.summarize(routing.count([torch.tensor([[1, 0], [2, 1], [0, 3]])], batch, 5))
    expected = {"routing_compared": 3, "routing_mismatch": 1, "experts/max_load": 3 / (6 / 5), "experts/idle": 1 / 5}
    assert {name: value.item() for name, value in metrics.items()} == pytest.approx(expected)
    with pytest.raises(PlaitError, match="routes need a row"):
        rl.pack([dataclasses.replace(group, prompt=(5,))], [[1.0]])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU instead")
@uncompiled
def test_a_step_on_the_triton_kernels_is_exact_in_the_interpreter(tmp_path):
    pytest.importorskip("triton")
    shape, jit = {"num_hidden_layers": 1, "num_experts": 4}, functools.partial(JIT, target="cuda:sm_90")
    model, params = models.load(tiny.save("moe", tmp_path, **shape), device="cpu")
    engine = rollout.engine(model, "embedded", jit=jit, cache_tokens=128)
    groups = engine.sample(params, [[20, 21, 22]], n=2, sampling=rollout.Sampling(2, 0.7))
    batch = rl.pack(groups, rl.advantages(grpo.rewards(groups)))
    (_, metrics), grads = jit(plait.value_and_grad(rl.Objective(model), has_aux=True))(params, batch)
    assert (metrics["logprob_compared"], metrics["logprob_mismatch"]) == (4, 0)
    _, expected = grpo.backward(tiny.build("moe", **shape), groups, grpo.rewards(groups))
    grpo.assert_same_gradients(grpo.by_name(model, grads), expected)


@pytest.mark.gpu
def test_decode_on_a_gpu_is_captured_and_has_the_trainers_bits(tmp_path):
    model, params = models.load(hard.save(tmp_path))
    engine = rollout.engine(model, "embedded", jit=JIT, cache_tokens=1024)  # a capture fails if the host waits
    groups = engine.sample(params, hard.PROMPTS, n=8, sampling=rollout.Sampling(20))
    objective = rl.Objective(model)
    gradient = JIT(plait.value_and_grad(objective, has_aux=True, merge=objective.merge))
    (_, metrics), _ = gradient(params, rl.pack(groups, rl.advantages(grpo.rewards(groups))))
    assert model.dtype == torch.bfloat16 and metrics["logprob_compared"] > 50 and metrics["logprob_mismatch"] == 0
