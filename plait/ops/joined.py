"""Several projections of one input, as one product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plait.ops.dense import linear
from plait.ops.library import op


@op
def linears(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """`linear` of x [rows, K] by two or three weights, side by side. `bias` is for all the columns."""
    return linear(x, torch.cat(list(weights)), bias)
