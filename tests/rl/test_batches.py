import dataclasses
import math
import random

import pytest
import torch
from torch.testing import assert_close

import plait
from plait import PlaitError, rl, rollout, tree
from plait.rl.losses import LOSSES
from tests import grpo


def test_advantages_worked_on_paper():
    unit = 1 / (1 + 1e-4)  # 1, 2 and 3 have a deviation of 1
    assert rl.advantages([[1, None, 2, math.nan, 3]]) == [pytest.approx([-unit, 0, 0, 0, unit])]
    assert rl.advantages(torch.tensor([[1.0, 2.0, 3.0]])) == [pytest.approx([-unit, 0, unit])]
    assert rl.advantages([[0.1] * 7, [None, 4.0], [None, None]]) == [[0.0] * 7, [0.0, 0.0], [0.0, 0.0]]
    with pytest.raises(PlaitError, match="infinite"):
        rl.advantages([[0.0, -math.inf]])


def unpack(batch):
    """Each target with its advantage and all the tokens that it may see, read back through the layout."""
    tokens, (segments, prefixes) = (
        batch.tokens.tolist(),
        (batch.layout.segments.tolist(), batch.layout.prefixes.tolist()),
    )
    for row, target, advantage in zip(
        *(x[batch.mask].tolist() for x in (batch.rows, batch.targets, batch.advantages)), strict=True
    ):
        ((start, offset, prefix),) = [
            (s, o, p) for (s, n, o), p in zip(segments, prefixes, strict=True) if s <= row < s + n
        ]
        context = tokens[prefix : prefix + offset] + tokens[start : row + 1]
        assert batch.layout.positions[row] == len(context) - 1
        yield context, target, advantage


def as_episode(completion, rng):
    edges = sorted(rng.sample(range(1, len(completion.ids) + 1), min(4, len(completion.ids) // 2 * 2)))
    return dataclasses.replace(completion, given=tuple(zip(edges[::2], edges[1::2], strict=True)))


@pytest.mark.parametrize("seed", range(20))
def test_every_token_is_packed_once_in_its_own_context_within_the_budget(seed):
    rng = random.Random(seed)
    groups = grpo.groups(seed, count=rng.randint(1, 5), n=rng.randint(1, 6), longest=20)
    if seed % 2:
        groups = [dataclasses.replace(g, completions=[as_episode(c, rng) for c in g.completions]) for g in groups]
    advantages = [[float(rng.randint(1, 99)) for _ in group.completions] for group in groups]
    budget = rng.choice([1, 40, 60, 10_000])
    batches = rl.pack(groups, advantages, token_budget=budget)
    expected = [
        ([*group.prompt, *completion.ids[:i]], token, advantage)
        for group, row in zip(groups, advantages, strict=True)
        for completion, advantage in zip(group.completions, row, strict=True)
        for i, token in enumerate(completion.ids)
        if i in completion.sampled
    ]
    assert sorted(each for batch in batches for each in unpack(batch)) == sorted(expected)
    assert all(len(batch.tokens) <= max(budget, 40) and batch.total_tokens == len(expected) for batch in batches)


def test_a_prompt_stands_once_and_a_group_without_gradient_not_at_all():
    completions = [rollout.Completion([7] * 10, [-1.0] * 10, "length", 1)] * 8
    groups = [rollout.Group((token,) * 100, completions, rollout.Sampling()) for token in (3, 4)]
    advantages = [[1.0, -1.0] + [0.0] * 6, [0.0] * 8]
    (batch,) = rl.pack(groups, advantages)
    assert batch.tokens.tolist() == [3] * 100 + [7] * 72
    assert (batch.mask.sum(), batch.total_tokens, batch.total_completions) == (80, 160, 16)
    assert [len(batch.tokens) for batch in rl.pack(groups, advantages, keep_all=True)] == [344]
    assert len(rl.pack(groups[1:], advantages[1:])) == 0


def test_each_target_carries_its_groups_cut_and_its_completions_sampled_length():
    class Narrow(rollout.Sampling):
        cut = (5, 0.5)

    episode = rollout.Completion([4, 5, 6, 7], [-1.0, 0.0, 0.0, -2.0], "stop", 1, given=((1, 3),))
    groups = [rollout.Group((3,), [episode], sampling) for sampling in (Narrow(), rollout.Sampling())]
    (batch,) = rl.pack(groups, [[1.0], [1.0]])
    assert batch.cut[batch.mask].tolist() == [[5, 0.5]] * 2 + [[0, 1]] * 2
    assert (batch.lengths[batch.mask].tolist(), batch.sampled[batch.mask].tolist()) == ([2] * 4, [-1, -2] * 2)
    assert [batch.cut for batch in rl.pack(groups[1:], [[1.0]])] == [None]


@pytest.mark.parametrize("kind", LOSSES)
def test_nan_in_padding_and_huge_ratios_give_finite_gradients(kind):
    groups = grpo.groups(0)
    (batch,) = rl.pack(groups, rl.advantages(grpo.rewards(groups)), device="cpu")
    batch = dataclasses.replace(batch, lengths=batch.lengths.index_fill(0, torch.tensor(0), 0))

    def differentiate(batch, logprobs):
        return torch.func.grad_and_value(rl.grpo_loss)(logprobs, batch, kind=kind, beta=0.1, reference=batch.sampled)

    logprobs = batch.sampled + torch.tensor([0, 200, -200, 0.1]).repeat(len(batch.rows))[: len(batch.rows)]
    clean = differentiate(batch, logprobs)
    assert clean[0].square().sum().isfinite() and clean[0].any()
    for x in (logprobs, batch.sampled, batch.advantages):
        x[0] = torch.nan
    assert_close(differentiate(batch, logprobs), clean, rtol=0, atol=0)


def test_an_inexact_engine_is_corrected_by_a_truncated_weight_and_never_clipped():
    # The trainer's probabilities are 1/2, 2 and 10 times the engine's. With advantage 1 and three tokens, an exact
    # engine's last two would be clipped.
    ratios, sampled = torch.tensor([0.5, 2.0, 10.0]), [-5.0] * 3
    gradients = {}
    for exact in (True, False):
        group = rollout.Group((3,), [rollout.Completion([4, 5, 6], sampled, "length", 1)], rollout.Sampling(), exact)
        (batch,) = rl.pack([group], [[1.0]], device="cpu")
        gradients[exact] = torch.func.grad(rl.grpo_loss)(ratios.log() - 5, batch) * -3
    assert_close(gradients, {True: torch.tensor([0.5, 0, 0]), False: torch.tensor([0.5, 2, 3])})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", LOSSES)
def test_a_loss_compiled_for_the_gpu_is_the_cpus(kind):
    groups = grpo.groups(0)
    (batch,) = rl.pack(groups, rl.advantages(grpo.rewards(groups)), device="cpu")
    logprobs = batch.sampled + 0.2 * torch.randn(len(batch.rows), generator=torch.Generator().manual_seed(0))
    gradient = plait.value_and_grad(lambda logprobs, batch: rl.grpo_loss(logprobs, batch, kind=kind, epsilon=0.02))
    compiled = plait.jit(gradient)(*tree.map(lambda x: x.cuda(), (logprobs, batch)))
    assert_close(compiled, gradient(logprobs, batch), check_device=False, rtol=1e-4, atol=1e-6)
