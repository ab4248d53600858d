"""Merges collectives of one kind, so that they pay one latency."""

from dataclasses import fields, replace
from typing import Any

from torch import fx

from plait.fx import Program
from plait.fx.costs import nbytes
from plait.fx.graph import between, has_effect, is_region, results
from plait.passes.matching import insert
from plait.sharding.collectives import AllGather, AllReduce, ReduceScatter

SMALL_BYTES = 32 << 20  # two larger ones gain nothing by it, and would need their memory together


def merge_collectives(program: Program) -> Program:
    return program.rewrite("merge_collectives", _rule) if program.local else program


def _kind(node: Any) -> Any:
    if not isinstance(node.target, AllGather | AllReduce | ReduceScatter):
        return None
    options = [getattr(node.target, field.name) for field in fields(node.target) if field.name != "splits"]
    return type(node.target), options, node.args[0][0].meta["val"].dtype, node.args[1:], node.meta["learned"]


def _rule(second: Any) -> str | None:
    if (kind := _kind(second)) is None:
        return None
    first = second.prev
    while first.op != "root" and not is_region(first) and not has_effect(first):
        small = _kind(first) == kind and min(nbytes(first, 1), nbytes(second, 1)) <= SMALL_BYTES
        if small and (place := _place(first, second)):
            _merge(first, second, place)
            return f"two {second.target.__name__}s over {second.target.group.name} are one"
        first = first.prev
    return None


def _place(first: fx.Node, second: fx.Node) -> fx.Node | None:
    """One of the two, where all operands exist and no result has been needed yet."""
    if all(source < first for source in second.all_input_nodes):
        return first
    needed = {user for item in results(first).values() for user in item.users}
    return None if needed & {*between(first, second), second} else second


def _merge(first: Any, second: Any, place: fx.Node) -> None:
    target, count = first.target, len(first.args[0])
    if hasattr(target, "splits"):
        target = replace(target, splits=target.splits + second.target.splits)
    merged = insert(place, target, ([*first.args[0], *second.args[0]], *first.args[1:]))
    merged.meta.update(first.meta, val=first.meta["val"] + second.meta["val"])
    for old, offset in (second, count), (first, 0):
        for index, item in sorted(results(old).items(), reverse=True):
            item.args = merged, offset + index
            merged.append(item)
        old.graph.erase_node(old)
