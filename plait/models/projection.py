"""A linear layer."""

from torch import Tensor

from plait import ops
from plait.models.params import Linear


def project(x: Tensor, projection: Linear[Tensor], leaves: int = 1) -> Tensor:
    return ops.linear(x, projection.weight, projection.bias, leaves)
