"""Nodes that own a sub-graph, and the few operations on FX graphs that the rest of the compiler is made of."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from plait.ops.library import Eager
from plait.torch_private import mutates


@dataclass(frozen=True, eq=False)
class Region(Eager):
    """The target of a node that runs a sub-graph in its own way: in a loop, say, or under autograd.

    `body` is a graph while passes work on it, and a function once lowered. The node's last argument lists the
    outer values that the body reads, which are the body's last inputs. The node's result is a list whose items
    are tensors or *columns*: lists of tensors, one for each trip of a loop.
    """

    body: Any

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError


def is_region(node: fx.Node) -> bool:
    return isinstance(node.target, Region)


def is_eager(node: fx.Node) -> bool:
    return isinstance(node.target, Eager)


def is_result(node: fx.Node) -> bool:
    """Whether `node` only picks an item out of the result of a region or a collective."""
    return node.target is operator.getitem and any(is_eager(n) or is_result(n) for n in node.all_input_nodes)


def results(node: fx.Node) -> dict[int, fx.Node]:
    """The nodes that pick items out of `node`'s value, by index."""
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}  # type: ignore[misc]


def pick(node: fx.Node, index: int, value: Any = None) -> fx.Node:
    """A new node for `node[index]`, right after `node`, whose fake value is `value`."""
    with node.graph.inserting_after(node):
        item = node.graph.call_function(operator.getitem, (node, index))
    item.meta["val"] = value
    return item


def inputs(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def outputs(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def add_input(graph: fx.Graph, like: fx.Node) -> fx.Node:
    node = graph.placeholder(like.meta.get("label", "result" if is_result(like) else like.name))
    node.target = node.name  # the name is unique, and the target is what generated code calls the argument
    node.meta["val"] = like.meta.get("val")
    return node


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    node = first.next
    while node is not last:
        yield node
        node = node.next


def ancestors(nodes: Iterable[fx.Node], among: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """`nodes` and all that they are computed from, as far as it is `among` those asked for, in the graph's order."""
    found, todo = set(), list(nodes)
    while todo:
        if (node := todo.pop()) not in found and among(node):
            found.add(node)
            todo += node.all_input_nodes
    return sorted(found)


def has_effect(node: fx.Node) -> bool:
    """Whether `node` writes to a tensor, so that no other may be moved past it."""
    if isinstance(node.target, Region):
        return any(map(has_effect, node.target.body.nodes))
    return node.op == "call_method" or mutates(node)


def prune(graph: fx.Graph) -> None:
    """Erase the nodes whose values are not used."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not has_effect(node):
            graph.erase_node(node)


def clone(graph: fx.Graph, body: Callable[[fx.Graph], Any] | None = None) -> fx.Graph:
    """A copy of `graph`, in which each sub-graph is replaced by `body` of it; by default, by its own copy."""
    copy = fx.Graph()
    copy.output(list(copy.graph_copy(graph, {})))  # type: ignore[arg-type]
    for node in copy.nodes:
        if isinstance(node.target, Region):
            node.target = replace(node.target, body=(body or clone)(node.target.body))
    return copy


def extract(
    nodes: Sequence[fx.Node], returned: Iterable[fx.Node], given: Sequence[fx.Node] = ()
) -> tuple[fx.Graph, list[fx.Node]]:
    """A graph that computes `returned` by way of `nodes`; and what else it reads, as inputs after `given`."""
    returned, known = list(returned), {*nodes, *given}
    read = [source for node in nodes for source in node.all_input_nodes] + returned
    captured = [source for source in dict.fromkeys(read) if source not in known]
    graph = fx.Graph()
    env = {node: add_input(graph, node) for node in [*given, *captured]}
    for node in nodes:
        env[node] = graph.node_copy(node, env.__getitem__)
    graph.output([env[node] for node in returned])
    return graph, captured
