"""Traces a region's body in line, between two markers, and cuts it out afterwards. So a body may be any closure."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from plait import tree
from plait.errors import PlaitError
from plait.fx.graph import Region, between, extract, pick, results
from plait.fx.source import user_line
from plait.torch_private import Recording, transforms_active, unobserved


class Like(NamedTuple):
    """The type of a tensor. No `shape` means a vector of any length."""

    shape: tuple[Any, ...] | None
    stride: tuple[Any, ...] | None
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "Like":
        with unobserved():
            return Like(tuple(tensor.shape), tuple(tensor.stride()), tensor.dtype, tensor.device)

    def empty(self, length: Any = None) -> Tensor:
        shape = (length,) if self.shape is None else self.shape
        if self.stride is None:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        return torch.empty_strided(shape, self.stride, dtype=self.dtype, device=self.device)


@dataclass
class _Marker:
    likes: list[Like]
    labels: list[str]
    region: Callable[[fx.Graph], Region] | None = None  # None where a body starts
    operands: Any = None  # the structure of the node's arguments
    results: Any = field(default_factory=list)  # the node's result, with positions in `likes` at its leaves
    source: str = ""


_markers: ContextVar[list[_Marker] | None] = ContextVar("markers", default=None)


def marker(index: int, returned: list[Tensor], operands: list[Tensor]) -> list[Tensor]:
    raise AssertionError("markers exist only in traces")


def tracing() -> bool:
    return _markers.get() is not None


def staging() -> bool:
    """Whether a loop or a gradient should become a node. Under a `torch.func` transform it runs as it is written."""
    return tracing() and not transforms_active()


def enter(likes: Sequence[Like], labels: Iterable[str]) -> list[Tensor]:
    """Start a body, and give its inputs, which dumps call by their `labels`."""
    return _mark(_Marker(list(likes), list(labels)), [], [])


def leave(region: Callable[[fx.Graph], Region], returned: list[Tensor], operands: Any, results: list[Any]) -> list[Any]:
    """End the body, which gives `returned`. The node is `region(body)(*operands, captured)`.

    `results` describes its result: a `Like` for each tensor, a list of them for each column.
    """
    likes, structure = tree.flatten(results, is_leaf=lambda x: isinstance(x, Like))
    leaves, arguments = tree.flatten(operands)
    mark = _Marker(likes, [], region, arguments, tree.unflatten(range(len(likes)), structure), user_line())
    return tree.unflatten(_mark(mark, returned, leaves), structure)


def _mark(mark: _Marker, returned: list[Tensor], operands: list[Tensor]) -> list[Tensor]:
    markers = _markers.get()
    assert markers is not None
    markers.append(mark)
    return Recording().emit(marker, len(markers) - 1, [returned, operands], lambda n: [x.empty(n) for x in mark.likes])


@contextmanager
def scopes() -> Iterator[Callable[[fx.Graph], None]]:
    """Trace within this context; what it gives turns the markers of the traced graph into region nodes."""
    markers: list[_Marker] = []
    token = _markers.set(markers)
    try:
        yield lambda graph: _outline(graph, markers)
    finally:
        _markers.reset(token)


def _outline(graph: fx.Graph, markers: list[_Marker]) -> None:
    starts: list[tuple[fx.Node, list[str]]] = []
    columns: dict[tuple[fx.Node, ...], fx.Node] = {}
    for end in [node for node in graph.nodes if node.target is marker]:
        index, returned, leaves = end.args
        mark = markers[index]
        if mark.region is None:
            starts.append((end, mark.labels))
            continue
        start, labels = starts.pop()
        given = [item for _, item in sorted(results(start).items())]
        for item, label in zip(given, labels, strict=True):
            item.meta["label"] = label
        inside = list(between(start, end))
        body, captured = extract([node for node in inside if node not in given], returned, given)

        def whole(value: Any) -> Any:
            """A list that is all of a column, in order, is that column."""
            if not isinstance(value, list):
                return value
            items = [whole(item) for item in value]
            ours = all(isinstance(item, fx.Node) and item.graph is graph for item in items)
            return columns.get(tuple(items), items) if ours else items

        with graph.inserting_before(end):
            operands = map(whole, tree.unflatten(list(leaves), mark.operands))
            node = graph.call_function(mark.region(body), (*operands, captured))
        node.meta["source"] = mark.source
        _redirect(end, node, mark.results, columns)
        for dead in [end, *reversed(inside), start]:
            if dead.users:
                raise PlaitError("A tensor made inside scan or value_and_grad is used outside it. Return it instead.")
            graph.erase_node(dead)


def _redirect(end: fx.Node, node: fx.Node, layout: list[Any], columns: dict[tuple[fx.Node, ...], fx.Node]) -> None:
    """Make the items of the marker `end` items of `node`, nested as in `layout`."""
    items = results(end)
    for i, place in enumerate(layout):
        if isinstance(place, int):
            items[place].args = node, i
        elif place:
            column = columns[tuple(items[at] for at in place)] = pick(node, i)
            for trip, at in enumerate(place):
                items[at].args = column, trip
