"""Top-k and top-p, from the embedded sampler to the trainer's gradient."""

import functools

import pytest
import torch
from torch.testing import assert_close

import plait
from plait import PlaitError, models, passes, rl, rollout, tree
from tests import grpo, tiny, warpers

PROMPTS = [list(range(20, 20 + length)) for length in (30, 1, 17)]
SPECS = [
    rollout.Sampling(12, 0.7, top_k=5),
    rollout.Sampling(12, 1.5, top_p=0.6),
    rollout.Sampling(12, top_k=40, top_p=0.8),
]
WIDTH = {"intermediate_size": 128}  # whole vectors, so that eager `silu` has the same bits everywhere
jit = functools.partial(plait.jit, pipeline=passes.default(strict=True))


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """The kernels run without Inductor, which has no part in the head."""
    model, params = models.load(tiny.save("qwen3", tmp_path_factory.mktemp("cut"), **WIDTH), device="cpu")

    def loss(params, batch):
        logprobs = model.logprobs(params, batch)
        return logprobs.where(batch.mask, 0).sum(), (batch.mask & (logprobs != batch.sampled)).sum()

    gradient = jit(plait.value_and_grad(loss, has_aux=True))
    with torch.compiler.set_stance("force_eager"):
        yield rollout.engine(model, "embedded", jit=jit, cache_tokens=1024), params, gradient


def pack(groups):
    return rl.pack(groups, [[1.0] * len(group.completions) for group in groups], device="cpu")


@pytest.mark.parametrize("sampling", SPECS, ids=["k", "p", "both"])
def test_sampler_and_trainer_have_the_same_bits_and_the_warpers_distribution(loaded, sampling):
    (engine, params, gradient), hf = loaded, tiny.build("qwen3", **WIDTH)
    groups = engine.sample(params, PROMPTS, n=3, sampling=sampling)
    expected = torch.cat([warpers.logprobs(hf, group, each) for group in groups for each in group.completions])
    sampled = [x for group in groups for each in group.completions for x in each.logprobs]
    assert_close(torch.tensor(sampled), expected, rtol=0, atol=5e-5)
    (_, mismatch), grads = gradient(params, pack(groups))
    assert mismatch == 0
    expected.sum().backward()
    grpo.assert_same_gradients(grpo.by_name(engine.model, grads), {k: x.grad for k, x in hf.named_parameters()})


def test_draws_follow_the_cut_distribution(loaded):
    (engine, params, _), n = loaded, 1500
    (group,) = engine.sample(params, [[30, 31]], n=n, sampling=rollout.Sampling(1, 0.6, top_k=30, top_p=0.7))
    expected = warpers.warp(tiny.build("qwen3", **WIDTH)(torch.tensor([[30, 31]])).logits[:, -1] / 0.6, (30, 0.7))[
        0
    ].softmax(0)
    seen = torch.bincount(torch.tensor([each.ids[0] for each in group.completions]), minlength=tiny.VOCABULARY) / n
    assert torch.equal(seen > 0, expected > 0)
    assert (seen.cumsum(0) - expected.cumsum(0)).abs().max() < 1.63 / n**0.5  # Kolmogorov's bound at 1%


def test_requests_with_other_cuts_or_none_change_no_bit_of_each_other(loaded):
    (engine, params, gradient), specs = loaded, [*SPECS, rollout.Sampling(12), rollout.Sampling(12, 0, top_k=2)]
    alone = [engine.sample(params, PROMPTS[:1], n=1, sampling=each)[0] for each in specs]
    engine.load(params)
    for i, each in enumerate(specs):
        engine.submit(rollout.Request(i, tuple(PROMPTS[0]), each, (0, 0, 0)))
    done = {}
    while len(done) < len(specs):
        done |= engine.poll()
    for i, group in enumerate(alone):
        assert (done[i].ids, done[i].logprobs) == (group.completions[0].ids, group.completions[0].logprobs)
    assert gradient(params, pack(alone))[0][1] == 0


def test_tokens_that_other_weights_would_cut_give_a_finite_loss_and_gradient(loaded):
    (engine, params, gradient), hf = loaded, tiny.build("qwen3", **WIDTH)
    groups = engine.sample(params, PROMPTS, n=3, sampling=SPECS[0])
    torch.manual_seed(0)
    moved = tree.map(lambda leaf: leaf + 0.1 * torch.randn_like(leaf), params)
    hf.load_state_dict(grpo.by_name(engine.model, moved))
    assert warpers.logprobs(hf, groups[0], groups[0].completions[0]).isinf().any()
    (value, _), grads = gradient(moved, pack(groups))
    assert all(x.isfinite().all() for x in (value, *tree.tensors(grads)))


def test_the_cut_is_fused_into_the_head_and_is_absent_without_one(loaded):
    engine, params, gradient = loaded
    cut = gradient.lower(params, pack(engine.sample(params, PROMPTS, n=2, sampling=SPECS[0]))).text()
    assert "cpu_cut_logprobs" in cut and "log_softmax" not in cut and "truncate" not in cut
    assert "cut" not in gradient.lower(params, pack(grpo.groups(0))).text().replace("test_cut", "")


@pytest.mark.parametrize("wrong", [{"top_k": 0}, {"top_k": 2.5}, {"top_p": 0}, {"top_p": 1.1}, {"top_p": float("nan")}])
def test_a_cut_that_means_nothing_is_refused(wrong):
    with pytest.raises(PlaitError, match=f"{next(iter(wrong))} must be"):
        rollout.Sampling(**wrong)
