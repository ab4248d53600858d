"""Collectives as pure functions of lists of tensors, each with its transpose as its backward pass.

A value's gradient is thus always the sum over the ranks that hold the same part of it. They run between the compiled
regions, so their order is the graph's on every rank, whatever Inductor makes of each rank's sizes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plait import ops
from plait.ops.library import Eager
from plait.sharding import regather
from plait.sharding.mesh import Group
from plait.sharding.splits import Split
from plait.torch_private import all_gather

Finish = Callable[[], list[Tensor]]

ONE_HOP_BYTES = 256 << 10  # up to here, an all-reduce's time is its latency


@dataclass(frozen=True, eq=False)
class Collective(Eager):
    """`(tensors, length) -> tensors`, for tensors of one dtype. `length` is the whole number of rows that are dealt."""

    group: Group

    def __call__(self, xs: list[Tensor], length: int | None = None) -> list[Tensor]:
        return Transfer(self, xs, length, overlap=False).wait()

    def launch(self, xs: Sequence[Tensor], length: int | None, overlap: bool) -> Finish:
        raise NotImplementedError

    def transposed(self) -> "Collective":
        raise NotImplementedError

    def sent(self, given: int, result: int) -> float:
        """The bytes that this rank sends, for those of its operands and of its results."""
        raise NotImplementedError

    def _gather(self, flat: Tensor, overlap: bool) -> tuple[Tensor, Callable[[], None]]:
        out = flat.new_empty(self.group.size * len(flat))
        return out.view(self.group.size, -1), self.group.launch(all_gather, out, flat, overlap=overlap)


@dataclass(frozen=True, eq=False)
class AllGather(Collective):
    """Undoes one split of each tensor. The results of a `transient` one are gathered again for the backward pass."""

    splits: tuple[Split, ...]
    transient: bool = False

    def launch(self, xs: Sequence[Tensor], length: int | None, overlap: bool) -> Finish:
        rows = [x.movedim(split.dim, 0) for x, split in zip(xs, self.splits, strict=True)]
        pieces = [x if s.dealt else _padded(x, _longest(s)) for x, s in zip(rows, self.splits, strict=True)]
        out, wait = self._gather(_flat(pieces), overlap)

        def finish() -> list[Tensor]:
            wait()
            stacks = _unflat(out, [piece.shape for piece in pieces])
            return [_join(stack, split, length) for stack, split in zip(stacks, self.splits, strict=True)]

        return finish

    def transposed(self) -> Collective:
        return ReduceScatter(self.group, self.splits)

    def sent(self, given: int, result: int) -> float:
        return given * (self.group.size - 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduction(Collective):
    """A sum over ranks in `ops.pairwise`'s tree, in float32, and then rounded to `dtype`.

    A rank may bring several `terms` of the tree, side by side in the last dimension.
    """

    dtype: torch.dtype | None = None
    terms: int = 1

    def _total(self, received: Tensor) -> Tensor:
        """Of [ranks × terms, ...]."""
        wide = ops.widen(received) if received.is_floating_point() else received
        return ops.pairwise(torch.add, wide.unbind()).to(self.dtype or received.dtype)

    def _scatter(self, blocks: Tensor, overlap: bool) -> Callable[[], Tensor]:
        """The total of this rank's block of [ranks, terms, length]."""
        received = torch.empty_like(blocks := blocks.contiguous())
        wait = self.group.launch(dist.all_to_all_single, received, blocks, overlap=overlap)
        return lambda: (wait(), self._total(received.flatten(0, 1)))[1]

    def _terms(self, xs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        return [xs] if self.terms == 1 else list(zip(*(x.chunk(self.terms, -1) for x in xs), strict=True))


@dataclass(frozen=True, eq=False)
class ReduceScatter(Reduction):
    splits: tuple[Split, ...]

    def launch(self, xs: Sequence[Tensor], length: int | None, overlap: bool) -> Finish:
        terms = [[_cut(x, s, self.group) for x, s in zip(each, self.splits, strict=True)] for each in self._terms(xs)]
        shapes = [stack.shape[1:] for stack in terms[0]]
        blocks = torch.cat([stack.flatten(1) for each in terms for stack in each], 1)
        total = self._scatter(blocks.unflatten(1, (self.terms, -1)), overlap)

        def finish() -> list[Tensor]:
            pieces = zip(_unflat(total(), shapes), self.splits, strict=True)
            own = [(x if s.dealt else x[: s.length(0, self.group)]).movedim(0, s.dim) for x, s in pieces]
            return [x.contiguous() for x in own]

        return finish

    def transposed(self) -> Collective:
        return AllGather(self.group, self.splits)

    def sent(self, given: int, result: int) -> float:
        return given * (1 - 1 / self.group.size)


@dataclass(frozen=True, eq=False)
class AllReduce(Reduction):
    """Unless it is `exact`, it is the library's own, whose order of sums follows the tensor's size."""

    exact: bool = True

    def launch(self, xs: Sequence[Tensor], length: int | None, overlap: bool) -> Finish:
        terms = self._terms(xs)
        shapes, flat, ranks = [x.shape for x in terms[0]], _flat([x for each in terms for x in each]), self.group.size
        if not self.exact:
            wait = self.group.launch(dist.all_reduce, flat := flat.clone(), overlap=overlap)
            return lambda: (wait(), _unflat(flat.to(self.dtype or flat.dtype), shapes))[1]
        if self._in_one_hop(flat.nbytes):
            out, wait = self._gather(flat, overlap)
            return lambda: (wait(), _unflat(self._total(out.view(ranks * self.terms, -1)), shapes))[1]
        size = len(flat) // self.terms
        padded = torch.nn.functional.pad(flat.view(self.terms, size), (0, -size % ranks))
        total = self._scatter(padded.unflatten(1, (ranks, -1)).transpose(0, 1), overlap)

        def finish() -> list[Tensor]:
            out, wait = self._gather(total(), False)
            wait()
            return _unflat(out.flatten()[:size], shapes)

        return finish

    def transposed(self) -> Collective:
        return replace(self, dtype=None, terms=1)

    def sent(self, given: int, result: int) -> float:
        ranks = self.group.size
        return given * (ranks - 1) if self.exact and self._in_one_hop(given) else (given + result) * (1 - 1 / ranks)

    def _in_one_hop(self, size: int) -> bool:
        """Either way gives the same bits."""
        return self.group.size == 2 or size <= ONE_HOP_BYTES


@dataclass(frozen=True, eq=False)
class Deal(Eager):
    """This rank's rows of a tensor that it holds whole. The padding repeats the last row, so it is harmless to use."""

    group: Group
    split: Split

    def __call__(self, x: Tensor) -> list[Tensor]:
        dim, size = self.split.dim, x.shape[self.split.dim]
        rows = torch.arange(self.split.length(size, self.group), device=x.device) * self.group.size + self.group.index
        return [x.index_select(dim, rows.clamp(max=size - 1))]


@dataclass(frozen=True, eq=False)
class Start(Eager):
    """The first half of a collective, which runs beside whatever stands between it and its `Wait`."""

    collective: Collective

    @property
    def __name__(self) -> str:
        return f"start_{self.collective.__name__}"

    def __call__(self, xs: list[Tensor], length: int | None = None) -> "Transfer":
        return Transfer(self.collective, xs, length, overlap=True)


class Wait(Eager):
    def __call__(self, transfer: "Transfer") -> list[Tensor]:
        return transfer.wait()


def collective_of(target: Any) -> Collective | None:
    """The collective that a node with this target starts."""
    return target.collective if isinstance(target, Start) else target if isinstance(target, Collective) else None


class Transfer:
    """A collective under way. In the backward pass its transpose starts where it ended, and ends where it started."""

    def __init__(self, collective: Collective, xs: list[Tensor], length: int | None, overlap: bool) -> None:
        self.state, self.xs = _State(collective, length, overlap), xs
        self.token = _Start.apply(self.state, *xs)

    def wait(self) -> list[Tensor]:
        out, state = list(_Wait.apply(self.state, self.token)), self.state
        if getattr(state.collective, "transient", False):
            shards = [x.detach() for x in self.xs]
            regather.mark(out, lambda: state.collective.launch(shards, state.length, True))
        return out


@dataclass
class _State:
    collective: Collective
    length: int | None
    overlap: bool
    finish: Any = None

    def results(self) -> list[Tensor]:
        finish, self.finish = self.finish, None
        return [x.detach() for x in finish()]  # as views, they would be compiled for their base's size


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _State, *xs: Tensor) -> Tensor:
        ctx.state, state.finish = state, state.collective.launch(xs, state.length, state.overlap)
        return torch.empty(0, device=xs[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        terms = getattr(ctx.state.collective, "terms", 1)
        return None, *(grad if terms == 1 else grad.tile(terms) for grad in ctx.state.results())


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _State, token: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        return tuple(state.results())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        state = ctx.state
        state.finish = state.collective.transposed().launch(grads, state.length, state.overlap)
        return None, torch.empty(0, device=grads[0].device)


def _longest(split: Split) -> int:
    return max(stop - start for start, stop in split.parts or ())


def _owned(split: Split) -> list[tuple[int, int]]:
    """The parts, of which a copy counts as empty."""
    parts = split.parts or ()
    return [(start, start if parts.index((start, stop)) < i else stop) for i, (start, stop) in enumerate(parts)]


def _padded(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else torch.cat([x, x.new_zeros(rows - len(x), *x.shape[1:])])


def _cut(x: Tensor, split: Split, group: Group) -> Tensor:
    """Each rank's piece, padded, with the split dimension first: [ranks, rows, ...]."""
    x = x.movedim(split.dim, 0)
    if split.dealt:
        return _padded(x, group.size * split.length(len(x), group)).unflatten(0, (-1, group.size)).transpose(0, 1)
    if _longest(split) * group.size == len(x):
        return x.unflatten(0, (group.size, -1))
    return torch.stack([_padded(x[start:stop], _longest(split)) for start, stop in _owned(split)])


def _join(stack: Tensor, split: Split, length: int | None) -> Tensor:
    if split.dealt:
        return stack.transpose(0, 1).flatten(0, 1)[:length].movedim(0, split.dim).contiguous()
    pieces = (
        piece[: stop - start].movedim(0, split.dim) for piece, (start, stop) in zip(stack, _owned(split), strict=True)
    )
    return torch.cat(list(pieces), split.dim).contiguous()


def _flat(xs: Sequence[Tensor]) -> Tensor:
    return xs[0].contiguous().view(-1) if len(xs) == 1 else torch.cat([x.flatten() for x in xs])


def _unflat(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Cut the last dimension into tensors of `shapes`."""
    parts = flat.split([math.prod(shape) for shape in shapes], -1)
    return [part.reshape((*flat.shape[:-1], *shape)) for part, shape in zip(parts, shapes, strict=True)]
