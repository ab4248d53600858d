"""The commands on a GPU, in bfloat16, where decode replays graphs many steps ahead."""

import dataclasses

import pytest

import plait
from plait import models, rl, rollout, run
from plait.run.verify import VerifySettings, verify
from tests import grpo
from tests.run import task
from tests.talk import Echo

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", [{"top_p": 0.9, "beta": 0.01}, {"lora_rank": 4, "lr": 0.03}], ids=str)
def test_a_run_learns_exactly_and_continues_with_the_same_bits(checkpoint, tmp_path, options):
    options = task.write(tmp_path, checkpoint("qwen3")) | {"engine": "embedded", "strict": True} | options
    whole = run.Settings(**options, out=tmp_path / "whole")
    broken = dataclasses.replace(whole, out=tmp_path / "broken")
    with task.compiled_once():
        for settings in whole, dataclasses.replace(broken, steps=5), broken:
            run.train(settings)
    metrics = task.read_rows(whole.out / "metrics.jsonl")
    assert all(line["logprob_mismatch"] == 0 for line in metrics) and metrics[0]["logprob_compared"] > 100
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 0.2
    assert task.results(broken.out)[:2] == task.results(whole.out)[:2]


def test_episodes_have_the_trainers_bits(checkpoint):
    model, params = models.load(checkpoint("qwen3"))
    model = dataclasses.replace(model, stop_tokens=frozenset(range(60)))
    engine = rollout.Episodes(rollout.engine(model, "embedded", cache_tokens=4096), Echo)
    groups = engine.sample(params, [list(range(20, 170)), [30]], n=8, sampling=rollout.Sampling(90))
    assert max(each.turns for group in groups for each in group.completions) == 3
    (batch,) = rl.pack(groups, rl.advantages(grpo.rewards(groups)))
    assert plait.jit(model.logprobs)(params, batch).equal(batch.sampled)


def test_verify_holds(checkpoint):
    assert verify(VerifySettings(model=str(checkpoint("qwen3")), engine="embedded")).holds


def test_a_profile_lists_the_gpus_kernels(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"prompts_per_step": 2, "group_size": 3, "prompt_tokens": 9, "max_new_tokens": 5, "repeats": 1}
    result = run.profile(run.ProfileSettings(model=str(checkpoint("qwen3")), engine="embedded", **sizes))
    assert "_decode" in {each.name for each in result.kernels["rollout"]}
    assert "_key_gradient" in {each.name for each in result.kernels["update"]}
