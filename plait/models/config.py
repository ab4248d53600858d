"""The numbers that tell one decoder from another, read from a Hugging Face `config.json`."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from plait.errors import PlaitError

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int  # 0 if every layer is sparse
    eps: float
    frequencies: tuple[float, ...]  # RoPE's, in radians per position, after any scaling
    rope_scale: float
    context: int  # the longest sequence, prompt included
    tied: bool
    qk_norm: bool
    biased: frozenset[str]  # the projections that have a bias
    sparse: tuple[int, ...] = ()  # the layers that have a mixture of experts for an MLP
    experts: int = 0
    expert_mlp: int = 0
    top: int = 0  # experts for each token
    normalize_top: bool = False  # whether their weights sum to 1

    @property
    def leaves(self) -> int:
        """How many parts the two output projections are summed in. Devices can share whole parts and keep the bits."""
        return max(n for n in range(1, 9) if math.gcd(self.heads, self.mlp) % n == 0)


def read_config(folder: Path) -> Config:
    """Read `folder/config.json`, and refuse whatever would change the maths and is not implemented."""
    path = folder / "config.json"
    try:
        family = json.loads(path.read_bytes()).get("model_type")
    except (OSError, ValueError, AttributeError) as error:
        raise PlaitError(f"Cannot read {path}: {error}") from None
    if family not in FAMILIES:
        raise PlaitError(f"The architecture {family!r} is not supported. plait runs {', '.join(FAMILIES)}.")

    from transformers import AutoConfig  # slow to import

    try:
        hf = AutoConfig.from_pretrained(folder)
    except Exception as error:  # its validators raise many types
        raise PlaitError(f"{path} is not a valid {family} config: {error}") from None
    if features := _unsupported(hf):
        raise PlaitError(f"{path} asks for {' and '.join(features)}, which plait does not implement.")

    head_size = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    frequencies, rope_scale = _rope(hf, head_size)
    biased = {"q", "k", "v"} if family == "qwen2" else {"q", "k", "v", "o"} if hf.attention_bias else set()
    if family == "llama" and hf.mlp_bias:
        biased |= {"gate", "up", "down"}
    mixture = _mixture(hf, path) if family == "qwen3_moe" else {}
    return Config(
        vocabulary=hf.vocab_size,
        width=hf.hidden_size,
        layers=hf.num_hidden_layers,
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads,
        head_size=head_size,
        mlp=0 if len(mixture.get("sparse", ())) == hf.num_hidden_layers else hf.intermediate_size,
        eps=hf.rms_norm_eps,
        frequencies=tuple(frequencies.tolist()),
        rope_scale=float(rope_scale),
        context=_context(hf),
        tied=hf.tie_word_embeddings,
        qk_norm=family in ("qwen3", "qwen3_moe"),
        biased=frozenset(biased),
        **mixture,
    )


def _mixture(hf: Any, path: Path) -> dict[str, Any]:
    if hf.decoder_sparse_step < 1 or (hf.num_experts and not 1 <= hf.num_experts_per_tok <= hf.num_experts):
        raise PlaitError(
            f"{path} needs a num_experts_per_tok from 1 to num_experts, and a positive decoder_sparse_step."
        )
    layers = range(hf.decoder_sparse_step - 1, hf.num_hidden_layers, hf.decoder_sparse_step)
    sparse = tuple(i for i in layers if hf.num_experts and i not in hf.mlp_only_layers)
    sizes = {"experts": hf.num_experts, "expert_mlp": hf.moe_intermediate_size, "top": hf.num_experts_per_tok}
    return {"sparse": sparse, "normalize_top": hf.norm_topk_prob, **sizes} if sparse else {}


def _unsupported(hf: Any) -> list[str]:
    rope = hf.rope_parameters
    features = {
        f"the activation {hf.hidden_act!r}": hf.hidden_act not in ("silu", "swish"),
        f"RoPE of type {rope['rope_type']!r}": rope["rope_type"] not in ROPE_TYPES,
        "partial RoPE": rope.get("partial_rotary_factor", 1.0) != 1.0,
        "a sliding window": "sliding_attention" in (getattr(hf, "layer_types", None) or ())
        or (hf.model_type == "qwen3_moe" and hf.sliding_window is not None),
        "quantized weights": getattr(hf, "quantization_config", None) is not None,
    }
    return [feature for feature, asked in features.items() if asked]


def _rope(hf: Any, head_size: int) -> tuple[torch.Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = hf.rope_parameters
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf)


def _context(hf: Any) -> int:
    """YaRN is switched on by editing `rope_scaling` alone, which leaves `max_position_embeddings` behind."""
    rope = hf.rope_parameters
    stretched = (rope["factor"] or 0) * rope["original_max_position_embeddings"] if rope["rope_type"] == "yarn" else 0
    return max(hf.max_position_embeddings, int(stretched))
