"""Fuses RoPE, and the norm of queries and keys before it, into attention."""

from typing import Any, NamedTuple

from torch import fx

from plait import ops
from plait.fx import Program
from plait.ops import fused
from plait.passes.matching import learned, match, movable, substitute


class _Rotation(NamedTuple):
    """`norm_rope`'s arguments, and the first node of the chain that they were read from."""

    x: fx.Node
    weight: fx.Node | None
    eps: float
    cos: fx.Node
    sin: fx.Node
    first: fx.Node


def fuse_rope_attention(program: Program) -> Program:
    """Training rotates queries and keys in one op. With a cache, keys are rotated once, on their way into it."""
    return program.rewrite("fuse_rope_attention", _attention).rewrite("fuse_rope_attention", _lone_rope)


def _rotation(node: Any) -> _Rotation | None:
    if not (args := match(node, ops.rope)):
        return None
    x, cos, sin = args
    if learned(cos) or learned(sin):
        return None
    norm = match(x, ops.rms_norm)
    if norm and norm[1].meta["val"].ndim == 1:
        return _Rotation(*norm, cos, sin, x)  # type: ignore[call-arg]
    return _Rotation(x, None, 0.0, cos, sin, node)


def _attention(node: fx.Node) -> str | None:
    if args := match(node, ops.attention):
        q, k = _rotation(args[0]), _rotation(args[1])
        if not q or not k or (q.cos, q.sin) != (k.cos, k.sin) or not movable([q.first, k.first, node]):
            return None
        if q.weight and k.weight and q.eps != k.eps:
            return None
        eps = q.eps if q.weight else k.eps
        substitute(node, fused.rope_attention, (q.x, k.x, args[2], q.weight, k.weight, eps, q.cos, q.sin, *args[3:]))
        return "rope_attention" + " with QK-norm" * bool(q.weight or k.weight)
    if args := match(node, ops.paged_attention):
        q = _rotation(args[0])
        if not q or learned(node) or not movable([q.first, node]):
            return None
        substitute(node, fused.paged_rope_attention, (q.x, *args[1:3], q.weight, q.eps, q.cos, q.sin, *args[3:]))
        return "paged_rope_attention" + " with Q-norm" * bool(q.weight)
    return None


def _lone_rope(node: fx.Node) -> str | None:
    if (rotation := _rotation(node)) and not learned(node) and movable([rotation.first, node]):
        substitute(node, fused.norm_rope, rotation[:5])
        return "norm_rope"
    return None
