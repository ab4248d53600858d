"""Graph rewrites, one to a file, and their default order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from plait import fx
from plait.passes.adapters import factor_adapters
from plait.passes.attention import fuse_rope_attention
from plait.passes.canonical import canonicalize
from plait.passes.exactness import check_exactness, doubts
from plait.passes.halves import pair_halves
from plait.passes.head import fuse_head
from plait.passes.joining import join_linears
from plait.passes.maps import fuse_maps
from plait.passes.matching import Miss, emit, match, rule, substitute
from plait.passes.merging import merge_collectives
from plait.passes.overlap import overlap_collectives
from plait.passes.recompute import recompute
from plait.passes.scatter import scatter_norms
from plait.passes.selection import select_kernels
from plait.passes.sharding import shard
from plait.passes.spelling import recognize
from plait.passes.vendor import use_vendor_kernels

__all__ = [
    "Miss",
    "canonicalize",
    "check_exactness",
    "default",
    "doubts",
    "emit",
    "factor_adapters",
    "fuse_head",
    "fuse_maps",
    "fuse_rope_attention",
    "jit",
    "join_linears",
    "match",
    "merge_collectives",
    "overlap_collectives",
    "pair_halves",
    "recognize",
    "recompute",
    "rule",
    "scatter_norms",
    "select_kernels",
    "shard",
    "substitute",
    "use_vendor_kernels",
]


def default(strict: bool = False, exact: bool = True, activation_bytes: int | None = None) -> tuple[fx.Pass, ...]:
    """`strict` refuses an op without a kernel, and one that may make a log-probability depend on the batch.

    Without `exact`, the vendor's kernels run where they are faster.
    `activation_bytes` is `recompute`'s budget, by default a share of the device's memory.
    """
    fusions = canonicalize, recognize, fuse_rope_attention, fuse_head, fuse_maps
    mesh = pair_halves, scatter_norms, shard, merge_collectives, overlap_collectives
    products = (join_linears,) if exact else (use_vendor_kernels,)
    selection = partial(select_kernels, strict=strict, exact=exact)
    return *fusions, *mesh, factor_adapters, partial(recompute, budget=activation_bytes), *products, selection


def jit(f: Callable[..., Any] | None = None, *, pipeline: Sequence[fx.Pass] | None = None, **options: Any) -> Any:
    """`plait.fx.jit`, with the default passes."""
    return fx.jit(f, pipeline=default() if pipeline is None else pipeline, **options)
