import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from plait import PlaitError, models, tree
from tests import grpo, tiny


@pytest.fixture
def edited(checkpoint, tmp_path):
    """A copy of a checkpoint, with some keys of its config set, or dropped if they are None."""

    def edit(name, **keys):
        folder = shutil.copytree(checkpoint(name), tmp_path / name)
        config = json.loads((folder / "config.json").read_text()) | keys
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
        return folder

    return edit


@pytest.mark.parametrize("name", ["llama", "llama-biased", "yarn", "qwen2", "qwen3"])
def test_an_exported_folder_loads_in_transformers(checkpoint, tmp_path, name):
    model, params = models.load(checkpoint(name), device="cpu")
    params = tree.map(lambda p: p + 1e-6, params)
    models.save(model, params, tmp_path / "out")

    hf, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_close(dict(hf.named_parameters()), grpo.by_name(model, params), rtol=0, atol=0)
    assert hf.config.rope_parameters == tiny.build(name).config.rope_parameters
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.TEMPLATE
    with pytest.raises(PlaitError, match="not an empty folder"):
        models.save(model, params, tmp_path / "out")


def test_sharded_bfloat16_is_read_and_exported_at_training_precision(tmp_path):
    hf = tiny.build("qwen3").bfloat16()
    hf.save_pretrained(tmp_path / "in", max_shard_size="40KB")
    assert len(models.weight_files(tmp_path / "in")) > 1
    model, params = models.load(tmp_path / "in", device="cpu")
    models.save(model, params, tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="auto")
    assert_close(exported.state_dict(), hf.float().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama3", "yarn"])
def test_version_4_spells_rope_differently_and_means_the_same(checkpoint, edited, name):
    scaling = dict(tiny.VARIANTS[name][1]["rope_parameters"])
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    old = edited(name, rope_parameters=None, rope_scaling=scaling, rope_theta=theta, head_dim=None)
    assert models.describe(old).config == models.describe(checkpoint(name)).config


def test_every_declared_stop_token_counts(edited):
    folder = edited("llama", eos_token_id=7)
    (folder / "generation_config.json").write_text('{"eos_token_id": [8, 9]}')
    assert models.describe(folder).stop_tokens == {tiny.EOS, 7, 8, 9}


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "architecture 'gpt2' is not supported"),
        ("llama", {"hidden_act": "gelu"}, "activation 'gelu'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "type 'dynamic'"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": None},
            "window",
        ),
        ("llama", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "unknown tensor model.layers.1"),
        ("llama", {"intermediate_size": 96}, r"gate_proj.weight has shape \[90, 48\]"),
        ("llama", {"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ("qwen3", {"tie_word_embeddings": True}, "head of its own"),
    ],
)
def test_what_would_change_the_maths_is_refused(edited, name, keys, message):
    with pytest.raises(PlaitError, match=message):
        models.load(edited(name, **keys))


def test_a_tied_head_that_is_stored_twice_is_one_leaf(edited):
    folder = edited("llama")
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, folder / "twice")
    (folder / "twice").replace(folder / "model.safetensors")
    assert models.load(folder)[1].head is None


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_named(edited, file):
    path = edited("llama") / file
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(PlaitError, match=f"Cannot read .*{path.stem}"):
        models.load(path.parent)
    path.unlink()
    with pytest.raises(PlaitError, match=path.stem):
        models.load(path.parent)


@pytest.mark.parametrize("prompt", ["Hi", "<s>Hi", [{"role": "user", "content": "Hi"}]], ids=str)
def test_a_prompt_has_exactly_one_bos(checkpoint, prompt):
    tokenizer = models.Tokenizer(checkpoint("llama"))
    ids = tokenizer.encode(prompt)
    assert ids[0] == tiny.BOS and ids.count(tiny.BOS) == 1
    assert tokenizer.decode(ids) == ("Hi" if isinstance(prompt, str) else "user: Hiassistant: ")
