import sys

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import plait
from plait import models, rl
from tests import grpo, tiny


@pytest.fixture
def trl(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)  # TRL would import it, and vLLM would then settle on no platform
    return pytest.importorskip("trl")


def padded(rows, side="right"):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)


@pytest.mark.parametrize(("kind", "beta"), [("dapo", 0.0), ("dapo", 0.2), ("grpo", 0.2)])
def test_the_loss_and_its_gradient_are_trls(trl, checkpoint, tmp_path, kind, beta):
    from datasets import Dataset

    groups = grpo.groups(3, longest=20)
    advantages = rl.advantages(grpo.rewards(groups))
    model, params = models.load(checkpoint("qwen3"), device="cpu")
    (batch,) = rl.pack(groups, advantages, device="cpu")

    def loss(params):
        logprobs = model.logprobs(params, batch)
        return rl.grpo_loss(logprobs, batch, kind=kind, beta=beta, reference=batch.sampled * 0.9)

    value, grads = plait.value_and_grad(loss)(params)

    options = {"num_generations": 3, "per_device_train_batch_size": 9, "activation_checkpointing": False, "bf16": False}
    config = trl.GRPOConfig(
        tmp_path, loss_type=kind, beta=beta, temperature=0.7, use_cpu=True, report_to="none", **options
    )
    data = Dataset.from_list([{"prompt": "unused"}])
    trainer = trl.GRPOTrainer(str(checkpoint("qwen3")), lambda **_: [], config, data, processing_class=tiny.tokenizer())
    trainer.current_gradient_accumulation_steps = 1
    prompts, completions = zip(*((group.prompt, each) for group in groups for each in group.completions), strict=True)
    sampled = padded([each.logprobs for each in completions])
    inputs = {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(prompt) for prompt in prompts], "left"),
        "completion_ids": padded([each.ids for each in completions]),
        "completion_mask": (sampled != 0).long(),
        "advantages": torch.tensor(advantages).flatten(),
        "old_per_token_logps": sampled,
        "ref_per_token_logps": sampled * 0.9,
        "num_items_in_batch": (sampled != 0).sum(),
    }
    expected = trainer.compute_loss(trainer.model.train(), inputs)
    expected.backward()
    assert_close(value, expected.detach())
    grpo.assert_same_gradients(
        grpo.by_name(model, grads), {name: p.grad for name, p in trainer.model.named_parameters()}
    )
