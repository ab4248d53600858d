"""A traced program, and the way in which a pass changes one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx

from plait.fx.graph import Region, clone, prune
from plait.target import Target


class Note(NamedTuple):
    """One thing that a pass did."""

    source: str
    text: str


@dataclass(frozen=True)
class Program:
    graph: fx.Graph
    target: Target
    notes: tuple[Note, ...] = ()

    def nodes(self) -> Iterator[fx.Node]:
        """Every node, those of sub-graphs too."""
        return (node for graph in _graphs(self.graph) for node in graph.nodes)

    def rewrite(self, name: str, rule: Callable[[fx.Node], str | None]) -> "Program":
        """A copy, after `rule` has visited each call in order. A rule edits the graph and says what it did."""
        graph, notes = clone(self.graph), []
        for each in _graphs(graph):
            for node in each.nodes:
                if node.op == "call_function" and (text := rule(node)):
                    notes.append(Note(name, text))
            prune(each)
        return replace(self, graph=graph, notes=(*self.notes, *notes))

    def interpret(self) -> Callable[..., list[Any]]:
        """The program as a function of its flat inputs, uncompiled."""
        return _interpret(self.graph)


Pass = Callable[[Program], Program]


def _graphs(graph: fx.Graph) -> Iterator[fx.Graph]:
    """Innermost first."""
    for node in graph.nodes:
        if isinstance(node.target, Region):
            yield from _graphs(node.target.body)
    yield graph


def _interpret(graph: fx.Graph) -> Callable[..., list[Any]]:
    return fx.GraphModule({}, clone(graph, _interpret)).forward
