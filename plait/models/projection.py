"""A linear layer, with or without a low-rank adapter."""

from collections.abc import Callable

from torch import Tensor

from plait import ops
from plait.models.params import Adapter, Linear


def project(x: Tensor, projection: Linear[Tensor], leaves: int = 1) -> Tensor:
    weight = projection.weight + product(projection.adapter) if projection.adapter else projection.weight
    return ops.linear(x, weight, projection.bias, leaves)


def product(adapter: Adapter[Tensor], linear: Callable[..., Tensor] = ops.linear) -> Tensor:
    """`s B A`. With an exact `linear`, a part of it has the same bits wherever it is computed."""
    return linear(adapter.b, adapter.a.T * adapter.scale, None, 1)
