"""Graph rewrites, one to a file, and their default order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from plait import fx
from plait.passes.attention import fuse_rope_attention
from plait.passes.canonical import canonicalize
from plait.passes.head import fuse_head
from plait.passes.maps import fuse_maps
from plait.passes.selection import select_kernels

__all__ = ["canonicalize", "default", "fuse_head", "fuse_maps", "fuse_rope_attention", "jit", "select_kernels"]


def default(strict: bool = False) -> tuple[fx.Pass, ...]:
    return canonicalize, fuse_rope_attention, fuse_head, fuse_maps, partial(select_kernels, strict=strict)


def jit(f: Callable[..., Any] | None = None, *, pipeline: Sequence[fx.Pass] | None = None, **options: Any) -> Any:
    """`plait.fx.jit`, with the default passes."""
    return fx.jit(f, pipeline=default() if pipeline is None else pipeline, **options)
