"""The regions that only passes make: a gradient shared among ranks, and loops that save memory or waiting."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plait.fx.gradient import Gradient, accumulate
from plait.fx.graph import Region
from plait.fx.loops import Scan
from plait.sharding import Group, Split, regather
from plait.sharding.collectives import AllGather


@dataclass(frozen=True, eq=False)
class MeshGradient(Gradient):
    """The `sharers` take the micro-batches in turn, and all end with the merged results. Gradients stay partial sums.

    Of the ranks that work on one micro-batch, only the one that `seeds` gives the value a gradient. A rank without a
    micro-batch in the last round repeats the smallest, for nothing but the sake of its collectives.
    """

    sharers: Group
    seeds: bool

    def __call__(self, inputs: list[Tensor], parts: list[list[list[Tensor]]], captured: list[Any]) -> list[Any]:
        every, (ranks, index) = parts[0] if parts else [[]], (self.sharers.size, self.sharers.index)
        own: list[list[Tensor]] = []

        def run(xs: list[Tensor], turn: int) -> list[Tensor]:
            real = turn < len(every)
            with regather.dropping():
                out = self.body(*xs, *(every[turn] if real else min(every, key=_size)), *captured)
            own.extend([[x.detach() for x in out]] * real)
            return [out[0] * float(real and self.seeds)]

        _, grads = accumulate(run, inputs, range(index, -(-len(every) // ranks) * ranks, ranks), lambda a, b: a)
        total = functools.reduce(self.merge, own) if own else [like.empty().zero_() for like in self.results]
        if ranks > 1 and every:
            total = functools.reduce(self.merge, self._collect(total)[: len(every)])
        return [*total, grads]

    def _collect(self, values: list[Tensor]) -> list[list[Tensor]]:
        """Each sharer's `values`."""
        split = Split((), 0, tuple((i, i + 1) for i in range(self.sharers.size)))
        stacks: dict[int, Tensor] = {}
        for dtype in dict.fromkeys(x.dtype for x in values):
            alike = {i: x[None] for i, x in enumerate(values) if x.dtype == dtype}
            stacks |= zip(alike, AllGather(self.sharers, (split,) * len(alike))(list(alike.values())), strict=True)
        return [[stacks[i][rank] for i in range(len(values))] for rank in range(self.sharers.size)]


def _size(part: list[Tensor]) -> int:
    return sum(x.numel() for x in part)


@dataclass(frozen=True, eq=False)
class Prefetch(Region):
    """`(columns, []) -> columns`, made as a loop reads them. The body starts collectives, one trip ahead."""

    trips: int
    width: int  # the tensors that all of the body's collectives give

    def __call__(self, columns: list[list[Tensor]], captured: list[Any]) -> list[Any]:
        started: dict[int, list[Any]] = {}

        @functools.lru_cache(maxsize=1)
        def row(trip: int) -> list[Tensor]:
            for each in range(trip, min(trip + 2, self.trips)):
                started[each] = started.get(each) or self.body(*(column[each] for column in columns))
            return [x for transfer in started.pop(trip) for x in transfer.wait()]

        return [_Column(row, index) for index in range(self.width)]


@dataclass(frozen=True)
class _Column:
    row: Callable[[int], list[Tensor]]
    index: int

    def __getitem__(self, trip: int) -> Tensor:
        return self.row(trip)[self.index]


@dataclass(frozen=True, eq=False)
class BudgetedScan(Scan):
    """A scan whose first trips keep only their inputs and are computed again, as many as the `budget` of bytes demands.

    A trip saves `fixed` bytes, and `scaled` for each element of the first carry. It meets `partners` in collectives.
    """

    budget: int
    fixed: int
    scaled: float
    partners: Group

    def __call__(self, carry: list[Tensor], columns: list[list[Tensor]], captured: list[Any]) -> list[Any]:
        wanted = self.repeated(carry[0].numel(), sum(x.nbytes for x in carry)) if torch.is_grad_enabled() else 0
        repeated, trips = max(self.partners.exchange(wanted)), itertools.count()

        def body(*args: Any) -> list[Any]:
            if next(trips) < repeated:  # stopping early could leave a collective without one of its ranks
                return checkpoint(self.body, *args, use_reentrant=False, early_stop=False)
            return self.body(*args)

        return Scan(body, self.trips)(carry, columns, captured)

    def repeated(self, elements: int, carried: int) -> int:
        """The fewest trips to compute again, for a first carry of `elements` and a whole carry of `carried` bytes."""
        return next((n for n in range(self.trips) if self.held(n, elements, carried) <= self.budget), self.trips)

    def held(self, repeated: int, elements: int, carried: int) -> float:
        return max(self.trips - repeated, 1) * (self.fixed + self.scaled * elements) + repeated * carried
