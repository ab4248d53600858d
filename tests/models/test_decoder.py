import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import plait
from plait import models, ops, rl, tree
from tests import grpo, tiny


def logits(model, params, ids):
    whole = torch.tensor([[0, len(ids), 0]], dtype=torch.int32)
    hidden, _ = model.hidden(params, ids, ops.Packed(torch.arange(len(ids)), whole, whole[:, 0]))
    return model.logits(params, hidden)


@pytest.mark.parametrize("name", tiny.VARIANTS)
def test_logits_match_transformers(checkpoint, name):
    ids = torch.randint(tiny.VOCABULARY, (200,))
    expected = tiny.build(name)(ids[None]).logits[0]
    assert_close(logits(*models.load(checkpoint(name), device="cpu"), ids), expected, rtol=0, atol=5e-5)


def test_the_real_model_matches_transformers_plain_and_compiled():
    model, params = models.load(tiny.SMOL, device="cpu")
    hf = AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32).requires_grad_(False)
    ids = torch.tensor(models.Tokenizer(model.folder).encode([{"role": "user", "content": "Name a river. " * 12}]))
    expected = hf(ids[None]).logits[0]
    for f in (logits, plait.jit(logits)):
        assert_close(f(model, params, ids), expected, rtol=0, atol=5e-4)


def test_the_uncompiled_model_runs_under_grad_and_vmap(checkpoint):
    model, params = models.load(checkpoint("qwen3"), device="cpu")
    groups = grpo.groups(1)
    (batch,) = rl.pack(groups, rl.advantages(grpo.rewards(groups)), device="cpu")

    def loss(params):
        return rl.grpo_loss(model.logprobs(params, batch), batch)

    _, expected = grpo.backward(tiny.build("qwen3"), groups, grpo.rewards(groups))
    grpo.assert_same_gradients(grpo.by_name(model, torch.func.grad(loss)(params)), expected)

    ensemble = [params, tree.map(lambda p: p * 0.9, params)]
    stacked = torch.vmap(torch.func.grad(loss))(tree.map(lambda *leaves: torch.stack(leaves), *ensemble))
    for i, member in enumerate(ensemble):
        alone = plait.value_and_grad(loss)(member)[1]
        grpo.assert_same_gradients(
            grpo.by_name(model, tree.map(lambda x, i=i: x[i], stacked)), grpo.by_name(model, alone)
        )

    sequences = torch.randint(tiny.VOCABULARY, (3, 9))
    batched = torch.vmap(lambda ids: logits(model, params, ids))(sequences)
    assert_close(batched, torch.stack([logits(model, params, ids) for ids in sequences]))
