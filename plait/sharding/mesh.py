"""A grid of ranks, and the groups of ranks along its axes."""

import functools
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import torch

from plait.errors import PlaitError
from plait.sharding import world

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """Some ranks, of which this one is number `index`."""

    name: str
    ranks: tuple[int, ...]
    index: int

    @property
    def size(self) -> int:
        return len(self.ranks)

    def exchange(self, value: T) -> list[T]:
        """Every member's `value`. It travels pickled, by way of the host."""
        return [value] if self.size == 1 else world.current().exchange(self.ranks, value)

    def together(self, work: Callable[[], T]) -> list[T]:
        """Every member's `work()`. If that raises a `PlaitError` on one member, it is raised on all.

        Where that member has left others waiting in a collective, all get a `LinkError` with its cause.
        """
        if self.size == 1:
            return [work()]
        try:
            outcome: Any = work()
        except world.LinkError:
            raise
        except PlaitError as error:
            outcome, error.shared = error, True
            world.current().error = str(error).rstrip(".")
        try:
            outcomes = self.exchange(outcome)
        finally:
            world.current().error = None
        for each in outcomes:
            if isinstance(each, PlaitError):
                raise each
        return outcomes

    def launch(self, collective: Callable[..., Any], *tensors: torch.Tensor, overlap: bool, **options: Any) -> Any:
        """Start one of `torch.distributed`'s collectives, and give the function that waits for it."""
        return world.current().launch(self.ranks, collective, tensors, overlap, options)


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """`dp × ep × cp × tp` ranks. The last axis varies fastest, so that the busiest groups lie within a machine.

    It is only a description: programs can be lowered for it anywhere. Running one takes that many processes.
    """

    dp: int = 1
    ep: int = 1
    cp: int = 1
    tp: int = 1

    def __post_init__(self) -> None:
        if not all(isinstance(size, int) and size >= 1 for size in self.sizes.values()):
            raise PlaitError(f"A mesh's sizes are whole numbers of at least 1, not {self.sizes}.")

    def __str__(self) -> str:
        return " × ".join(f"{axis} {size}" for axis, size in self.sizes.items() if size > 1) or "one rank"

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return asdict(self)

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def rank(self) -> int:
        """This process's; or 0, where it is not one of the mesh's."""
        rank, size = world.place()
        return rank if size == self.size else 0

    def group(self, *axes: str, rank: int | None = None) -> Group:
        """The ranks that differ from `rank` only along `axes`."""
        return _group(self, axes, self.rank if rank is None else rank)

    @property
    def everyone(self) -> Group:
        return self.group(*self.sizes)

    def overlaps(self, asked: bool | None = None) -> bool:
        """Whether batches go through the experts in two halves, of which one computes while the other travels.

        Halves make smaller matmuls, so unless it is `asked` for, that is done only where rows leave their machine.
        """
        if asked is not None or self.ep == 1:
            return bool(asked) and self.ep * self.tp > 1
        return int(os.environ.get("LOCAL_WORLD_SIZE", self.size)) < self.size // self.dp

    def connect(self) -> None:
        """Join the other processes that torchrun has started, and take this rank's GPU. Later calls do nothing."""
        if self.size == 1:
            return
        if (started := world.place()[1]) != self.size:
            raise PlaitError(
                f"A mesh of {self} takes {self.size} processes, and there are {started}. "
                f"Start them with `torchrun --nproc-per-node {self.size}`."
            )
        if not world.joined():
            world.join_torchrun()


@functools.cache
def _group(mesh: Mesh, axes: tuple[str, ...], rank: int) -> Group:
    ranks, stride = [rank], mesh.size
    for axis, size in mesh.sizes.items():
        stride //= size
        if axis in axes:
            ranks = [each + (i - each // stride % size) * stride for each in ranks for i in range(size)]
    name = "×".join(axis for axis, size in mesh.sizes.items() if axis in axes and size > 1)
    return Group(name, tuple(ranks), ranks.index(rank))
