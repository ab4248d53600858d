"""LoRA: frozen parameters, and a small tree of adapters that is trained in their place."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import kernels, models, ops, sharding, tree
from plait.errors import PlaitError
from plait.models import Adapters, Lora, Model, Params
from plait.models.adapters import adapter_specs, targeted
from plait.models.params import Adapter, Linear, Spec
from plait.models.peft_format import is_adapter, save
from plait.models.projection import product
from plait.sharding import Mesh, Sharded
from plait.target import Target, default_device

__all__ = ["Adapters", "Lora", "init", "load_base", "merge", "save"]


def load_base(
    name: str | Path, model: Model, lora: Lora, *, device: torch.device | str | None = None, mesh: Mesh = Mesh()
) -> Params[Tensor]:
    """The parameters to freeze, in the model's dtype. Weights that get an adapter stay in the file's, if it is less."""
    if is_adapter(name):
        raise PlaitError(f"{name} is an adapter. To train it further, merge it with `plait export --merge` first.")
    adapted = {weight for layer in targeted(model.config, lora) for weight in layer.values()}

    def dtype(spec: Spec, stored: torch.dtype) -> torch.dtype:
        return stored if spec in adapted and stored.itemsize < model.dtype.itemsize else model.dtype

    return models.load_params(name, model.config, device=device, mesh=mesh, dtype=dtype)


def init(
    model: Model, lora: Lora, key: int = 0, *, device: torch.device | str | None = None, mesh: Mesh = Mesh()
) -> Adapters:
    """Adapters that change nothing yet: as in PEFT, B is 0 and A is uniform within ±1 / sqrt(inputs)."""
    generator, device = np.random.default_rng(key), device or default_device()

    def fresh(each: Adapter[Spec]) -> Adapter[Tensor]:
        a = generator.uniform(-1, 1, each.a.shape) * each.a.shape[1] ** -0.5
        b = torch.zeros(each.b.shape, dtype=torch.float32, device=device)
        return Adapter(torch.tensor(a, dtype=torch.float32, device=device), b, each.scale)

    specs = adapter_specs(model.config, lora)
    layers = [{name: fresh(each) for name, each in layer.items()} for layer in specs.layers]
    return sharding.shard(replace(specs, layers=layers), mesh)


@torch.no_grad()
def merge(model: Model, base: Params[Tensor], adapters: Adapters) -> Params[Tensor]:
    """Plain parameters for an engine, with the bits that a compiled model forms from `adapters.on(base)`.

    They are spread as `base` is, and share its other tensors. On a mesh, all ranks call it.
    """

    def merged(node: Any) -> Any:
        if not isinstance(node, Linear) or node.adapter is None:
            return node
        weight, adapter = node.weight, sharding.gather(model.cast(node.adapter))
        if isinstance(weight, Sharded):
            rows, columns = weight.layout.box()
            adapter = replace(adapter, a=adapter.a[:, columns], b=adapter.b[rows])
        return Linear(tree.map(lambda part: product(adapter, _linear).add_(model.cast(part)), weight), node.bias)

    nodes, structure = tree.flatten(adapters.on(base), is_leaf=lambda node: isinstance(node, Linear))
    # A packed copy would be a third one of each weight.
    return tree.map(kernels.frugal, tree.unflatten(map(merged, nodes), structure))


def _linear(*args: Any) -> Tensor:
    """By the kernel that a compiled function would select."""
    kernel, _ = kernels.choose(ops.linear, Target.of(args[0].device), args)
    return (kernel.call if kernel and args[0].numel() else ops.linear)(*args)
