"""Real models' shapes with random weights, and the work that they are given. Nothing is downloaded."""

import random
import tempfile
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from plait import models, tree
from plait.target import default_device

# Of an H100: the datasheet's rate, and what a large matmul and a copy reach.
PEAK, MATMUL, COPY = 989e12, 798e12, 3.0e12

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "max_position_embeddings": 40_960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": _QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072},
    "Qwen3-1.7B": _QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144},
    "Qwen2.5-0.5B": _QWEN3
    | {"model_type": "qwen2", "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    | {"num_attention_heads": 14, "num_key_value_heads": 2, "head_dim": 64},
    "Qwen3-30B-A3B": _QWEN3
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 4, "tie_word_embeddings": False}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768}
    | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
}


@dataclass(frozen=True)
class Workload:
    model: str
    prompts: int
    group: int
    prompt_tokens: int
    new_tokens: int

    @property
    def tokens(self) -> int:
        """With each prompt counted once."""
        return self.prompts * (self.prompt_tokens + self.group * self.new_tokens)

    def config(self, layers: int | None = None) -> Any:
        return AutoConfig.for_model(**SHAPES[self.model] | ({"num_hidden_layers": layers} if layers else {}))

    def draw_prompts(self, seed: int) -> list[list[int]]:
        rng = random.Random(seed)
        return [rng.choices(range(150_000), k=self.prompt_tokens) for _ in range(self.prompts)]


WORKLOADS = {
    "math": Workload("Qwen3-1.7B", 32, 8, 256, 512),
    "long-prompt": Workload("Qwen3-1.7B", 8, 16, 4096, 256),
    "small": Workload("Qwen3-0.6B", 8, 8, 256, 512),
    "moe": Workload("Qwen3-30B-A3B", 16, 8, 256, 256),
    "untuned": Workload("Qwen2.5-0.5B", 20, 5, 700, 300),
}


def build(workload: Workload, layers: int | None = None) -> tuple[models.Model, models.Params[torch.Tensor]]:
    with tempfile.TemporaryDirectory() as folder:
        return random_model(workload.config(layers), folder)


def random_model(config: Any, folder: str) -> tuple[models.Model, models.Params[torch.Tensor]]:
    config.save_pretrained(folder)
    model = models.describe(folder)
    torch.manual_seed(0)
    specs, structure = tree.flatten(models.specs(model.config))
    with default_device():
        leaves = [torch.randn(spec.shape) * 0.02 + ("norm" in spec.name) for spec in specs]
    return model, tree.unflatten(leaves, structure)


def decode_bytes(workload: Workload, config: models.Config) -> float:
    """In each step, the weights once and each distinct key and value once. An untied embedding is not read."""
    specs = tree.flatten(models.specs(config))[0][not config.tied :]
    weights = sum(torch.Size(spec.shape).numel() for spec in specs)
    keys = workload.prompts * (workload.prompt_tokens - 1 + workload.group * (workload.new_tokens + 1) / 2)
    return 2 * workload.new_tokens * (weights + keys * 2 * config.layers * config.kv_heads * config.head_size)
