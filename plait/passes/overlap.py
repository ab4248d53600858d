"""Starts collectives early and waits for them at their first use, so that computing hides them. It only reorders."""

import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from plait import ops
from plait.fx import Program
from plait.fx.graph import add_input, ancestors, extract, has_effect, inputs, is_region, pick, prune, results
from plait.fx.loops import Scan
from plait.fx.spread import Prefetch
from plait.ops import fused
from plait.passes.matching import insert
from plait.sharding.collectives import Collective, Start, Wait

aten = torch.ops.aten

IN_FLIGHT = 2  # each holds its buffers
_LIGHT = ops.rms_norm, ops.rotary, ops.rope, fused.norm_rope, ops.choose_experts, ops.expert_weights, ops.sort_slots


def overlap_collectives(program: Program) -> Program:
    if not program.local:
        return program
    return program.rewrite("overlap_collectives", _prefetch).rewrite_graphs("overlap_collectives", _schedule)


def _prefetch(loop: Any) -> str | None:
    """Move the gathers of a layer's weights out of its loop, to where they run one layer ahead."""
    if type(loop.target) is not Scan or has_effect(loop):
        return None
    body, (carry, columns, captured) = loop.target.body, loop.args
    given = dict(zip(inputs(body)[len(carry) :], columns, strict=False))

    def is_ahead(node: fx.Node) -> bool:
        steps = ancestors(node.all_input_nodes, lambda _: True)
        return getattr(node.target, "transient", False) and all(x in given or x.target is aten.to.dtype for x in steps)

    if not (gathers := [node for node in body.nodes if is_ahead(node)]):
        return None
    ahead, read = extract(ancestors(gathers, lambda node: node not in given), gathers)
    for node in ahead.nodes:
        node.target = Start(node.target) if isinstance(node.target, Collective) else node.target
    items: list[Any] = [results(gather).get(i) for gather in gathers for i in range(len(gather.args[0]))]
    made = insert(loop, Prefetch(ahead, loop.target.trips, len(items)), ([given[x] for x in read], []))
    for index, item in enumerate(items):
        if item is not None:
            with body.inserting_after(list(given)[-1]):
                source = add_input(body, item.args[0].args[0][item.args[1]])
            source.meta.update(item.meta, gathered=True)
            item.replace_all_uses_with(source)
            given[source] = pick(made, index)
    prune(body)
    for source in [source for source in given if not source.users]:
        del given[source]
        body.erase_node(source)
    loop.target, loop.args = replace(loop.target, body=body), (carry, list(given.values()), captured)
    return "a layer's weights are gathered during the layer before"


def _is_heavy(node: fx.Node) -> bool:
    ours = getattr(node.target, "namespace", None) == "plait" and node.target not in _LIGHT
    return ours or node.target in (aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default)


def _schedule(graph: fx.Graph) -> list[str]:
    """Nothing moves past a loop or a write. A collective is cut in two only if something heavy gets in between."""
    calls, notes = [node for node in graph.nodes if node.op == "call_function"], []
    for fixed, run in itertools.groupby(calls, lambda node: is_region(node) or has_effect(node)):
        nodes = list(run)
        if fixed or not any(map(_is_heavy, nodes)) or not any(isinstance(x.target, Collective) for x in nodes):
            continue
        order, end = _order(nodes), nodes[-1].next
        spans = {x: order[order.index(x) + 1 : order.index((x,))] for x in nodes if isinstance(x.target, Collective)}
        if hidden := [x for x, span in spans.items() if any(isinstance(y, fx.Node) and _is_heavy(y) for y in span)]:
            _reorder(order, hidden, end)
            notes += [f"{x.target.__name__} runs beside computing" for x in hidden]
    return notes


def _order(nodes: list[fx.Node]) -> list[Any]:
    """`nodes`, with `(collective,)` where each collective is waited for.

    It works towards the next collective that can start, and otherwise does all else that it can before it waits.
    """
    order: list[Any] = []
    todo, flying = dict.fromkeys(nodes), deque[fx.Node]()

    def take(chosen: Iterable[fx.Node]) -> None:
        for node in chosen:
            order.append(node)
            del todo[node]

    while todo or flying:
        blocked, ready = set(flying), []  # `blocked`: values that need a wait first
        for node in todo:
            free = not blocked.intersection(node.all_input_nodes)
            ready += [node] * free
            if not free or isinstance(node.target, Collective):
                blocked.add(node)
        startable = [node for node in ready if isinstance(node.target, Collective)]
        if startable and len(flying) < IN_FLIGHT:
            take(ancestors(startable[:1], todo.__contains__))
            flying.append(startable[0])
        elif flying:
            take(ancestors([node for node in ready if _is_heavy(node)], todo.__contains__))
            order.append((flying.popleft(),))
        else:
            take(list(todo))
    return order


def _reorder(order: list[Any], hidden: list[Any], end: fx.Node) -> None:
    for step in order:
        if isinstance(step, fx.Node):
            end.prepend(step)
        elif (node := step[0]) in hidden:
            wait = insert(end, Wait(), (node,))
            wait.meta.update(node.meta)
            node.replace_all_uses_with(wait, lambda user: user is not wait)  # noqa: B023 (used at once)
            node.target = Start(node.target)
