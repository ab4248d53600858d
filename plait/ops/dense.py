"""Ops that treat each token alone."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.ops.library import op

T = TypeVar("T")


def widen(x: Tensor) -> Tensor:
    """`x` in float32, or in float64 if it is that already: the precision in which every op computes."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def pairwise(combine: Callable[[T, T], T], leaves: Sequence[T]) -> T:
    """Reduce in the one fixed tree: neighbours pair up, level by level, and an odd one out moves up as it is."""
    while len(leaves) > 1:
        pairs = [combine(a, b) for a, b in zip(leaves[::2], leaves[1::2], strict=False)]
        leaves = [*pairs, *leaves[2 * len(pairs) :]]
    return leaves[0]


def vocabulary_leaf(vocabulary: int) -> int:
    """The width of the at most 24 leaves in which a vocabulary is reduced. The last leaf may be narrower."""
    return -(-vocabulary // (24 * 128)) * 128


@op
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, leaves: int = 1) -> Tensor:
    """`x @ weight.T + bias`, for x [..., K] and weight [N, K], rounded once.

    K is cut into `leaves` (at most 8) equal parts whose products are added `pairwise`, and the bias comes last.
    That order is the same however many devices share the parts.
    """
    parts = zip(widen(x).chunk(leaves, -1), widen(weight).chunk(leaves, -1), strict=True)
    out = pairwise(torch.add, [F.linear(a, b) for a, b in parts])
    return (out if bias is None else out + bias).to(x.dtype)


@op
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight` over the last axis, rounded once."""
    wide = widen(x)
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


@op
def rotary(positions: Tensor, frequencies: Sequence[float], scale: float) -> tuple[Tensor, Tensor]:
    """The cosines and sines of RoPE's angles, times `scale`: two float32 tensors [tokens, head size / 2]."""
    angles = positions[:, None].float() * torch.tensor(frequencies, dtype=torch.float32, device=positions.device)
    return angles.cos() * scale, angles.sin() * scale


@op
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each head of x [tokens, heads, head size], pairing its first half with its second."""
    a, b = widen(x).chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


@op
def sample(logprobs: Tensor, uniform: Tensor) -> Tensor:
    """Draw one token for each row of logprobs [rows, vocabulary], by inverting the distribution function.

    `uniform` [rows] is float64 in [0, 1). Where it is negative, the first of the likeliest tokens is taken.
    """
    mass = logprobs.double().exp().cumsum(-1)
    drawn = (mass <= uniform[:, None] * mass[:, -1:]).sum(-1)
    return torch.where(uniform < 0, logprobs.argmax(-1), drawn)
