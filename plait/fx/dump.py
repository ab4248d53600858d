"""A program as text. Its length does not grow with a model's depth."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from plait.fx.graph import Region, inputs, is_result
from plait.fx.program import Program
from plait.sharding.collectives import collective_of

LONGEST_LIST = 16


def text(program: Program) -> str:
    notes = [f"# {note.source}: {note.text}" + f" (x{n})" * (n > 1) for note, n in Counter(program.notes).items()]
    mesh = [f"# mesh: {program.mesh}, on rank {program.mesh.rank}"] * (program.mesh.size > 1)
    return "\n".join([f"# target: {program.target}", *mesh, *notes, *_lines(program.graph, top=True)]) + "\n"


def _lines(graph: fx.Graph, top: bool = False) -> Iterator[str]:
    if not top:
        yield f"given {_list([_name(node) + _type(node) for node in inputs(graph)], 2 * LONGEST_LIST)}"
    for node in graph.nodes:
        if node.op == "output":
            yield f"return {_value(node.args[0])}"
        elif node.op != "placeholder" and not is_result(node):
            arguments = [*map(_value, node.args), *(f"{key}={_value(value)}" for key, value in node.kwargs.items())]
            if trips := getattr(node.target, "trips", None):
                arguments.append(f"trips={trips}")
            if collective := collective_of(node.target):
                arguments.append(f"over={collective.group.name}")
            yield f"{node.name}{_type(node)} = {_target(node.target)}({', '.join(arguments)})"
            if isinstance(node.target, Region):
                yield from ("    " + line for line in _lines(node.target.body))


def _target(target: Any) -> str:
    return str(target).removesuffix(".default") if hasattr(target, "namespace") else getattr(target, "__name__", target)


def _name(node: fx.Node) -> str:
    return f"{_value(node.args[0])}[{node.args[1]}]" if is_result(node) else node.meta.get("label", node.name)


def _type(node: fx.Node) -> str:
    value = node.meta.get("val")
    if not isinstance(value, Tensor):
        return ""
    splits = "".join(f"{{{split}}}" for split in node.meta.get("splits", ()))
    return f": {str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]{splits}"


def _value(value: Any) -> str:
    if isinstance(value, list | tuple):
        names = [_value(item) for item in value]
        layers = len(names) > 2 and len({"".join(c for c in name if not c.isdigit()) for name in names}) == 1
        return f"[{_list(names, 2 if layers and isinstance(value[0], fx.Node) else LONGEST_LIST)}]"
    return _name(value) if isinstance(value, fx.Node) else f"{value:.6g}" if isinstance(value, float) else repr(value)


def _list(items: list[str], longest: int) -> str:
    return ", ".join(items if len(items) <= longest else [items[0], f"... {len(items) - 2} more", items[-1]])
