"""Adapters against PEFT's gradients, against the sampler's bits, and on real ranks.

COMPILE_LAYOUTS adds two layouts, and puts all through Inductor.
"""

import functools
import os

import pytest
import torch

import plait
from plait import Mesh, lora, models, rl, tree
from tests import grpo, ranks, tiny
from tests.lora import cases

# The MLPs are whole vectors wide, so that eager `silu` has the same bits everywhere.
MODELS = {
    # Tied, with biases, and with 6 leaves, of which 2 ranks get no whole subtree.
    "llama": ("llama-biased", {"tie_word_embeddings": True, "intermediate_size": 192}),
    # One KV head for both ranks, and one dense MLP among the experts.
    "moe": ("moe-wide", {"num_key_value_heads": 1, "intermediate_size": 192, "moe_intermediate_size": 32}),
}
LAYOUTS = {
    "tp 2": ("llama", Mesh(tp=2), Mesh(dp=2)),
    "dp 2": ("llama", Mesh(dp=2), Mesh(tp=2)),
}
if os.environ.get("COMPILE_LAYOUTS"):
    LAYOUTS |= {"cp 2": ("llama", Mesh(cp=2), Mesh(cp=2)), "tp 2, experts": ("moe", Mesh(tp=2), Mesh(tp=2))}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Stored in bfloat16, as published models are."""
    root = tmp_path_factory.mktemp("lora")
    for name, (family, options) in MODELS.items():
        tiny.build(family, **options).bfloat16().save_pretrained(root / name)
    return {name: root / name for name in MODELS}


@pytest.fixture(scope="module")
def alone(folders):
    return functools.cache(lambda name: cases.attempt_all([[folders[name]]])[0])


@pytest.fixture(scope="module")
def spread(folders):
    each = ranks.run(2, cases.attempt_all, [(folders[name], *meshes) for name, *meshes in LAYOUTS.values()])
    return dict(zip(LAYOUTS, zip(*each, strict=True), strict=True))


def with_peft(folder, adapters, scratch):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    lora.save(models.describe(folder), adapters, scratch)
    load = functools.partial(AutoModelForCausalLM.from_pretrained, folder, dtype=torch.float32)
    return PeftModel.from_pretrained(load(), scratch, is_trainable=True), load()


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_gradients_are_pefts_and_the_bits_are_the_samplers(folders, alone, name, tmp_path):
    groups, metrics, grads = alone(name)
    assert metrics["logprob_compared"] > 50 and metrics["logprob_mismatch"] == 0 and metrics["kl"] > 0.01

    peft, reference = with_peft(folders[name], cases.trained(models.describe(folders[name])), tmp_path)
    trainable = [key.replace(".default", "") for key, x in peft.named_parameters() if x.requires_grad]
    loss, theirs = grpo.backward(peft.requires_grad_(), groups, grpo.rewards(groups), beta=0.3, reference=reference)
    theirs = {key.replace(".default", ""): grad for key, grad in theirs.items()}
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    grpo.assert_same_gradients(grads, {key: theirs[key] for key in trainable})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_draw_the_same_samples_and_find_the_same_gradients(alone, spread, layout):
    groups, metrics, grads = alone(LAYOUTS[layout][0])
    for their_groups, their_metrics, their_grads in spread[layout]:
        assert their_groups == groups and their_metrics["logprob_mismatch"] == 0
        assert their_metrics == pytest.approx(metrics, rel=1e-5, abs=1e-7)
        grpo.assert_same_gradients(their_grads, grads, 1e-5)


@pytest.mark.gpu
def test_on_a_gpu_the_bits_are_the_samplers_and_the_gradients_are_float32s(folders):
    groups, metrics, grads = cases.attempt(folders["llama"], device="cuda")
    assert metrics["logprob_compared"] > 50 and metrics["logprob_mismatch"] == 0

    model, base = models.load(folders["llama"], device="cpu")
    batch = rl.pack(groups, rl.advantages(grpo.rewards(groups)), device="cpu")
    _, wide = plait.value_and_grad(lambda *args: rl.Objective(model, beta=0.3)(*args)[0])(
        cases.trained(model), batch, base
    )
    grpo.assert_same_gradients(tree.map(lambda x: x.cpu(), grads), cases.by_name(wide), 0.15)
