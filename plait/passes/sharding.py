"""Turns a program for one device into this rank's part of it, by following the arguments' layouts through the graph."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor, fx

from plait.fx import Program
from plait.fx.gradient import Gradient
from plait.fx.graph import add_input, clone, has_effect, inputs, outputs, prune, results
from plait.fx.loops import Map, Scan, Sum
from plait.fx.program import Note
from plait.fx.spread import MeshGradient
from plait.fx.trace import SIZE
from plait.passes.labels import is_elementwise
from plait.passes.partition import ATTENTIONS, partition
from plait.passes.placement import Placer, refusal, splits, whole
from plait.sharding import Group
from plait.sharding.collectives import AllReduce
from plait.sharding.splits import DATA, Splits, replicas
from plait.torch_private import arguments, on_symbols

aten = torch.ops.aten


class _Kind(NamedTuple):
    like: Any
    how: Splits


def shard(program: Program) -> Program:
    if program.mesh.size == 1:
        return program
    graph, notes = clone(program.graph), list[str]()
    tokens = frozenset(str(whole(node).shape[0]) for node in program.nodes() if node.target in ATTENTIONS)
    placer = Placer(graph, program.mesh, tokens, notes.append)
    given = [*program.given, *[()] * (len(inputs(graph)) - len(program.given))]
    with on_symbols():
        returned = _run(placer, given, program.returned)
    return replace(
        program,
        graph=graph,
        notes=(*program.notes, *(Note("shard", text) for text in notes)),
        returned={i: kind.how for i, kind in enumerate(returned)},
        local=True,
    )


def _run(placer: Placer, given: Sequence[Splits], wanted: dict[int, Splits]) -> list[_Kind]:
    """Partition a graph whose inputs are spread as `given`. An output that is not `wanted` some way is only undealt."""
    graph = placer.graph
    for node, how in zip(inputs(graph), given, strict=True):
        if how:
            placer.settle(node, how)
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        placer.at = node
        if (new := _visit(placer, node)) is not node:
            for user in list(node.users):
                user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: new if x is node else x)  # noqa: B023 (used at once)
    end = placer.at = graph.output_node()
    end.args = (
        [
            placer.move(x, wanted.get(i, [s for s in splits(x) if not s.dealt])) if isinstance(x, fx.Node) else x
            for i, x in enumerate(outputs(graph))
        ],
    )
    prune(graph)
    return [_kind(x) if isinstance(x, fx.Node) else _Kind(x, ()) for x in outputs(graph)]


def _visit(placer: Placer, node: Any) -> Any:
    if type(node.target) in _REGIONS:
        return _REGIONS[type(node.target)](placer, node, *node.args)
    if node.target is operator.getitem:
        return _item(placer, node, *node.args)
    if node.target is SIZE:
        return placer.size(whole(node.args[0]).shape[node.args[1]]) if splits(node.args[0]) else node
    if isinstance(whole(node), SymInt | int):
        return node
    if _is_random(node):
        raise refusal(node, "each rank would draw other random numbers. Pass them in as an argument.")
    return _write(placer, node) if has_effect(node) else partition(placer, node)


def _is_random(node: Any) -> bool:
    if node.target is aten.scaled_dot_product_attention.default:
        return arguments(node)[4] > 0
    if node.target is aten.dropout.default:
        return arguments(node)[1] > 0 and arguments(node)[2]
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _write(placer: Placer, node: Any) -> fx.Node:
    """An op in place has to find its tensor as it lies, and no copy of it may stand in for it later."""
    base, how = node.args[0], splits(node.args[0])
    while base.all_input_nodes and base not in placer.moved.values() and (has_effect(base) or _is_view(base)):
        base = base.all_input_nodes[0]
    copies = [*placer.moved.values(), *(source for source, _ in placer.moved if _is_view(source))]
    target = node.args[0]
    if partition(placer, node) is not node or node.args[0] is not target or splits(node) != how or base in copies:
        raise refusal(
            node, "it writes in place to a tensor that is spread differently. Use the op that makes a new one."
        )
    placer.moved.clear()
    return node


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False)


def _kind(node: fx.Node) -> _Kind:
    return _Kind(whole(node), splits(node))


def _item(placer: Placer, node: fx.Node, parent: fx.Node, index: int) -> fx.Node:
    """A region's `meta["items"]` has a kind for each result, and a list of them for each column."""
    kind = parent.meta["items"][index] if "items" in parent.meta else _Kind(whole(node), splits(parent))
    if isinstance(kind, list):
        node.meta["items"] = kind
    elif kind.how:
        placer.settle(node, kind.how, kind.like)
    return node


def _items(placer: Placer, column: Any) -> list[fx.Node]:
    if isinstance(column, list):
        return column
    known = {i: item for i, item in results(column).items() if item < placer.at}
    return [
        known.get(i) or placer.call(operator.getitem, (column, i), *kind) for i, kind in enumerate(column.meta["items"])
    ]


def _moved(placer: Placer, column: Any, wanted: Sequence[Splits]) -> Any:
    items = _items(placer, column)
    moved = [placer.move(item, how) for item, how in zip(items, wanted, strict=True)]
    return column if moved == items else moved


def _body(
    placer: Placer, node: Any, given: list[Splits], wanted: dict[int, Splits], shared: bool = False
) -> list[_Kind]:
    """Partition a region's body. `given` is for the inputs before the captured ones."""
    body = node.target.body

    def capture(symbol: Any) -> fx.Node:
        node.args = *node.args[:-1], [*node.args[-1], outer := placer.symbol(symbol)]
        with body.inserting_after(inputs(body)[-1]):
            return add_input(body, outer)

    inner = Placer(body, placer.mesh, placer.tokens, placer.note, shared or placer.shared, capture)
    return _run(inner, [*given, *map(splits, node.args[-1])], wanted)


