"""Loops whose body is traced and compiled once, however many trips they make."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.fx.graph import Region
from plait.fx.scope import Like, enter, leave, staging
from plait.torch_private import unobserved

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Scan(Region):
    """`(carry, columns, captured) -> [*carry, *columns]`. The body takes and gives one item of each column."""

    trips: int

    def __call__(self, carry: list[Tensor], columns: list[list[Tensor]], captured: list[Any]) -> list[Any]:
        rows = []
        for trip in range(self.trips):
            out = self.body(*carry, *(column[trip] for column in columns), *captured)
            carry = out[: len(carry)]
            rows.append(out[len(carry) :])
        return [*carry, *map(list, zip(*rows, strict=True))]


@dataclass(frozen=True, eq=False)
class Map(Scan):
    """A scan with no carry, whose body sees each tensor as a vector. `shapes` spells those of the first column."""

    shapes: str

    def __call__(self, carry: list[Tensor], columns: list[list[Tensor]], captured: list[Any]) -> list[Any]:
        out = super().__call__([], _vectors(columns), captured)
        return [[y.reshape(x.shape) for x, y in zip(columns[0], ys, strict=True)] for ys in out]


@dataclass(frozen=True, eq=False)
class Sum(Region):
    """`(columns, captured) -> [total]`, where the body turns vectors into a scalar."""

    def __call__(self, columns: list[list[Tensor]], captured: list[Any]) -> list[Any]:
        return [torch.stack([self.body(*row, *captured)[0] for row in zip(*_vectors(columns), strict=True)]).sum()]


def _vectors(columns: list[list[Tensor]]) -> list[list[Tensor]]:
    # `detach` hides the shape of the view's base, for each of which `torch.compile` would compile again.
    return [[x.reshape(-1) if x.requires_grad else x.reshape(-1).detach() for x in column] for column in columns]


def scan(f: Callable[[T, Any], tuple[T, Any]], carry: T, xs: Any) -> tuple[T, Any]:
    """Run `carry, y = f(carry, x)` for each x of the list `xs`; give the last carry and the list of ys.

    If `xs` is a tensor, or another tree of them, x runs along the leading axis and the ys are stacked, as in JAX.
    """
    if not isinstance(xs, list):
        lengths = {len(leaf) for leaf in tree.tensors(xs)}
        if len(lengths) != 1 or 0 in lengths:
            raise PlaitError("scan takes a list, or tensors that share a leading axis of length 1 or more.")
        rows = zip(*(leaf.unbind() for leaf in tree.tensors(xs)), strict=True)
        carry, ys = scan(f, carry, [tree.refill(xs, row) for row in rows])
        if any(_type(y, Tensor.size) != _type(ys[0], Tensor.size) for y in ys):
            raise PlaitError(
                "scan can stack only tensors of one shape. Make each y that varies a tensor, or scan a list."
            )
        return carry, tree.map(lambda *items: torch.stack(items), *ys)

    ys = []
    if not staging():
        for x in xs:
            carry, y = f(carry, x)
            ys.append(y)
        return carry, ys
    for _, alike in itertools.groupby(xs, _type):
        rest = list(alike)
        while rest:
            carry, done = _stage_scan(f, carry, rest)
            ys, rest = ys + done, rest[len(done) :]
    return carry, ys


def _stage_scan(f: Callable[[T, Any], tuple[T, Any]], carry: T, xs: list[Any]) -> tuple[T, list[Any]]:
    """One node for all of `xs`; or for the first alone, if that changes the carry's type."""
    given = tree.named_tensors({"carry": carry, "x": xs[0]})
    new, y = f(*tree.refill((carry, xs[0]), enter([Like.of(leaf) for leaf in given.values()], given)))
    steady = _type(new) == _type(carry)
    # A single trip needs no carry: what it is given and what it gives are all columns.
    carried_in, xs, carried_out, y = (carry, xs, new, y) if steady else (None, [(carry, xs[0])], None, (new, y))
    columns = [list(column) for column in zip(*map(tree.tensors, xs), strict=True)]
    carried = tree.tensors(carried_out)
    results = [*map(Like.of, carried), *([Like.of(leaf)] * len(xs) for leaf in tree.tensors(y))]
    out = leave(partial(Scan, trips=len(xs)), carried + tree.tensors(y), (tree.tensors(carried_in), columns), results)
    ys = [tree.refill(y, (column[trip] for column in out[len(carried) :])) for trip in range(len(xs))]
    return (tree.refill(new, out), ys) if steady else (ys[0][0], [ys[0][1]])


def _type(value: Any, of: Callable[[Tensor], Any] = Like.of) -> Any:
    """Equal for two trees if one trace serves both. Symbols are compared by name, which adds no condition on them."""
    leaves, structure = tree.flatten(value)
    return structure, [str(of(leaf)) if isinstance(leaf, Tensor) else (type(leaf), leaf) for leaf in leaves]


def map_leaves(f: Callable[..., Tensor], first: T, *others: Any) -> T:
    """Apply an elementwise `f` to the matching leaves of several trees. `f` sees each leaf flattened."""
    rows = _rows(first, *others)
    out: dict[int, Tensor] = {}
    for indices in _staged_groups(rows):
        columns, y = _stage_leaves(f, [rows[i] for i in indices])
        kind = Like.of(y)._replace(stride=None)
        likes = [kind._replace(shape=Like.of(x).shape) for x in columns[0]]
        region = partial(Map, trips=len(indices), shapes=str([like.shape for like in likes]))
        out |= zip(indices, leave(region, [y], ([], columns), [likes])[0], strict=True)
    return tree.refill(
        first, (out[i] if i in out else _flat(f, row).reshape(row[0].shape) for i, row in enumerate(rows))
    )


def sum_leaves(f: Callable[..., Tensor], first: Any, *others: Any) -> Tensor:
    """The sum of the scalars that `f` gives for the matching leaves of several trees. `f` sees each leaf flattened."""
    rows = _rows(first, *others)
    parts, rest = [], dict(enumerate(rows))
    for indices in _staged_groups(rows):
        columns, y = _stage_leaves(f, [rest.pop(i) for i in indices])
        parts += leave(Sum, [y], (columns,), [Like.of(y)])
    parts += [_flat(f, row) for row in rest.values()]
    return parts[0] if len(parts) == 1 else torch.stack(parts).sum()


def _rows(*trees: Any) -> list[tuple[Tensor, ...]]:
    rows: list[tuple[Tensor, ...]] = []
    tree.map(lambda *row: rows.append(row), *trees)
    with unobserved():
        if any(x.shape != row[0].shape for row in rows for x in row):
            raise PlaitError("The trees' matching leaves differ in shape.")
    return rows


def _flat(f: Callable[..., Tensor], row: tuple[Tensor, ...]) -> Tensor:
    return f(*(x.reshape(-1) for x in row))


def _staged_groups(rows: list[tuple[Tensor, ...]]) -> list[list[int]]:
    """The rows that can share one compiled body. PyTorch would compile again for a length of 0 or 1."""
    groups: dict[Any, list[int]] = {}
    with unobserved():
        for i, row in enumerate(rows if staging() else []):
            if row[0].numel() > 1:
                groups.setdefault(tuple((x.dtype, x.device) for x in row), []).append(i)
    return list(groups.values())


def _stage_leaves(f: Callable[..., Tensor], rows: list[tuple[Tensor, ...]]) -> tuple[list[list[Tensor]], Tensor]:
    y = f(*enter([Like(None, None, x.dtype, x.device) for x in rows[0]], ["leaf"] * len(rows[0])))
    return [list(column) for column in zip(*rows, strict=True)], y
