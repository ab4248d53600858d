"""Adapters that PEFT wrote, and mistakes in the use of `plait.lora`."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from plait import PlaitError, lora, models, rollout, tree
from tests import grpo


def adapted(base, folder, **options):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 3, "target_modules": "all-linear", "init_lora_weights": False} | options)
    (peft := get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)).save_pretrained(folder)
    return peft


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {"lora_alpha": 5, "lora_dropout": 0.1}),
        ("qwen3", {"use_rslora": True, "target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]}),
        ("moe", {"target_modules": r".*\.(q|o)_proj"}),
    ],
)
def test_an_adapter_loads_as_the_model_that_peft_merges(checkpoint, tmp_path, name, options):
    merged = adapted(checkpoint(name), tmp_path, **options).merge_and_unload()
    assert_close(grpo.by_name(*models.load(tmp_path, device="cpu")), dict(merged.named_parameters()))


@pytest.mark.parametrize(
    ("options", "edits", "message"),
    [
        ({"use_dora": True}, {}, "sets use_dora"),
        ({"alpha_pattern": {"q_proj": 2}}, {}, "sets alpha_pattern"),
        ({"modules_to_save": ["norm"]}, {}, "sets modules_to_save"),
        ({"init_lora_weights": "olora"}, {}, "sets init_lora_weights"),
        ({"target_modules": ["q_proj", "lm_head"]}, {}, "unknown tensor base_model.model.lm_head"),
        ({}, {"peft_type": "IA3"}, "sets peft_type"),
        ({}, {"r": 4}, r"lora_A.weight has shape \[3, 48\]"),
        ({}, {"base_model_name_or_path": None}, "needs a base_model_name_or_path"),
        ({}, {"base_model_name_or_path": "/no/such/model"}, "Correct base_model_name_or_path"),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_what_is_more_than_plain_lora_is_refused(checkpoint, tmp_path, options, edits, message):
    adapted(checkpoint("qwen3"), tmp_path, **options)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edits))
    with pytest.raises(PlaitError, match=message):
        models.load(tmp_path)


def test_new_adapters_change_no_weight_and_follow_their_key(checkpoint):
    model, params = models.load(checkpoint("moe-mixed"), dtype=torch.float32)
    first, again, other = (lora.init(model, lora.Lora(2), key) for key in (3, 3, 4))
    assert_close(tree.tensors(lora.merge(model, params, first)), tree.tensors(params), rtol=0, atol=0)
    assert first.layers[0]["q"].a.equal(again.layers[0]["q"].a)
    assert not first.layers[0]["q"].a.equal(other.layers[0]["q"].a)


def test_mistakes_are_named(checkpoint):
    model, params = models.load(checkpoint("moe"))
    adapters = lora.init(model, lora.Lora(2))
    for mistake, message in [
        (lambda: lora.Lora(0), "whole rank"),
        (lambda: lora.Lora(2, targets="q_proj"), "targets are a list"),
        (lambda: lora.init(model, lora.Lora(2, targets=["up_proj"])), "MLPs are experts"),
        (lambda: adapters.on(models.load(checkpoint("qwen3"))[1]), "model that they were made for"),
        (lambda: rollout.engine(model, "embedded").load(adapters.on(params)), "plait.lora.merge"),
        (lambda: rollout.engine(model, "embedded").load(adapters), "plait.lora.merge"),
    ]:
        with pytest.raises(PlaitError, match=message):
            mistake()
