"""Each recipe's update, lowered for an H100 at its model's real shape. No weights are read, and nothing runs."""

import json
from pathlib import Path

import pytest

from plait import run
from plait.fx import costs, flops
from plait.run.programs import lower_both

EXAMPLES = Path(__file__).parents[2] / "examples"
QWEN3 = {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936}
KEYS = "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "tie_word_embeddings"
SHAPES = {"Qwen/Qwen3-1.7B": (2048, 28, 16, 6144, True), "Qwen/Qwen3-8B": (4096, 36, 32, 12_288, False)}
# The bytes of a rank's state, from the models' published numbers of parameters. Rank 16 adds 43,646,976 to Qwen3-8B.
RECIPES = {
    "gsm8k.toml": 12 * 1_720_574_976,
    "calculator.toml": 12 * 1_720_574_976,
    "gsm8k-8b.toml": 12 * 8_190_735_360 / 8,
    "gsm8k-lora.toml": 2 * 8_190_735_360 + 12 * 43_646_976,
}


def test_every_example_is_valid_and_every_recipe_is_lowered_here():
    models = {path.name: run.Settings.load(path).model for path in EXAMPLES.glob("*.toml")}
    assert {name for name, model in models.items() if "Qwen" in model} == RECIPES.keys()


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_has_a_kernel_for_every_op_and_fits_its_gpus(name, tmp_path):
    shape = SHAPES[run.Settings.load(EXAMPLES / name).model]
    (tmp_path / "config.json").write_text(json.dumps(QWEN3 | dict(zip(KEYS, shape, strict=True))))
    options = {"model": tmp_path, "out": tmp_path, "target": "cuda:sm_90", "strict": True, "prompts_per_step": 8}
    update, _ = next(lower_both(settings := run.GraphSettings.load(EXAMPLES / name, **options)))
    memory = costs.memory(update.program)
    assert memory.arguments == pytest.approx(RECIPES[name], rel=1e-3) and sum(memory[:3]) < 70e9

    # Products cost twice as much backward as forward; with frozen weights, the same.
    work = [each for each in flops.work(update.program) if not each.per_key]
    forward, backward = (sum(each.calls * getattr(each, way) for each in work) for way in ("forward", "backward"))
    assert backward / forward == pytest.approx(1 if settings.lora_rank else 2, rel=0.01)
