"""The parameter tree, and the parallel tree that says what each leaf is."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from plait import tree
from plait.models.config import Config

Leaf = TypeVar("Leaf")


@tree.node
class Linear(Generic[Leaf]):
    weight: Leaf
    bias: Leaf | None


@tree.node
class Layer(Generic[Leaf]):
    attention_norm: Leaf
    q: Linear[Leaf]
    k: Linear[Leaf]
    v: Linear[Leaf]
    o: Linear[Leaf]
    q_norm: Leaf | None
    k_norm: Leaf | None
    mlp_norm: Leaf
    gate: Linear[Leaf]
    up: Linear[Leaf]
    down: Linear[Leaf]


@tree.node
class Params(Generic[Leaf]):
    embedding: Leaf
    layers: list[Layer[Leaf]]
    norm: Leaf
    head: Leaf | None  # None if it is tied to the embedding


@dataclass(frozen=True)
class Spec:
    """A parameter's name in a Hugging Face checkpoint, its logical axes, and their sizes."""

    name: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]


def specs(config: Config) -> Params[Spec]:
    sizes = {
        "vocabulary": config.vocabulary,
        "width": config.width,
        "heads": config.heads * config.head_size,
        "kv_heads": config.kv_heads * config.head_size,
        "head_size": config.head_size,
        "mlp": config.mlp,
    }

    def spec(name: str, *axes: str) -> Spec:
        return Spec(name, axes, tuple(sizes[axis] for axis in axes))

    def layer(at: str) -> Layer[Spec]:
        def linear(block: str, name: str, out: str, into: str) -> Linear[Spec]:
            stem = f"{at}.{block}.{name}_proj"
            return Linear(
                spec(f"{stem}.weight", out, into), spec(f"{stem}.bias", out) if name in config.biased else None
            )

        return Layer(
            attention_norm=spec(f"{at}.input_layernorm.weight", "width"),
            q=linear("self_attn", "q", "heads", "width"),
            k=linear("self_attn", "k", "kv_heads", "width"),
            v=linear("self_attn", "v", "kv_heads", "width"),
            o=linear("self_attn", "o", "width", "heads"),
            q_norm=spec(f"{at}.self_attn.q_norm.weight", "head_size") if config.qk_norm else None,
            k_norm=spec(f"{at}.self_attn.k_norm.weight", "head_size") if config.qk_norm else None,
            mlp_norm=spec(f"{at}.post_attention_layernorm.weight", "width"),
            gate=linear("mlp", "gate", "mlp", "width"),
            up=linear("mlp", "up", "mlp", "width"),
            down=linear("mlp", "down", "width", "mlp"),
        )

    return Params(
        embedding=spec("model.embed_tokens.weight", "vocabulary", "width"),
        layers=[layer(f"model.layers.{i}") for i in range(config.layers)],
        norm=spec("model.norm.weight", "width"),
        head=None if config.tied else spec("lm_head.weight", "vocabulary", "width"),
    )
