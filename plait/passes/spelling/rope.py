"""RoPE's spellings. Each rotates pairs (a, b) of the last axis: its two halves, or its even and odd places."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from plait.passes.matching import match, movable, shape, value
from plait.passes.spelling.views import (
    CASTS,
    CATS,
    COPIES,
    RESHAPES,
    aten,
    factors,
    is_last,
    is_tensor,
    reshaped,
    same,
    terms,
    uncast,
)

_SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default, aten.tensor_split.sections)


class Rope(NamedTuple):
    """The tables have an entry for each pair, or one for each place. A complex table is both `cos` and `sin`."""

    x: fx.Node
    cos: fx.Node
    sin: fx.Node
    interleaved: bool


def read(node: fx.Node, until: fx.Node) -> Rope | None:
    """What `node` rotates, and by which tables, for a reader at `until`."""
    if not shape(node)[-1].isdigit():
        return None
    dtype, size = value(until).dtype, int(shape(node)[-1])
    for spelling, width in ((_by_places, size), (_by_pairs, size // 2), (_as_complex, size // 2)):
        for rope in spelling(node, dtype, until):
            if shape(rope.x) == shape(node) and shape(rope.cos)[-1:] == shape(rope.sin)[-1:] == [str(width)]:
                return rope
    return None


def _by_places(node: fx.Node, dtype: torch.dtype, until: fx.Node) -> Iterator[Rope]:
    """`x * cos + join(-b, a) * sin`."""
    for straight, crossed in terms(node, dtype):
        for turned, sin in factors(crossed, dtype):
            first, a, interleaved = _join(uncast(turned, dtype))
            negated = match(first, aten.neg.default)
            whole = negated and _whole(a, negated[0], interleaved, dtype, until)
            for x, cos in factors(straight, dtype):
                if whole and same(uncast(x, dtype), whole, until):
                    yield Rope(whole, cos, sin, interleaved)


def _by_pairs(node: fx.Node, dtype: torch.dtype, until: fx.Node) -> Iterator[Rope]:
    """`join(a * cos - b * sin, b * cos + a * sin)`."""
    first, second, interleaved = _join(node)
    difference = match(uncast(first, dtype), aten.sub.Tensor)
    if not difference or difference[2] != 1:
        return
    seconds = [(p, q) for u, v in terms(second, dtype) for p in factors(u, dtype) for q in factors(v, dtype)]
    for a, cos in factors(difference[0], dtype):
        for b, sin in factors(difference[1], dtype):
            x = _whole(a, b, interleaved, dtype, until)
            if x and any(same(products, ((b, cos), (a, sin)), until) for products in seconds):
                yield Rope(x, cos, sin, interleaved)


def _as_complex(node: fx.Node, dtype: torch.dtype, until: fx.Node) -> Iterator[Rope]:
    """`view_as_real(view_as_complex(pairs) * table)`."""
    product = match(reshaped(node), aten.view_as_real.default)
    for numbers, table in factors(product and product[0], dtype):
        pairs = match(numbers, aten.view_as_complex.default)
        x = pairs and _unpair(pairs[0], dtype)
        if x and value(table).is_complex() and shape(product[0]) == shape(numbers):
            yield Rope(x, table, table, True)


def _join(node: Any) -> tuple[Any, Any, bool]:
    """The two tensors that are joined along the last axis, and whether they are interleaved; or Nones."""
    stacked = match(reshaped(node), aten.stack.default)
    args = stacked or match(node, *CATS)
    if args and len(args[0]) == 2 and is_last(args[1], reshaped(node) or node):
        a, b = args[0]
        if shape(a) == shape(b) and shape(a)[:-1] == shape(node)[:-1]:
            return a, b, bool(stacked)
    return None, None, False


def _whole(a: Any, b: Any, interleaved: bool, dtype: torch.dtype, until: fx.Node) -> fx.Node | None:
    """The tensor whose pairs are (a, b)."""
    x, y = (_side_of(uncast(part, dtype), side, interleaved, dtype) for side, part in enumerate((a, b)))
    return x if x and y and same(x, y, until) else None


def _side_of(part: Any, side: int, interleaved: bool, dtype: torch.dtype) -> fx.Node | None:
    if args := match(part, aten.slice.Tensor):
        x, dim, *bounds = args
        if not is_last(dim, x) or not shape(x)[-1].isdigit() or any(isinstance(n, fx.Node) for n in bounds):
            return None
        places = range(int(shape(x)[-1]))
        half = len(places) // 2
        wanted = places[side::2] if interleaved else places[side * half :][:half]
        return uncast(x, dtype) if places[slice(*bounds)] == wanted and len(places) == 2 * half else None
    if args := match(part, aten.select.int):
        chosen = interleaved and is_last(args[1], args[0]) and args[2] in (side, side - 2)
        return _unpair(args[0], dtype) if chosen else None
    if is_tensor(part) and part.target is operator.getitem and part.args[1] == side:
        if interleaved and (args := match(part.args[0], aten.unbind.int)) and is_last(args[1], args[0]):
            return _unpair(args[0], dtype)
        if not interleaved and (args := match(part.args[0], *_SPLITS)) and len(value(part.args[0])) == 2:
            halved = shape(args[0]) == [*shape(part)[:-1], str(2 * value(part).shape[-1])]
            return uncast(args[0], dtype) if halved else None
    return None


def _unpair(pairs: fx.Node, dtype: torch.dtype) -> fx.Node | None:
    """x [..., size], from x as [..., size / 2, 2]."""
    x = reshaped(uncast(pairs, dtype))
    return uncast(x, dtype) if x and shape(pairs)[-1] == "2" and shape(pairs)[:-2] == shape(x)[:-1] else None


def repeats(table: Any, interleaved: bool, until: fx.Node) -> bool:
    """Whether the graph proves that a table holds one value in both places of each pair."""
    if not is_tensor(table) or shape(table)[-1:] in ([], ["1"]):
        return True
    if not hasattr(table.target, "tags") or not movable([table.prev, until]):
        return False
    first, second, woven = _join(table)
    if first:
        return woven == interleaved and same(first, second, until)
    if args := match(table, aten.repeat_interleave.self_int):
        return interleaved and args[1] == 2 and is_last(args[2], table)
    if args := match(table, aten.repeat.default):
        return not interleaved and args[1][-1] == 2
    if torch.Tag.pointwise in table.target.tags and torch.Tag.nondeterministic_seeded not in table.target.tags:
        return all(repeats(operand, interleaved, until) for operand in table.all_input_nodes)
    return _keeps_rows(table) and repeats(table.args[0], interleaved, until)


def _keeps_rows(node: fx.Node) -> bool:
    """Whether each row along the last axis is a row of the first argument."""
    if args := match(node, aten.index.Tensor):
        indices = [value(index) for index in args[1] if index is not None]
        return len(args[1]) < value(args[0]).ndim and all(
            index.dtype in (torch.int32, torch.int64) for index in indices
        )
    if args := match(node, aten.slice.Tensor, aten.select.int, aten.index_select.default):
        return not is_last(args[1], args[0])
    args = match(node, *CASTS, *COPIES, *RESHAPES, aten.detach.default, aten.expand.default)
    return bool(args) and shape(args[0])[-1:] == shape(node)[-1:]
