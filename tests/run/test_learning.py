"""Runs with the algorithm's options."""

from dataclasses import replace
from statistics import fmean, stdev

import pytest
import torch

from plait import run
from plait.errors import PlaitError
from tests.run import replay, task
from tests.run.task import checkpoints, read_rows, results

LOSSES = """
from plait import rl

def reinforce(logprobs, batch):
    return -rl.policy_ratio(logprobs, batch) * batch.advantages

def summed(logprobs, batch):
    return logprobs.sum()

def constant(logprobs, batch):
    return batch.advantages

def mistyped(logprobs, batch):
    return batch.advantage * logprobs

def three(logprobs, batch, reference):
    return logprobs
"""


@pytest.fixture(scope="module", autouse=True)
def _compiled_once():
    with task.compiled_once():
        yield


@pytest.fixture
def plain(tmp_path, checkpoint):
    return run.Settings(**task.write(tmp_path, checkpoint("llama")) | {"steps": 2}, out=tmp_path / "out", strict=True)


def with_reward(settings, name):
    return replace(settings, reward=settings.reward[0].replace("early", name))


def test_several_updates_on_a_schedule_are_pytorchs_and_compile_nothing_more(plain):
    schedule = {"lr": 2e-3, "warmup_steps": 2, "lr_decay": "linear", "steps": 4}
    settings = replace(plain, **schedule, minibatches=2, iterations=2, group_size=4)
    with run.start(settings) as training:
        lines = [training.step()]
        with torch.compiler.set_stance("fail_on_recompile"):
            lines += [training.step() for _ in range(3)]
    assert [line["learning_rate"] for line in lines] == [0, 1e-3, 2e-3, 1e-3]
    replay.check(settings)
    assert lines[0]["logprob_drift"] == lines[0]["clip_ratio/region_mean"] == 0
    assert lines[2]["logprob_drift"] > 0.1 and lines[2]["clip_ratio/region_mean"] > 0
    first_minibatch = read_rows(settings.out / "samples.jsonl")[6:9:2]
    tokens = sum(len(each["ids"]) for group in first_minibatch for each in group["completions"])
    assert (lines[2]["logprob_compared"], lines[2]["logprob_mismatch"]) == (tokens, 0)


def test_an_extended_run_follows_the_longer_decay_and_says_so(plain, capsys):
    settings = replace(plain, lr_decay="linear")
    run.train(settings)
    run.train(settings)
    assert "decay" not in capsys.readouterr().out
    run.train(replace(settings, steps=4))
    assert "now ends with step 4. The next step's rate is 0.005." in capsys.readouterr().out
    assert [line["learning_rate"] for line in results(plain.out)[0]] == [0.01, 0.005, 0.005, 0.0025]


def test_a_lack_of_memory_in_a_later_update_goes_back_to_a_whole_step(plain, tmp_path):
    settings, calls = replace(plain, iterations=2, token_budget=4000), []
    run.train(replace(settings, out=tmp_path / "unbroken"))
    with run.start(settings) as training:
        real = training.trainer.update

        def update(*args):
            calls.append(1)
            torch.empty(1 << 50 if len(calls) == 4 else 1)
            return real(*args)

        training.trainer.update = update
        assert [training.step()["step"] for _ in range(3)] == [1, 1, 2]
        training.finish()
    assert results(plain.out) == results(tmp_path / "unbroken")


def test_dynamic_sampling_draws_until_enough_groups_vary_and_trains_on_those(plain):
    settings = replace(with_reward(plain, "first_row_only"), prompts_per_step=2, dynamic_sampling=5, steps=3)
    run.train(settings)
    lines, samples, _ = results(plain.out)
    for line in lines:
        groups = [group for group in samples if group["step"] == line["step"]]
        useful = [group for group in groups if group["row"] == 0]
        assert len(groups) == 2 * line["sampling_rounds"]
        assert sum(group["row"] == 0 for group in groups[:-2]) < 2 and (len(useful) >= 2 or len(groups) == 12)
        assert [group for group in groups if any(each["advantage"] for each in group["completions"])] == useful[:2]
        assert line["logprob_compared"] == sum(len(each["ids"]) for g in useful[:2] for each in g["completions"])
        assert line["reward"] == pytest.approx(fmean(each["reward"] for g in groups for each in g["completions"]))
        assert len({str(group["completions"]) for group in groups}) == len(groups)
    assert len({line["sampling_rounds"] for line in lines}) > 1


