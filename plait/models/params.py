"""The parameter tree, and the parallel tree that says what each leaf is."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from plait import tree
from plait.errors import PlaitError
from plait.models.config import Config
from plait.sharding import Annotated, Axis, Mesh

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
class Params(Annotated, Generic[Leaf]):
    embedding: Leaf
    layers: list[Layer[Leaf]]
    norm: Leaf
    head: Leaf | None  # None if it is tied to the embedding
    config: Config | None = tree.static(None)

    def axes(self, mesh: Mesh) -> list[tuple[Axis, ...]]:
        if self.config is None:
            raise PlaitError("These parameters have no config, so their logical axes are unknown.")
        check_mesh(self.config, mesh)
        return [spec.axes for spec in tree.flatten(specs(self.config))[0]]


@dataclass(frozen=True)
class Spec:
    """A parameter's name in a Hugging Face checkpoint, its logical axes, and their sizes."""

    name: str
    axes: tuple[Axis, ...]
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
        units = tuple(Axis(axis, config.head_size if axis.endswith("heads") else 1) for axis in axes)
        return Spec(name, units, tuple(sizes[axis] for axis in axes))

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
        config=config,
    )


def tensor_splits(config: Config) -> list[int]:
    """The sizes of `tp` that keep the bits: a rank gets whole leaves, and whole KV heads or a share of one."""
    sizes = range(1, config.leaves + 1)
    return [tp for tp in sizes if config.leaves % tp == 0 and 0 in (config.kv_heads % tp, tp % config.kv_heads)]


def check_mesh(config: Config, mesh: Mesh) -> None:
    if mesh.tp not in (sizes := tensor_splits(config)):
        ranks = mesh.dp * mesh.tp
        others = ", ".join(str(replace(mesh, tp=tp, dp=ranks // tp)) for tp in sizes if ranks % tp == 0)
        raise PlaitError(
            f"A model with {config.heads} heads, {config.kv_heads} KV heads and an MLP of {config.mlp} cannot be split "
            f"by tp {mesh.tp}. It takes tp {' or '.join(map(str, sizes))}, with any dp and cp.\n"
            f"These layouts of {mesh.size} ranks would fit: {others}."
        )
