"""Low-rank adapters: a tree of their own, which is put on the frozen parameters for a forward pass."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.models.config import Config
from plait.models.params import Adapter, Params, Spec, check_mesh, specs
from plait.sharding import Annotated, Axis, Mesh

TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Lora:
    """Each of the `targets` computes with `W + (alpha / rank) B A`. A mixture's router and experts are no targets."""

    rank: int
    alpha: float = 32.0
    targets: tuple[str, ...] = TARGETS

    def __post_init__(self) -> None:
        if not isinstance(self.rank, int) or self.rank < 1 or not 0 < self.alpha < math.inf:
            raise PlaitError(f"LoRA needs a whole rank and an alpha above 0, not {self.rank!r} and {self.alpha!r}.")
        if not self.targets or set(self.targets) - set(TARGETS):
            raise PlaitError(f"LoRA's targets are a list of some of {', '.join(TARGETS)}, not {self.targets!r}.")
        object.__setattr__(self, "targets", tuple(target for target in TARGETS if target in self.targets))


@tree.node
class Adapters(Annotated):
    layers: list[dict[str, Adapter[Any]]]  # by the name of the layer's field, such as `q`
    config: Config = tree.static()
    lora: Lora = tree.static()

    def on(self, base: Params[Tensor] | None) -> Params[Tensor]:
        """The parameters of the adapted model. Nothing is copied or computed."""
        if base is None or self.config != (base.config or self.config):
            raise PlaitError("Adapters need the parameters of the model that they were made for.")
        layers = [
            replace(layer, **{name: replace(getattr(layer, name), adapter=each) for name, each in adapters.items()})
            for layer, adapters in zip(base.layers, self.layers, strict=True)
        ]
        return replace(base, layers=layers)

    def axes(self, mesh: Mesh) -> list[tuple[Axis, ...]]:
        check_mesh(self.config, mesh)
        return [spec.axes for spec in tree.flatten(adapter_specs(self.config, self.lora))[0]]


def targeted(config: Config, lora: Lora) -> list[dict[str, Spec]]:
    """Each layer's weights that get an adapter."""
    names = [target.removesuffix("_proj") for target in lora.targets]
    layers = [{name: each.weight for name in names if (each := getattr(x, name))} for x in specs(config).layers]
    if not any(layers):
        raise PlaitError("All of this model's MLPs are experts, which take no adapters. Target its attention.")
    return layers


def factors(weight: Spec, rank: int, scale: float) -> Adapter[Spec]:
    """With PEFT's names. A factor is spread over the mesh as its side of the weight is."""
    stem, inner = f"base_model.model.{weight.name.removesuffix('.weight')}", Axis("rank")
    return Adapter(
        Spec(f"{stem}.lora_A.weight", (inner, weight.axes[1]), (rank, weight.shape[1])),
        Spec(f"{stem}.lora_B.weight", (weight.axes[0], inner), (weight.shape[0], rank)),
        scale,
    )


def adapter_specs(config: Config, lora: Lora) -> Adapters:
    layers = [
        {name: factors(weight, lora.rank, lora.alpha / lora.rank) for name, weight in layer.items()}
        for layer in targeted(config, lora)
    ]
    return Adapters(layers, config, lora)
