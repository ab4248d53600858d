"""The backward pass of a linear layer whose weight is `W + B Aᵀ`, through the two factors."""

from typing import Any

import torch
from torch import Tensor

from plait.kernels.kernel import Kernel, opaque


@opaque(lambda grad, weight: grad.new_empty(grad.shape[0], weight.shape[1]))
def _through_frozen(grad: Tensor, weight: Tensor) -> Tensor:
    """Opaque, or the compiler would save the forward pass's cast of a narrow weight."""
    return grad @ weight.to(grad.dtype)


class _LowRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, b: Tensor, a: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, b, a)
        return y.clone()  # the compiler drops the copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, b, a = ctx.saved_tensors
        rows, terms = x.reshape(-1, x.shape[-1]), grad.shape[-1] // b.shape[0]
        grads = grad.to(x.dtype).reshape(-1, grad.shape[-1]).chunk(terms, 1)
        dx, db, da = [], [], []
        for g, inputs, w, part in zip(grads, rows.chunk(terms, 1), weight.chunk(terms, 1), a.chunk(terms), strict=True):
            inner = g @ b
            dx.append(_through_frozen(g, w) + inner @ part.T)
            db.append(g.T @ (inputs @ part))
            da.append(inputs.T @ inner)
        return None, torch.cat(dx, 1).view(x.shape), None, sum(db[1:], db[0]), torch.cat(da)


def low_rank_gradient(y: Tensor, x: Tensor, weight: Tensor, b: Tensor, a: Tensor) -> Tensor:
    """`y`, which is `linear` or `linear_terms` of x and `weight + b @ a.T`, with the gradients of x, b and a."""
    return _LowRank.apply(y, x, weight, b, a)


KERNEL = Kernel(low_rank_gradient, low_rank_gradient, (torch.float64, torch.float32, torch.float16, torch.bfloat16))
