"""The parameter tree, and the parallel tree that says what each leaf is."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from plait import tree
from plait.errors import PlaitError
from plait.models.config import Config
from plait.sharding import Annotated, Axis, Mesh

Leaf = TypeVar("Leaf")


@tree.node
class Adapter(Generic[Leaf]):
    a: Leaf  # [rank, inputs]
    b: Leaf  # [outputs, rank]
    scale: float = tree.static()


@tree.node
class Linear(Generic[Leaf]):
    weight: Leaf
    bias: Leaf | None
    adapter: Adapter[Leaf] | None = None


@tree.node
class Mixture(Generic[Leaf]):
    router: Leaf
    gate_up: Leaf  # for each expert, the gate's rows and then the up projection's
    down: Leaf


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
    gate: Linear[Leaf] | None  # a layer has either these three or a mixture
    up: Linear[Leaf] | None
    down: Linear[Leaf] | None
    mixture: Mixture[Leaf] | None = None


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
        "routes": config.experts,
        "experts": config.experts,
        "gate_up": 2 * config.expert_mlp,
        "expert_mlp": config.expert_mlp,
    }

    def spec(name: str, *axes: str) -> Spec:
        units = tuple(Axis(axis, config.head_size if axis.endswith("heads") else 1) for axis in axes)
        return Spec(name, units, tuple(sizes[axis] for axis in axes))

    def layer(at: str, sparse: bool) -> Layer[Spec]:
        def linear(block: str, name: str, out: str, into: str) -> Linear[Spec]:
            stem = f"{at}.{block}.{name}_proj"
            return Linear(
                spec(f"{stem}.weight", out, into), spec(f"{stem}.bias", out) if name in config.biased else None
            )

        mixture = Mixture(
            router=spec(f"{at}.mlp.gate.weight", "routes", "width"),
            gate_up=spec(f"{at}.mlp.experts.gate_up_proj", "experts", "gate_up", "width"),
            down=spec(f"{at}.mlp.experts.down_proj", "experts", "width", "expert_mlp"),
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
            gate=None if sparse else linear("mlp", "gate", "mlp", "width"),
            up=None if sparse else linear("mlp", "up", "mlp", "width"),
            down=None if sparse else linear("mlp", "down", "width", "mlp"),
            mixture=mixture if sparse else None,
        )

    return Params(
        embedding=spec("model.embed_tokens.weight", "vocabulary", "width"),
        layers=[layer(f"model.layers.{i}", i in config.sparse) for i in range(config.layers)],
        norm=spec("model.norm.weight", "width"),
        head=None if config.tied else spec("lm_head.weight", "vocabulary", "width"),
        config=config,
    )


def tensor_splits(config: Config) -> list[int]:
    """The sizes of `tp` that keep the bits: a rank gets whole leaves, and whole KV heads or a share of one."""
    sizes = range(1, config.leaves + 1)
    return [tp for tp in sizes if config.leaves % tp == 0 and 0 in (config.kv_heads % tp, tp % config.kv_heads)]


def check_mesh(config: Config, mesh: Mesh) -> None:
    if mesh.ep > 1 and not config.sparse:
        raise PlaitError(f"This model has no experts to spread over ep {mesh.ep}. Use dp {mesh.dp * mesh.ep} instead.")
    if config.sparse and mesh.ep * mesh.tp > config.experts:
        raise PlaitError(
            f"Each of the {mesh.ep * mesh.tp} ranks of ep × tp needs an expert, and there are {config.experts}."
        )
    if mesh.tp not in (sizes := tensor_splits(config)):
        ranks, mlp = mesh.dp * mesh.tp, f" and an MLP of {config.mlp}" * (config.mlp > 0)
        others = ", ".join(str(replace(mesh, tp=tp, dp=ranks // tp)) for tp in sizes if ranks % tp == 0)
        raise PlaitError(
            f"A model with {config.heads} heads, {config.kv_heads} KV heads{mlp} cannot be split "
            f"by tp {mesh.tp}. It takes tp {' or '.join(map(str, sizes))}, with any dp and cp.\n"
            f"These layouts of {mesh.size} ranks would fit: {others}."
        )
