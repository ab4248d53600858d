"""From the same completions and rewards, TRL's trainers and plait find the same advantages, loss and gradient."""

import dataclasses
import inspect
import random
import re
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import plait
from plait import models, rl, rollout, run, tree
from plait.run.settings.trl_names import TRL_NAMES
from tests import grpo, tiny

LONGEST, TEMPERATURE = 20, 0.7
# Ours by the names of `Objective`, `advantages` and `pack`; then TRL's.
CASES = {
    "dapo": ({}, {}),
    "dapo, asymmetric, with KL": ({"epsilon_high": 0.28, "beta": 0.2}, {"epsilon_high": 0.28, "beta": 0.2}),
    "dapo, masked, with entropy": (
        {"mask_truncated": True, "entropy_bonus": 0.3, "scale": "batch"},
        {"mask_truncated_completions": True, "entropy_coef": 0.3, "scale_rewards": "batch"},
    ),
    "grpo": (
        {"kind": "grpo", "beta": 0.2, "mask_truncated": True},
        {"loss_type": "grpo", "beta": 0.2, "mask_truncated_completions": True},
    ),
    "dr_grpo": ({"kind": "dr_grpo", "scale": "none"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": (
        {"kind": "gspo", "epsilon": 0.03, "epsilon_high": 0.04, "beta": 0.2},
        {
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
            "epsilon": 0.03,
            "epsilon_high": 0.04,
            "beta": 0.2,
        },
    ),
    "cispo": ({"kind": "cispo", "epsilon_high": 1.2}, {"loss_type": "cispo", "epsilon_high": 1.2}),
    "sapo": ({"kind": "sapo"}, {"loss_type": "sapo"}),
}


@pytest.fixture
def trl(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)  # TRL would import it, and vLLM would then settle on no platform
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    return pytest.importorskip("trl")


def made_up(episodes):
    """Groups whose ratios lie about 1. Some completions are cut off, one is unscored, and one group is flat."""
    rng, hf, groups = random.Random(0), tiny.build("qwen3"), []
    for group in grpo.groups(3, count=4, n=4, temperature=TEMPERATURE, longest=LONGEST - 1):
        completions = []
        for each in group.completions:
            stops = rng.random() < 0.7
            each = dataclasses.replace(each, ids=[max(token, 2) for token in each.ids] + [tiny.EOS] * stops)
            logprobs = [x + rng.gauss(0, 0.25) for x in grpo.logprobs(hf, group, each).tolist()]
            given = ((1, 3),) if episodes and len(each.ids) > 3 else ()
            completions.append(rollout.Completion(each.ids, logprobs, "stop" if stops else "length", 1, given=given))
        groups.append(rollout.Group(group.prompt, completions, rollout.Sampling(LONGEST, TEMPERATURE)))
    rewards = grpo.rewards(groups)
    rewards[0][1], rewards[2] = None, [0.5] * 4
    return groups, rewards


def trainer_of(trainer, config, folder, out, rewards, options, **arguments):
    from datasets import Dataset

    config = config(
        out,
        num_generations=4,
        per_device_train_batch_size=16,
        max_completion_length=LONGEST,
        temperature=TEMPERATURE,
        activation_checkpointing=False,
        bf16=False,
        use_cpu=True,
        report_to="none",
        **options,
    )
    data, flat = Dataset.from_list([{"prompt": "unused"}]), [reward for row in rewards for reward in row]
    made = trainer(str(folder), lambda **_: flat, config, data, processing_class=tiny.tokenizer(), **arguments)
    made.current_gradient_accumulation_steps = 1
    made.model.train()
    return made


def compare(folder, trainer, inputs, groups, advantages, mask_truncated=False, **options):
    model, params = models.load(folder, device="cpu")
    objective, reference = rl.Objective(model, **options), tree.map(lambda p: p * 0.9, params)
    keep_all = bool(objective.beta or objective.entropy_bonus)
    batch = rl.pack(groups, advantages, token_budget=60, keep_all=keep_all, mask_truncated=mask_truncated, device="cpu")
    assert len(batch) > 1
    (value, metrics), grads = plait.value_and_grad(objective, has_aux=True)(params, batch, reference)

    expected = trainer.compute_loss(trainer.model, inputs)
    expected.backward()
    assert_close(torch.tensor(advantages).flatten(), inputs["advantages"])
    assert_close(value, expected.detach())
    theirs = {name: p.grad for name, p in trainer.model.named_parameters()}
    grpo.assert_same_gradients(grpo.by_name(model, grads), theirs)
    logged = trainer._metrics["train"]
    clipped = logged.get("clip_ratio/region_mean", logged.get("cispo_clip_ratio"))
    assert ("clip_ratio/region_mean" in metrics) == bool(clipped)
    if clipped:
        assert 0 < metrics["clip_ratio/region_mean"].item() == pytest.approx(clipped[0])
    if objective.beta:
        assert metrics["kl"].item() == pytest.approx(logged["kl"][0], rel=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_the_grpo_family(trl, checkpoint, tmp_path, name):
    (ours, theirs), (groups, rewards) = CASES[name], made_up(episodes=True)
    prompts, completions = zip(*((group.prompt, each) for group in groups for each in group.completions), strict=True)

    def replay(*_):
        return {
            "prompt_ids": [list(prompt) for prompt in prompts],
            "completion_ids": [each.ids for each in completions],
            "logprobs": None,
            "env_mask": [[int(i in each.sampled) for i in range(len(each.ids))] for each in completions],
        }

    folder = checkpoint("qwen3")
    trainer = trainer_of(trl.GRPOTrainer, trl.GRPOConfig, folder, tmp_path, rewards, theirs, rollout_func=replay)
    for parameter in trainer.ref_model.parameters() if trainer.ref_model else ():
        parameter.data *= 0.9
    inputs = trainer._generate_and_score_completions([{"prompt": "unused"}] * len(prompts))
    inputs["old_per_token_logps"] = pad_sequence([torch.tensor(c.logprobs) for c in completions], batch_first=True)
    ours = dict(ours)
    compare(folder, trainer, inputs, groups, rl.advantages(rewards, scale=ours.pop("scale", "group")), **ours)


def test_rloo(trl, checkpoint, tmp_path):
    groups, rewards = made_up(episodes=False)
    prompts, completions = zip(*((group.prompt, each) for group in groups for each in group.completions), strict=True)
    trainer = trainer_of(trl.RLOOTrainer, trl.RLOOConfig, checkpoint("qwen3"), tmp_path, rewards, {"beta": 0})
    trainer._generate = lambda texts: (list(map(list, prompts)), [each.ids for each in completions], texts)
    inputs = trainer._generate_and_score_completions([{"prompt": "unused"}] * len(prompts))
    inputs["old_logps"] = torch.tensor([sum(each.logprobs) for each in completions])
    advantages = rl.advantages(rewards, scale="none", leave_one_out=True)
    compare(checkpoint("qwen3"), trainer, inputs, groups, advantages, kind="rloo")


def test_the_overlong_penalty(trl):
    from trl.rewards import get_soft_overlong_punishment

    theirs = get_soft_overlong_punishment(12, 5)([[0] * length for length in range(1, 15)])
    assert [rl.overlong_penalty(length, 12, 5) for length in range(1, 15)] == theirs


def test_the_manual_and_the_hints_pair_settings_that_exist_on_both_sides(trl):
    import peft

    page = (Path(__file__).parents[2] / "docs/from-trl.md").read_text()
    rows = {a: b.replace("-", "_") for a, b in re.findall(r"^\| `(\w+)` \| `--([\w-]+)`", page, re.MULTILINE)}
    theirs = {
        name for f in (trl.GRPOConfig, trl.GRPOTrainer, peft.LoraConfig) for name in inspect.signature(f).parameters
    }
    assert rows.keys() - theirs == {"RLOOTrainer", "get_soft_overlong_punishment"}
    assert set(rows.values()) <= {setting.name for setting in run.Settings.declared()}
    assert {a: b for a, b in rows.items() if a in theirs and a != b} == TRL_NAMES
