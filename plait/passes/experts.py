"""Shards a mixture of experts: each rank holds whole experts, and rows travel to them and back.

No expert's matmul is split, and a token's rows are added where it lives, so the bits are those of one device.
From `sort_slots` to `unpermute`, a value means something on its own rank only: its `meta["routed"]` says which
dispatch it belongs to.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from plait import ops, tree
from plait.passes.labels import is_elementwise
from plait.passes.placement import TOKENS, Placer, refusal, splits, whole
from plait.sharding import Split, layout
from plait.sharding.dispatch import AllToAll, PlanDispatch
from plait.sharding.splits import DATA, EXPERT, Splits
from plait.torch_private import arguments

aten = torch.ops.aten


def is_routed(node: fx.Node) -> bool:
    return node.target is ops.sort_slots or any(map(_dispatch, node.all_input_nodes))


def route(placer: Placer, node: Any) -> fx.Node:
    if node.target in _STEPS:
        return _STEPS[node.target](placer, node, *arguments(node))
    sources = [x for x in node.all_input_nodes if isinstance(whole(x), Tensor)]
    along = node.target is aten.chunk.default and arguments(node)[2] in (1, -1)
    if not (is_elementwise(node) or along) or len({_dispatch(x) for x in sources}) > 1 or whole(sources[0]).ndim != 2:
        raise refusal(
            node, "an expert's rows may only go through grouped_linear, and through elementwise ops together."
        )
    return _rows(node, sources[0])


def _dispatch(node: Any) -> Any:
    """The `sort_slots` node from which `node` derives, if any."""
    return _dispatch(node.args[0]) if node.target is operator.getitem else node.meta.get("routed")


def _rows(node: fx.Node, like: fx.Node) -> fx.Node:
    """Type `node` as if a rank received as many rows as it sends."""
    sort = _dispatch(like)
    count = sort.args[0].meta["val"].numel()
    node.meta.update(
        whole=whole(node), routed=sort, val=tree.map(lambda x: x.new_empty(count, x.shape[1]), whole(node))
    )
    return node


def _tokens(placer: Placer) -> Splits:
    """Ranks that share experts, and have the same tokens, each dispatch some of them."""
    axes = tuple(axis for axis in EXPERT if placer.mesh.sizes[axis] > 1 and not (placer.shared and axis in DATA))
    return (TOKENS,) * (placer.mesh.cp > 1) + (Split(axes, 0, dealt=True),) * bool(axes)


def _held(placer: Placer, sort: Any) -> Splits:
    """Which experts each rank holds."""
    held = layout(placer.mesh, (sort.args[1],), ("experts",), stored=False).splits
    if any(start == stop for split in held for start, stop in split.parts or ()):
        raise refusal(sort, f"{sort.args[1]} experts are fewer than the ranks of ep × tp.")
    return held


def _sort(placer: Placer, node: fx.Node, experts: fx.Node, count: int) -> fx.Node:
    node.args, node.kwargs = (placer.move(experts, _tokens(placer)), count), {}
    node.meta["routed"] = node
    return node


def _permute(placer: Placer, node: fx.Node, x: fx.Node, places: fx.Node) -> fx.Node:
    sort = _dispatch(places)
    if _dispatch(x) or "home" in sort.meta:
        raise refusal(node, "the places of one sort_slots can send only one tensor of tokens to the experts.")
    sort.meta["home"] = [split for split in _tokens(placer) if split in (*splits(x), TOKENS)]
    rows = _rows(placer.call(ops.permute, (placer.move(x, _tokens(placer)), places), whole(node)), places)
    if not (held := _held(placer, sort)):
        return rows
    group, counts = placer.mesh.group(*EXPERT), placer.call(operator.getitem, (sort, 1), whole(sort)[1])
    planned = placer.call(PlanDispatch(group, held[0].parts or ()), (counts,))
    sort.meta["plan"] = placer.call(operator.getitem, (planned, 0))
    sort.meta["counts"] = placer.call(operator.getitem, (planned, 1), whole(sort)[1], held)
    return _send(placer, rows, sort, outward=True)


def _send(placer: Placer, rows: fx.Node, sort: fx.Node, outward: bool) -> fx.Node:
    exchange = AllToAll(placer.mesh.group(*EXPERT), outward)
    (moved,) = placer.collective(exchange, [rows], [(whole(rows), ())], sort.meta["plan"])
    collective: Any = moved.args[0]
    collective.meta.update(routed=sort, val=[rows.meta["val"]])
    return _rows(moved, rows)


def _grouped(placer: Placer, node: fx.Node, x: fx.Node, weight: fx.Node, counts: fx.Node) -> fx.Node:
    if (sort := _dispatch(x)) is not _dispatch(counts):
        raise refusal(node, "its rows and its counts come from different calls of sort_slots.")
    node.args, node.kwargs = (x, placer.move(weight, _held(placer, sort)), sort.meta.get("counts", counts)), {}
    return _rows(node, x)


def _unpermute(placer: Placer, node: fx.Node, rows: fx.Node, places: fx.Node, weights: fx.Node) -> fx.Node:
    if (sort := _dispatch(rows)) is not _dispatch(places):
        raise refusal(node, "its rows and its places come from different calls of sort_slots.")
    weights = placer.move(weights, _tokens(placer))
    rows = _send(placer, rows, sort, outward=False) if "plan" in sort.meta else rows
    return placer.move(
        placer.call(ops.unpermute, (rows, places, weights), whole(node), _tokens(placer)), sort.meta["home"]
    )


_STEPS: dict[Any, Any] = {
    ops.sort_slots: _sort,
    ops.permute: _permute,
    ops.grouped_linear: _grouped,
    ops.unpermute: _unpermute,
}
