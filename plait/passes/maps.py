"""Fuses loops over a tree's leaves, so that a whole optimizer reads and writes each parameter once."""

from dataclasses import replace
from typing import Any

from torch import fx

from plait.fx import Program
from plait.fx.graph import add_input, between, has_effect, inputs, is_result, outputs, pick, prune, results
from plait.fx.loops import Map, Sum
from plait.passes.matching import insert


def fuse_maps(program: Program) -> Program:
    return program.rewrite("fuse_maps", _share_sum).rewrite("fuse_maps", _merge).rewrite("fuse_maps", _trim)


def _share_sum(node: fx.Node) -> str | None:
    """The gradient's norm is wanted for clipping, for the metrics and for the finite check."""
    if not isinstance(node.target, Sum) or has_effect(node):
        return None
    earlier = node.prev
    while earlier.op != "root" and not has_effect(earlier):
        if (
            isinstance(earlier.target, Sum)
            and earlier.args == node.args
            and _same(earlier.target.body, node.target.body)
        ):
            for item in results(node).values():
                item.replace_all_uses_with(results(earlier)[0])
                node.graph.erase_node(item)
            node.graph.erase_node(node)
            return "a repeated sum is computed once"
        earlier = earlier.prev
    return None


def _same(a: fx.Graph, b: fx.Graph) -> bool:
    def spelled(graph: fx.Graph) -> list[Any]:
        position = {node: [i] for i, node in enumerate(graph.nodes)}
        calls = [node for node in graph.nodes if node.op != "placeholder"]
        return [(node.target, repr(fx.map_arg((node.args, node.kwargs), position.__getitem__))) for node in calls]

    return spelled(a) == spelled(b)


def _merge(first: fx.Node) -> str | None:
    """Put `first` off until the next map over the same shapes, and run both bodies in that one loop."""
    if not isinstance(first.target, Map) or has_effect(first):
        return None
    made = results(first)
    produced = {*made.values(), *(item for column in made.values() for item in results(column).values())}
    for second in between(first, first.graph.output_node()):
        if has_effect(second):
            return None
        reads = produced.intersection(second.all_input_nodes)
        if isinstance(second.target, Map) and second.target.shapes == first.target.shapes:
            if not reads <= set(made.values()):
                return None
            _join(first, second)
            return "two maps share one loop"
        if reads and not is_result(second):
            return None
    return None


def _join(first: Any, second: Any) -> None:
    made = results(first)
    columns: list[Any] = []
    for column in [*first.args[1], *second.args[1]]:
        if column not in columns and column not in made.values():
            columns.append(column)
    captured = list(dict.fromkeys([*first.args[2], *second.args[2]]))

    body = fx.Graph()
    operands = [*columns, *captured]
    examples = [
        (operand, source)
        for loop in (first, second)
        for operand, source in zip(_operands(loop), inputs(loop.target.body), strict=True)
    ]
    values = [add_input(body, next(source for other, source in examples if other == operand)) for operand in operands]
    returned: list[fx.Node] = []
    for loop in (first, second):
        env = {
            source: values[operands.index(operand)]
            for operand, source in zip(_operands(loop), inputs(loop.target.body), strict=True)
        }
        returned += body.graph_copy(loop.target.body, env)  # type: ignore[arg-type]
        if loop is first:
            operands, values = [*operands, *made.values()], [*values, *(returned[j] for j in made)]
    body.output(returned)

    joined = insert(second, replace(second.target, body=body), ([], columns, captured))
    for loop, offset in ((first, 0), (second, len(outputs(first.target.body)))):
        for j, old in results(loop).items():
            column = pick(joined, offset + j)
            old.replace_all_uses_with(column)
            for item in results(column).values():
                column.append(item)
            old.graph.erase_node(old)
    for loop in (second, first):
        loop.graph.erase_node(loop)


def _operands(loop: Any) -> list[Any]:
    return [*loop.args[1], *loop.args[2]]


def _trim(node: fx.Node) -> None:
    """Drop the columns that only the fused loop itself read."""
    if isinstance(node.target, Map):
        body, used = node.target.body, sorted(results(node).items())
        body.output_node().args = ([outputs(body)[j] for j, _ in used],)
        for j, (_, column) in enumerate(used):
            column.args = node, j
        prune(body)
