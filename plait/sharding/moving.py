"""Moves tensors from one layout to another, one at a time, so that no rank holds more than it ends up with."""

import functools
import math
from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from plait.sharding.splits import Layout, Sharded, map_whole, replicas

T = TypeVar("T")
Box = tuple[slice, ...]


def reshard(value: T, layouts: Sequence[Layout]) -> T:
    """The tensors of a tree in the given layouts, whose mesh may be another of the same ranks. All ranks call it."""
    return map_whole(lambda x, wanted: wanted.hold(_move(x, wanted, None)), value, layouts)


def gather(value: T, rank: int | None = None) -> T:
    """A tree with its sharded tensors whole: on all ranks, or on `rank` alone, where the others get empty ones."""

    def whole(x: Tensor | Sharded) -> Tensor:
        return _move(x, Layout(x.layout.mesh, x.layout.shape, ()), rank) if isinstance(x, Sharded) else x

    return map_whole(whole, value)


def _move(x: Tensor | Sharded, wanted: Layout, only: int | None) -> Tensor:
    if not isinstance(x, Sharded):
        return x[wanted.box()].contiguous() if wanted.splits else x
    if (plan := _plan(x.layout, wanted, only, wanted.mesh.rank)) is None:
        return x.local
    sent, received = plan
    lengths = [[math.prod(_shape(box)) for box in boxes] for boxes in (received, sent)]
    incoming, outgoing = x.local.new_empty(sum(lengths[0])), torch.cat([x.local[box].flatten() for box in sent])
    options = {"output_split_sizes": lengths[0], "input_split_sizes": lengths[1]}
    wanted.mesh.everyone.launch(dist.all_to_all_single, incoming, outgoing, overlap=False, **options)()
    if only not in (None, wanted.mesh.rank):
        return incoming
    out = x.local.new_empty(_shape(wanted.box()))
    for box, part in zip(received, incoming.split(lengths[0]), strict=True):
        out[box] = part.view(_shape(box))
    return out


@functools.cache
def _plan(source: Layout, wanted: Layout, only: int | None, rank: int) -> tuple[list[Box], list[Box]] | None:
    """What this rank sends to each, and receives from each, in its own coordinates. None if nothing has to move."""
    ranks = range(source.mesh.size)
    held, needed = ([each.box(other) for other in ranks] for each in (source, wanted))
    if held == needed:
        return None

    def piece(sender: int, receiver: int, origin: Box) -> Box:
        holders = replicas(source.mesh, source.splits, sender).ranks
        chosen = receiver if receiver in holders else holders[receiver % len(holders)]
        if sender != chosen or only not in (None, receiver):
            return (slice(0, 0),) * len(origin)
        spans = [
            (max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held[sender], needed[receiver], strict=True)
        ]
        return tuple(slice(a - at.start, max(a, b) - at.start) for (a, b), at in zip(spans, origin, strict=True))

    return [piece(rank, other, held[rank]) for other in ranks], [piece(other, rank, needed[rank]) for other in ranks]


def _shape(box: Box) -> list[int]:
    return [span.stop - span.start for span in box]
