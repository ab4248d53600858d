import ctypes
import dataclasses

import pytest
import torch
from torch.testing import assert_close

from plait import PlaitError, models, rollout, tree
from plait.rollout import runner
from tests import grpo, tiny

PROMPTS = [list(range(20, 20 + length)) for length in (70, 1, 17, 16)]


@pytest.fixture(scope="module")
def loaded(checkpoint):
    model, params = models.load(checkpoint("qwen3"), device="cpu")
    return rollout.engine(dataclasses.replace(model, stop_tokens=frozenset(range(15))), cache_tokens=1024), params


def drawn(groups):
    return [[(completion.ids, completion.logprobs) for completion in group.completions] for group in groups]


def test_log_probabilities_and_greedy_tokens_match_transformers(loaded):
    (engine, params), hf = loaded, tiny.build("qwen3").requires_grad_(False)
    for group in engine.sample(params, PROMPTS, n=2, sampling=rollout.Sampling(30, 1.5)):
        for completion in group.completions:
            assert_close(torch.tensor(completion.logprobs), grpo.logprobs(hf, group, completion), rtol=0, atol=5e-5)
    for group in engine.sample(params, PROMPTS, n=1, sampling=rollout.Sampling(9, 0, ignore_eos=True)):
        ids = torch.tensor([*group.prompt, *group.completions[0].ids])
        assert hf(ids[None]).logits[0, len(group.prompt) - 1 : -1].argmax(1).tolist() == group.completions[0].ids


def test_draws_follow_the_distribution(loaded):
    (engine, params), n = loaded, 3000
    (group,) = engine.sample(params, [[30, 31]], n=n, sampling=rollout.Sampling(1, 0.6))
    expected = (tiny.build("qwen3")(torch.tensor([[30, 31]])).logits[0, -1] / 0.6).softmax(0)
    seen = torch.bincount(torch.tensor([each.ids[0] for each in group.completions]), minlength=tiny.VOCABULARY) / n
    assert (seen.cumsum(0) - expected.cumsum(0)).abs().max() < 1.63 / n**0.5  # Kolmogorov's bound at 1%


def test_a_sample_depends_on_its_key_and_not_on_the_schedule(loaded, monkeypatch):
    (engine, params), sampling = loaded, rollout.Sampling(40)
    together = drawn(engine.sample(params, PROMPTS, n=4, key=3, sampling=sampling))
    assert len({tuple(ids) for group in together for ids, _ in group}) == 16
    assert drawn(engine.sample(params, PROMPTS, n=4, key=4, sampling=sampling)) != together
    monkeypatch.setattr(engine, "limits", rollout.Limits(max_running=3, prefill_tokens=7))
    assert drawn(engine.sample(params, PROMPTS[:3], n=2, key=3, sampling=sampling)) == [g[:2] for g in together[:3]]


def test_decoding_several_steps_ahead_draws_the_same_samples(loaded, monkeypatch):
    (engine, params), sampling = loaded, rollout.Sampling(37)
    stepwise = drawn(engine.sample(params, PROMPTS, n=3, sampling=sampling))
    assert len({len(ids) for group in stepwise for ids, _ in group}) > 3
    monkeypatch.setattr(runner, "AHEAD", {"cpu": 5})
    monkeypatch.setattr(engine, "limits", rollout.Limits(max_running=5))
    assert drawn(engine.sample(params, PROMPTS, n=3, sampling=sampling)) == stepwise


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_completion_ends_with_its_stop_token_or_at_the_limit(loaded, ignore_eos):
    engine, params = loaded
    groups = engine.sample(params, PROMPTS, n=8, sampling=rollout.Sampling(12, ignore_eos=ignore_eos))
    completions = [completion for group in groups for completion in group.completions]
    assert {each.finish_reason for each in completions} == ({"length"} if ignore_eos else {"length", "stop"})
    for each in completions:
        stops = [token < 15 and not ignore_eos for token in each.ids]
        assert stops == ([False] * 12 if each.finish_reason == "length" else [False] * (len(stops) - 1) + [True])


def test_a_change_to_any_tensor_reaches_the_next_rollout(loaded):
    engine, params = loaded[0], tree.map(torch.clone, loaded[1])

    def sample(params):
        return engine.sample(params, PROMPTS[2:3], n=1, sampling=rollout.Sampling(2))

    last = sample(params)
    for leaf in tree.tensors(params):
        leaf.add_(torch.randn_like(leaf), alpha=0.1)
        new = sample(params)
        assert drawn(last) != drawn(new) == drawn(sample(tree.map(torch.clone, params)))
        assert new[0].completions[0].version > last[0].completions[0].version
        last = new


def test_a_sequence_as_long_as_the_cache_fits(loaded):
    engine = rollout.engine(loaded[0].model, "embedded", cache_tokens=32)
    sampling = rollout.Sampling(14, ignore_eos=True)
    (group,) = engine.sample(loaded[1], [list(range(18))], n=2, sampling=sampling)
    assert [len(completion.ids) for completion in group.completions] == [14, 14]


def test_weights_that_hold_nan_are_named(loaded):
    params = dataclasses.replace(loaded[1], norm=loaded[1].norm * torch.nan)
    with pytest.raises(PlaitError, match="not finite"):
        loaded[0].sample(params, PROMPTS, sampling=rollout.Sampling(2))


def test_an_interrupted_rollout_leaves_nothing_behind(loaded):
    (engine, params), sampling = loaded, rollout.Sampling(20)
    expected = drawn(engine.sample(params, PROMPTS, n=2, sampling=sampling))
    with pytest.raises(ZeroDivisionError):
        engine.sample(params, PROMPTS[::-1], n=2, sampling=sampling, on_completion=lambda _: 1 / 0)
    assert drawn(engine.sample(params, PROMPTS, n=2, sampling=sampling)) == expected


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("Hello", "token ids, not text"),
        (3, "list of token ids"),
        ([], "one or more"),
        ([tiny.VOCABULARY], "from 0 to 299"),
        ([5] * 250, "context of 256"),
    ],
)
def test_a_bad_prompt_is_named(loaded, prompt, message):
    with pytest.raises(PlaitError, match=message):
        loaded[0].sample(loaded[1], [prompt], sampling=rollout.Sampling(8))


def test_a_cache_on_the_cpu_takes_nothing_from_the_heap(checkpoint):
    """There it would displace what the next phase needs, and the heap would grow with every step."""

    class Usage(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    def allocated():
        counts = mallinfo().counts
        return counts[4] + counts[7]  # hblkhd and uordblks

    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc")
    mallinfo.restype = Usage
    model, params = models.load(checkpoint("llama"), device="cpu")
    engine = rollout.engine(model, "embedded", cache_tokens=1 << 20)
    before = allocated()
    engine.load(params)
    assert allocated() - before < 1 << 20
