"""A product joined with its neighbours, for one launch in place of several."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plait.ops.dense import linear
from plait.ops.library import op


@op
def linears(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """`linear` of x [rows, K] by two or three weights, side by side. `bias` is for all the columns."""
    return linear(x, torch.cat(list(weights)), bias)


@op
def add_linear(residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, leaves: int) -> Tensor:
    """`residual + linear(x, ...)`, for x [rows, K], rounded after each of the two."""
    return residual + linear(x, weight, bias, leaves)
