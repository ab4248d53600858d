import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from plait import PlaitError, models, tree
from plait.models import checkpoint as checkpoints
from tests import grpo, tiny


def names(folder):
    return {name for path in models.weight_files(folder) for name in load_file(path)}


@pytest.mark.parametrize("stacked", [False, True])
def test_either_layout_is_read_and_exported_as_it_came(tmp_path, monkeypatch, stacked):
    hf = tiny.build("moe-mixed")
    hf.save_pretrained(tmp_path / "in", save_original_format=not stacked, max_shard_size="60KB")
    assert ("model.layers.2.mlp.experts.7.up_proj.weight" in names(tmp_path / "in")) != stacked
    model, params = models.load(tmp_path / "in", device="cpu")
    assert_close(grpo.by_name(model, params), dict(hf.named_parameters()), rtol=0, atol=0)

    monkeypatch.setattr(checkpoints, "FILE_BYTES", 100_000)
    models.save(model, params := tree.map(lambda p: p + 1e-6, params), tmp_path / "out")
    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_close(dict(exported.named_parameters()), grpo.by_name(model, params), rtol=0, atol=0)
    index = json.loads((tmp_path / "out" / checkpoints.INDEX).read_text())
    assert names(tmp_path / "out") == names(tmp_path / "in") == index["weight_map"].keys()


@pytest.mark.parametrize(
    ("keys", "dropped", "message"),
    [
        ({}, "model.layers.1.mlp.experts.5.up_proj.weight", r"lacks model.layers.1.mlp.experts.5.up_proj.weight\.$"),
        ({"num_local_experts": 7}, None, "unknown tensor model.layers.0.mlp.experts.7.down_proj"),
        ({"moe_intermediate_size": 24}, None, r"experts.0.gate_proj.weight has shape \[20, 48\]"),
        ({"decoder_sparse_step": 2}, None, "lacks model.layers.0.mlp.down_proj"),
        ({"num_experts_per_tok": 9}, None, "num_experts_per_tok from 1 to num_experts"),
        ({"use_sliding_window": True, "sliding_window": 8}, None, "sliding window"),
    ],
)
def test_every_experts_tensor_is_accounted_for(checkpoint, tmp_path, keys, dropped, message):
    folder = shutil.copytree(checkpoint("moe"), tmp_path / "moe")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))
    tensors = load_file(checkpoint("moe") / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if name != dropped}, folder / "model.safetensors")
    with pytest.raises(PlaitError, match=message):
        models.load(folder)
