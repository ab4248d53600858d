"""A traced program, and the way in which a pass changes one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import fx

from plait.fx.graph import Region, clone, prune
from plait.sharding import Mesh
from plait.sharding.splits import Splits
from plait.target import Target


class Note(NamedTuple):
    """One thing that a pass did."""

    source: str
    text: str


@dataclass(frozen=True)
class Program:
    """A graph for one device; or, once it is `local`, for this rank of the mesh."""

    graph: fx.Graph
    target: Target
    notes: tuple[Note, ...] = ()
    mesh: Mesh = field(default_factory=Mesh)
    given: tuple[Splits, ...] = ()  # how the first inputs are spread
    returned: dict[int, Splits] = field(default_factory=dict)  # and the outputs: until it is local, the donated ones
    local: bool = False

    def nodes(self) -> Iterator[fx.Node]:
        """Every node, those of sub-graphs too."""
        return (node for graph in _graphs(self.graph) for node in graph.nodes)

    def rewrite(self, name: str, rule: Callable[[fx.Node], str | None]) -> "Program":
        """A copy, after `rule` has visited each call in order. A rule edits the graph and says what it did."""

        def visit(graph: fx.Graph) -> list[str]:
            return [text for node in graph.nodes if node.op == "call_function" and (text := rule(node))]

        return self.rewrite_graphs(name, visit)

    def rewrite_graphs(self, name: str, rule: Callable[[fx.Graph], list[str]]) -> "Program":
        """As `rewrite`, for a rule that takes a whole graph. The innermost come first."""
        graph, notes = clone(self.graph), []
        for each in _graphs(graph):
            notes += [Note(name, text) for text in rule(each)]
            prune(each)
        return replace(self, graph=graph, notes=(*self.notes, *notes))

    def interpret(self) -> Callable[..., list[Any]]:
        """The program as a function of its flat inputs, uncompiled."""
        return interpret(self.graph)


Pass = Callable[[Program], Program]


def _graphs(graph: fx.Graph) -> Iterator[fx.Graph]:
    """Innermost first."""
    for node in graph.nodes:
        if isinstance(node.target, Region):
            yield from _graphs(node.target.body)
    yield graph


def interpret(graph: fx.Graph) -> Callable[..., list[Any]]:
    return fx.GraphModule({}, clone(graph, interpret)).forward