def _scan(placer: Placer, node: Any, carry: list[fx.Node], columns: list[Any], captured: list[fx.Node]) -> fx.Node:
    """The carry keeps the spread with which it enters."""
    carry = [placer.move(x, [split for split in splits(x) if not split.stored]) for x in carry]
    spreads = [{splits(item) for item in _items(placer, column)} for column in columns]
    common = [next(iter(each)) if len(each) == 1 else () for each in spreads]
    columns = [_moved(placer, column, [how] * node.target.trips) for column, how in zip(columns, common, strict=True)]
    node.args = carry, columns, captured
    kinds = _body(placer, node, [*map(splits, carry), *common], dict(enumerate(map(splits, carry))))
    node.meta["items"] = [*kinds[: len(carry)], *([kind] * node.target.trips for kind in kinds[len(carry) :])]
    return node


def _leaves(placer: Placer, node: Any, columns: list[Any], separable: bool) -> tuple[list[Any], list[Splits]]:
    """Spread each row of leaves alike, and gather what the body closes over. The body itself needs no change."""
    rows = zip(*(_items(placer, column) for column in columns), strict=True)
    widest = [max(map(splits, row), key=len) if separable else () for row in rows]
    wanted = [tuple(s for s in how if not s.dealt and not (s.stored and placer.shared)) for how in widest]
    node.args = *node.args[:-1], [placer.move(x) for x in node.args[-1]]
    return [_moved(placer, column, wanted) for column in columns], wanted


def _map(placer: Placer, node: Any, carry: list[Any], columns: list[Any], captured: list[fx.Node]) -> fx.Node:
    columns, wanted = _leaves(placer, node, columns, True)
    node.args, firsts = (carry, columns, node.args[-1]), _items(placer, columns[0])
    node.meta["items"] = [
        [_Kind(_cast(whole(x), whole(y).dtype), how) for x, how in zip(firsts, wanted, strict=True)]
        for y in outputs(node.target.body)
    ]
    return node


def _cast(like: Tensor, dtype: torch.dtype) -> Tensor:
    return like if like.dtype == dtype else like.to(dtype)


def _sum(placer: Placer, node: Any, columns: list[Any], captured: list[fx.Node]) -> fx.Node:
    """If the body is a plain sum of elements, each part of a leaf is summed by the first rank that holds it."""
    *steps, last = [
        each for each in node.target.body.nodes if each.op == "call_function" and each.target is not SIZE
    ] or [node]
    separable = last.target is aten.sum.default and all(map(is_elementwise, steps))
    columns, wanted = _leaves(placer, node, columns, separable)
    node.args = columns, node.args[-1]
    if not any(wanted):
        return node
    mesh, rows = placer.mesh, list(zip(*(_items(placer, column) for column in columns), strict=True))
    group = mesh.group(*(axis for axis in mesh.sizes if not (placer.shared and axis in DATA)))
    first = [min(set(replicas(mesh, how, mesh.rank).ranks) & set(group.ranks)) == mesh.rank for how in wanted]
    own = [row for row, counted in zip(rows, first, strict=True) if counted]
    own = own or [tuple(placer.compute(aten.slice.Tensor, x, 0, 0, 0) for x in rows[0])]
    part = placer.call(node.target, ([list(column) for column in zip(*own, strict=True)], node.args[-1]))
    for old in results(node).values():
        total = placer.total(placer.call(operator.getitem, (part, 0), whole(old)), group, whole(old), ())
        old.replace_all_uses_with(total)
    return node


def _gradient(placer: Placer, node: Any, given: Any, parts: list[fx.Node], captured: list[fx.Node]) -> fx.Node:
    """Each gradient is summed over the ranks that hold the same part of its input, once all micro-batches are done."""
    mesh, region, kinds = placer.mesh, node.target, [_kind(x) for x in _items(placer, given)]
    sharers = mesh.group(*(DATA if parts else ()))
    seeds = mesh.group(*(axis for axis in mesh.sizes if not (parts and axis in DATA))).index == 0
    batch = len(inputs(region.body)) - len(kinds) - len(captured)
    whole_results = dict.fromkeys(range(len(region.results)), ())
    values = _body(placer, node, [kind.how for kind in kinds] + [()] * batch, whole_results, sharers.size > 1)  # type: ignore[arg-type]
    node.target = MeshGradient(region.body, region.merge, region.results, sharers, seeds)
    node.meta["items"] = [*values, kinds]
    if (old := results(node).get(len(values))) is None:
        return node

    placer.at = node.next
    column = placer.call(operator.getitem, (node, len(values)))
    column.meta["items"] = kinds
    grads = _items(placer, column)
    buckets: dict[tuple[Group, torch.dtype], list[int]] = {}
    for i, kind in enumerate(kinds):
        buckets.setdefault((replicas(mesh, kind.how, mesh.rank), kind.like.dtype), []).append(i)
    for (group, _), indices in buckets.items():
        if group.size > 1:
            summed = placer.collective(AllReduce(group), [grads[i] for i in indices], [kinds[i] for i in indices])
            for i, grad in zip(indices, summed, strict=True):
                grads[i] = grad
    for i, item in results(old).items():
        item.replace_all_uses_with(grads[i])
    for user in [user for user in old.users if user.target is not operator.getitem]:
        user.args = fx.map_arg(user.args, lambda x: grads if x is old else x)
    return node


_REGIONS: dict[type, Any] = {Scan: _scan, Map: _map, Sum: _sum, Gradient: _gradient}
