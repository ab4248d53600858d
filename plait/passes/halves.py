"""Runs two half-batches through the layers in step, so that one can compute while the other's rows travel.

Each half is traced on its own, and gives a loop over the same weights. This pass only puts the two bodies into one
loop. `overlap_collectives` then interleaves them.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from plait import ops
from plait.fx import Program
from plait.fx.graph import add_input, ancestors, between, has_effect, inputs, outputs, results
from plait.fx.loops import Scan
from plait.passes.matching import insert, learned
from plait.sharding.splits import EXPERT


def pair_halves(program: Program) -> Program:
    return program.rewrite("pair_halves", _rule) if program.mesh.group(*EXPERT).size > 1 else program


def _dispatches(loop: Any) -> bool:
    """Whether it is a loop with one mixture of experts, and so one that has no partner yet."""
    return type(loop.target) is Scan and sum(x.target is ops.permute for x in loop.target.body.nodes) == 1


def _rule(second: Any) -> str | None:
    for first in second.graph.nodes if _dispatches(second) else ():
        if first is second:
            break
        alike = _dispatches(first) and (first.target.trips, learned(first)) == (second.target.trips, learned(second))
        if alike and any(column in first.args[1] for column in second.args[1]) and _bring_together(first, second):
            _merge(first, second)
            return "two loops over the same experts are one"
    return None


def _passed_on(first: fx.Node, column: Any) -> int | None:
    """Which of `first`'s results `column` is, as a KV cache is that the second half takes over from the first."""
    for index, made in results(first).items():
        if column is made or column == [item for _, item in sorted(results(made).items())]:
            return index
    return None


def _bring_together(first: fx.Node, second: Any) -> bool:
    """Compute what the second loop starts from before the first loop, unless it depends on that."""
    carry, columns, captured = second.args
    needed: list[fx.Node] = []
    fx.map_arg((carry, [x for x in columns if _passed_on(first, x) is None], captured), needed.append)
    moved = ancestors(needed, lambda node: node >= first)
    if first in moved or any(map(has_effect, [first, *between(first, second), second])):
        return False
    for node in moved:
        first.prepend(node)
    return True


def _merge(first: Any, second: Any) -> None:
    body, loops = fx.Graph(), (first, second)
    operands: tuple[list[Any], ...] = [], [], []  # the carry, the columns, and what is captured
    env: dict[fx.Node, fx.Node] = {}
    for kind, outer in enumerate(operands):
        inner: list[fx.Node] = []
        for loop in loops:
            sources = inputs(loop.target.body)[sum(map(len, loop.args[:kind])) :]
            for source, given in zip(sources, loop.args[kind], strict=False):
                if kind == 1 and _passed_on(first, given) is not None:
                    continue
                if kind == 0 or given not in outer:
                    outer.append(given)
                    inner.append(add_input(body, source))
                    inner[-1].meta.update(source.meta)
                env[source] = inner[-1 if kind == 0 else outer.index(given)]

    casts: dict[Any, fx.Node] = {}  # both halves read one copy of a weight
    for loop in loops:
        for source, given in zip(inputs(loop.target.body)[len(loop.args[0]) :], loop.args[1], strict=False):
            if source not in env:
                env[source] = env[outputs(first.target.body)[_passed_on(first, given)]]  # type: ignore[index]
        for node in [node for node in loop.target.body.nodes if node.op == "call_function"]:
            new = env[node] = body.node_copy(node, env.__getitem__)
            if node.target is torch.ops.aten.to.dtype:
                env[node] = casts.setdefault((new.args, str(new.kwargs)), new)

    every = [(loop, i) for loop in loops for i in range(len(outputs(loop.target.body)))]
    every.sort(key=lambda each: each[1] >= len(each[0].args[0]))  # the carries come first
    body.output([env[outputs(loop.target.body)[i]] for loop, i in every])
    merged = insert(first, replace(first.target, body=body), operands)
    merged.meta["learned"] = learned(first)
    for loop in reversed(loops):
        for index, item in results(loop).items():
            item.args = merged, every.index((loop, index))
        loop.graph.erase_node(loop)