def test_the_overlong_penalty_is_a_reward_and_truncated_completions_are_only_in_the_baseline(plain):
    options = {"max_new_tokens": 60, "overlong_tokens": 40, "mask_truncated": True, "scale_rewards": "batch"}
    run.train(replace(plain, **options, steps=1, group_size=16))
    (line,), groups, _ = results(plain.out)
    completions = [each for group in groups for each in group["completions"]]
    penalties = [min(20 - len(each["ids"]), 0) / 40 for each in completions]
    rewards = [fmean(t < 150 for t in each["ids"]) + x for each, x in zip(completions, penalties, strict=True)]
    assert [each["reward"] for each in completions] == pytest.approx(rewards)
    assert line["rewards/overlong_penalty/mean"] == pytest.approx(fmean(penalties)) and len(set(penalties)) > 2
    assert completions[0]["advantage"] == pytest.approx((rewards[0] - fmean(rewards[:16])) / (stdev(rewards) + 1e-4))
    assert 0 < line["logprob_compared"] == sum(len(c["ids"]) for c in completions if c["finish_reason"] == "stop")


def test_masking_every_completion_is_announced(plain, capsys):
    run.train(replace(plain, mask_truncated=True, max_new_tokens=1, steps=3, seed=1))
    assert "--mask-truncated has left no completion with an advantage for 3 steps" in capsys.readouterr().out
    assert [(line["loss"], line["grad_norm"]) for line in results(plain.out)[0]] == [(0, 0)] * 3


def test_evaluations_every_few_steps_survive_a_stop_and_change_nothing(plain, tmp_path):
    task.write_rows(tmp_path / "few.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    settings = replace(plain, eval_data=tmp_path / "few.jsonl", eval_every=2, steps=5)
    with run.start(settings) as training:
        training.step(), training.step()
    assert checkpoints(plain.out) == {"step-2"}
    run.train(settings)
    short = run.train(replace(settings, eval_every=None, steps=4, out=tmp_path / "short"))
    evaluations = read_rows(plain.out / "eval.jsonl")
    assert [each["step"] for each in evaluations] == [0, 2, 4, 5]
    assert evaluations[2] == {"step": 4, **short.after} and short.after != short.before


def test_a_loss_of_ones_own_trains_and_is_stored_by_its_full_path(plain, tmp_path, monkeypatch):
    (tmp_path / "own_losses.py").write_text(LOSSES)
    monkeypatch.chdir(tmp_path)
    with torch.compiler.set_stance("force_eager"):
        run.train(settings := replace(plain, loss="own_losses.py:reinforce", strict=False, lr=1e-3, group_size=4))
    replay.check(settings)  # with one update nothing is clipped, so this is `dapo`
    assert "clip_ratio/region_mean" not in results(plain.out)[0][0]
    assert run.Settings.load(plain.out / "config.toml").loss == f"{tmp_path}/own_losses.py:reinforce"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("reinforse", "no such function. Did you mean reinforce?"),
        ("summed", "a value for each token"),
        ("constant", "no gradient"),
        ("mistyped", "AttributeError.*\nAt line 14: return batch.advantage "),
        ("three", r"TypeError.*\nIt is called as three\(logprobs, batch\)"),
    ],
)
def test_a_broken_loss_is_refused_before_the_first_step(plain, tmp_path, name, message):
    (tmp_path / "own_losses.py").write_text(LOSSES)
    with pytest.raises(PlaitError, match=message):
        run.train(replace(plain, loss=f"{tmp_path}/own_losses.py:{name}"))
    assert not plain.out.exists()
