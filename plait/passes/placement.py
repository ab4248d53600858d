"""Keeps track of how a graph's values are spread, and inserts the nodes that spread one differently.

A node's `meta["splits"]` says how, `meta["whole"]` is its value on one device, and `meta["val"]` is this rank's part.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import SymInt, Tensor, fx

from plait.errors import PlaitError
from plait.fx.graph import inputs
from plait.fx.trace import SIZE
from plait.sharding import Group, Mesh, Split
from plait.sharding.collectives import AllGather, AllReduce, Collective, Deal, ReduceScatter
from plait.sharding.splits import Splits, local_shape
from plait.torch_private import evaluate, expression

aten = torch.ops.aten
TOKENS = Split(("cp",), 0, dealt=True)


def whole(node: fx.Node) -> Any:
    return node.meta.get("whole", node.meta.get("val"))


def splits(node: fx.Node) -> Splits:
    return node.meta.get("splits", ())


def ordered(each: Sequence[Split]) -> Splits:
    """In the order in which they cut: fixed parts, then rows dealt over `cp`, over `tp`, and last for storage."""
    return tuple(sorted(each, key=lambda split: (split.stored, split.dealt, split.axes, split.dim)))


def has_copies(split: Split) -> bool:
    filled = [part for part in split.parts or () if part[0] < part[1]]
    return len(set(filled)) < len(filled)


def refusal(node: fx.Node, problem: str) -> PlaitError:
    return PlaitError(f"Cannot shard {node.target}, at {node.meta.get('source', 'an unknown line')}: {problem}")


@dataclass
class Placer:
    """Edits one graph. New nodes go before `at`, and take its source line."""

    graph: fx.Graph
    mesh: Mesh
    tokens: frozenset[str]  # the sizes of the axis that context parallelism deals out
    note: Callable[[str], None]
    shared: bool = False  # do the ranks work on different micro-batches here?
    capture: Callable[[Any], fx.Node] | None = None  # brings a symbol in from the enclosing graph
    at: Any = None
    moved: dict[Any, fx.Node] = field(default_factory=dict)
    _symbols: dict[Any, fx.Node] = field(default_factory=dict)

    def settle(self, node: fx.Node, how: Sequence[Split], like: Any = None) -> fx.Node:
        """Record that `node`'s value, which would be `like` on one device, is spread as `how` says."""
        like, how = whole(node) if like is None else like, ordered(how)

        def part(x: Tensor) -> Tensor:
            return x.new_empty(local_shape(x.shape, how, self.mesh)) if how else x

        node.meta.update(
            whole=like, splits=how, val=[*map(part, like)] if isinstance(like, list | tuple) else part(like)
        )
        return node

    def call(self, target: Any, args: Sequence[Any], like: Any = None, how: Sequence[Split] = ()) -> fx.Node:
        with self.graph.inserting_before(self.at):
            node = self.graph.call_function(target, tuple(args))
        node.meta["learned"] = any(source.meta.get("learned") for source in node.all_input_nodes)
        node.meta.update({key: self.at.meta[key] for key in self.at.meta.keys() & {"source"}})
        return node if like is None else self.settle(node, how, like)

    def compute(self, op: Any, *args: Any) -> fx.Node:
        """A node of this rank's own, whose type follows from running `op` on fake tensors."""
        return self.call(op, args, op(*fx.map_arg(args, lambda node: node.meta["val"])))

    def collective(
        self, what: Collective, xs: list[fx.Node], results: Sequence[tuple[Tensor, Splits]], length: Any = None
    ) -> list[fx.Node]:
        node = self.call(what, (xs,) if length is None else (xs, length))
        items = [self.call(operator.getitem, (node, i), *result) for i, result in enumerate(results)]
        node.meta["val"] = [item.meta["val"] for item in items]
        self.note(f"{what.__name__} over {what.group.name}")
        return items

    def move(self, node: fx.Node, wanted: Sequence[Split] = (), kept: bool = False) -> fx.Node:
        """`node`'s value, spread as `wanted`. The backward pass gathers stored weights again, unless `kept`."""
        wanted = ordered(wanted)

        def upto(each: Splits, split: Split) -> list[Split]:
            return [other for other in each[: each.index(split) + 1] if other.dim == split.dim]

        for split in reversed(had := splits(node)):
            if split not in wanted or upto(had, split) != upto(wanted, split):
                node = self._once(self._gather, node, split, kept)
        for split in wanted:
            if split not in splits(node):
                node = self._once(self._take, node, split)
        return node

    def total(self, node: fx.Node, group: Group, like: Tensor, how: Splits, terms: int = 1) -> fx.Node:
        """The sum of `node` over `group`. Where `scatter_norms` has asked for it, each rank gets some of the rows."""
        options: Any = {"dtype": like.dtype, "terms": terms}
        rows = Split(("tp",), 0, dealt=True)
        if self.at.meta.get("scatter") and group == self.mesh.group("tp") and all(s.dealt or s.dim for s in how):
            length = self.size(local_shape(like.shape, how, self.mesh)[0])
            return self.collective(ReduceScatter(group, (rows,), **options), [node], [(like, (*how, rows))], length)[0]
        return self.collective(AllReduce(group, **options), [node], [(like, how)])[0]

    def size(self, size: int | SymInt) -> Any:
        """`size` as an argument of a node."""
        if isinstance(size, int) or not (expr := expression(size)).free_symbols:
            return int(size)
        symbols = {symbol: self.symbol(symbol) for symbol in expr.free_symbols}
        if expr not in self._symbols:
            before, tracer = self.at.prev, fx.proxy.GraphAppendingTracer(self.graph)
            with self.graph.inserting_before(self.at):
                node = evaluate(expr, {s: fx.Proxy(n, tracer) for s, n in symbols.items()}).node
            while (before := before.next) is not self.at:
                before.meta["free"] = True
            self._symbols[expr], node.meta["val"] = node, size
        return self._symbols[expr]

    def symbol(self, symbol: Any) -> fx.Node:
        if symbol not in self._symbols:
            self._symbols[symbol] = self._read(symbol) or self.capture(symbol)  # type: ignore[misc]
        return self._symbols[symbol]

    def _read(self, symbol: Any) -> fx.Node | None:
        for node in (given := inputs(self.graph)):
            value = node.meta.get("val")
            if isinstance(value, SymInt) and expression(value) == symbol:
                return node
            for dim, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
                if isinstance(size, SymInt) and expression(size) == symbol:
                    with self.graph.inserting_after(given[-1]):
                        length = self.graph.call_function(SIZE, (node, dim))
                    length.meta["val"] = size
                    return length
        return None

    def _once(self, step: Callable[..., fx.Node], node: fx.Node, split: Split, *options: Any) -> fx.Node:
        if (node, split) not in self.moved:
            self.moved[node, split] = step(node, split, *options)
        return self.moved[node, split]

    def _gather(self, node: fx.Node, split: Split, kept: bool) -> fx.Node:
        group, rest = self.mesh.group(*split.axes), tuple(other for other in splits(node) if other != split)
        size = local_shape(whole(node).shape, rest, self.mesh)[split.dim]
        exact = split if split.dealt else replace(split, parts=split.ranges(size, group.size))
        gather = AllGather(group, (exact,), transient=split.stored and not kept)
        return self.collective(gather, [node], [(whole(node), rest)], self.size(size) if split.dealt else None)[0]

    def _take(self, node: fx.Node, split: Split) -> fx.Node:
        group, result = self.mesh.group(*split.axes), (whole(node), (*splits(node), split))
        if split.dealt:
            return self.call(operator.getitem, (self.call(Deal(group, split), (node,)), 0), *result)
        start, stop = split.ranges(node.meta["val"].shape[split.dim], group.size)[group.index]
        return self.call(aten.narrow.default, (node, split.dim, start, stop - start), *result)
