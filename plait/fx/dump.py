"""A program as lines, and as text. Their number does not grow with a model's depth."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from torch import SymInt, Tensor, fx

from plait.fx.graph import Region, inputs, outputs
from plait.fx.program import Program
from plait.fx.trace import SIZE
from plait.sharding.collectives import collective_of

LONGEST_LIST = 16
UNSAID = ("device", "layout", "pin_memory")  # the example's device need not be the target's
_NUMBER = re.compile(r"(?<=[._\[])(\d+)(?=[._\]]|$)")


class Line(NamedTuple):
    """A call; the `return`; or what is `given`, which is one input or the same one of every layer."""

    nodes: list[fx.Node]
    name: str
    type: str
    op: str
    arguments: str = ""
    body: Sequence["Line"] = ()


def text(program: Program, lines: list[Line] | None = None) -> str:
    notes = [f"# {note.source}: {note.text}" + f" (x{n})" * (n > 1) for note, n in Counter(program.notes).items()]
    mesh = [f"# mesh: {program.mesh}, on rank {program.mesh.rank}"] * (program.mesh.size > 1)
    return "\n".join([f"# target: {program.target}", *mesh, *notes, *_text(lines or listing(program))]) + "\n"


def listing(program: Program, symbols: dict[str, str] | None = None) -> list[Line]:
    return _Lister(symbols or name_symbols(program)).lines(program.graph)


def name_symbols(program: Program) -> dict[str, str]:
    """Name each size that varies after the first input that has it, as `n_tokens`."""
    names: dict[str, str] = {}
    for node in [node for node in _walk(program.graph) if node.op == "placeholder"]:
        for size in getattr(node.meta.get("val"), "shape", ()):
            if isinstance(size, SymInt) and str(size).isidentifier() and str(size) not in names:
                word = "n_" + ["size", *re.findall(r"[^\W\d_]+", node.meta.get("label", node.name))][-1]
                uses = sum(name.rstrip("0123456789") == word for name in names.values())
                names[str(size)] = word + str(uses + 1) * bool(uses)
    return names


def place(node: fx.Node) -> str:
    """The node's source line, without the folders, which differ from one machine to the next."""
    name = PurePath(node.meta.get("source", "")).name
    return "" if name.startswith("<string>") else name  # the tracer's own wrapper


def is_hidden(node: fx.Node) -> bool:
    """Whether the node has no line, and is spelled out where it is used: as `x[0]`, or as a size."""
    is_arithmetic = isinstance(node.meta.get("val"), SymInt) and not hasattr(node.target, "namespace")
    return node.op == "call_function" and (node.target in (operator.getitem, SIZE) or is_arithmetic)


def captured_names(region: Any, name: Callable[[fx.Node], str]) -> dict[fx.Node, str]:
    """What a body closes over keeps the name that it has outside, unless a node of the body has that."""
    body = region.target.body
    taken, pairs = {node.name for node in body.nodes}, zip(inputs(body)[::-1], region.args[-1][::-1], strict=False)
    return {inner: name(outer) for inner, outer in pairs if name(outer) not in taken}


def op_name(target: Any) -> str:
    return str(target).removesuffix(".default") if hasattr(target, "namespace") else getattr(target, "__name__", target)


def _walk(graph: fx.Graph) -> Iterator[fx.Node]:
    """Outermost first."""
    for node in graph.nodes:
        yield node
        if isinstance(node.target, Region):
            yield from _walk(node.target.body)


def _text(lines: Iterable[Line]) -> Iterator[str]:
    for line in lines:
        typed = line.name + f": {line.type}" * bool(line.type)
        if line.op == "given":
            yield f"given {typed}" + f" (x{len(line.nodes)})" * (len(line.nodes) > 1)
        elif line.op == "return":
            yield f"return {line.arguments}"
        else:
            yield f"{typed} = {line.op}({line.arguments})" + (f"  # {at}" if (at := place(line.nodes[0])) else "")
        yield from ("    " + inner for inner in _text(line.body))


class _Lister:
    def __init__(self, symbols: dict[str, str]) -> None:
        self.symbols, self.captured = symbols, dict[fx.Node, str]()

    def lines(self, graph: fx.Graph) -> list[Line]:
        given = [node for node in inputs(graph) if not isinstance(node.meta.get("val"), SymInt)]
        lines = [Line(nodes, name, self.type(nodes[0]), "given") for name, nodes in self.grouped(given, typed=True)]
        lines += [self.call(node) for node in graph.nodes if node.op.startswith("call") and not is_hidden(node)]
        return [*lines, Line([graph.output_node()], "return", "", "return", self.value(outputs(graph)))]

    def call(self, node: Any) -> Line:
        named = [f"{key}={self.value(x)}" for key, x in node.kwargs.items() if key not in UNSAID]
        arguments = [*map(self.value, node.args), *named]
        if trips := getattr(node.target, "trips", None):
            arguments.append(f"trips={trips}")
        if collective := collective_of(node.target):
            arguments.append(f"over={collective.group.name}")
        body: list[Line] = []
        if isinstance(node.target, Region):
            self.captured |= captured_names(node, self.name)
            body = self.lines(node.target.body)
        return Line([node], node.name, self.type(node), op_name(node.target), ", ".join(arguments), body)

    def name(self, node: fx.Node) -> str:
        if isinstance(size := node.meta.get("val"), SymInt) and (node.op == "placeholder" or is_hidden(node)):
            return self.size(size)
        if is_hidden(node):
            return f"{self.value(node.args[0])}{'.shape' * (node.target is SIZE)}[{self.value(node.args[1])}]"
        return self.captured.get(node) or node.meta.get("label", node.name)

    def size(self, size: int | SymInt) -> str:
        named = re.sub(r"\w+", lambda word: self.symbols.get(word[0], word[0]), str(size))
        return re.sub(r"\((\([^()]*\))\)", r"\1", named)

    def type(self, node: fx.Node) -> str:
        """A node with several results has the types of those that are used."""
        if isinstance(value := node.meta.get("val"), Tensor):
            splits = "".join(f"{{{split}}}" for split in node.meta.get("splits", ()))
            return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(self.size, value.shape))}]{splits}"
        items = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        types = [self.type(items[i]) for i in sorted(items, key=lambda i: i if isinstance(i, int) else 0)[:4]]
        return ", ".join(types) if len(types) < 4 and all(types) and not isinstance(node.target, Region) else ""

    def value(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self.name(value)
        if not isinstance(value, list | tuple):
            return f"{value:.6g}" if isinstance(value, float) else repr(value)
        if value and all(isinstance(item, fx.Node) for item in value):
            names = [name for name, _ in self.grouped(value)]
        else:
            names = [self.value(item) for item in value]
        short = names if len(names) <= LONGEST_LIST else [names[0], f"... {len(names) - 2} more", names[-1]]
        return f"[{', '.join(short)}]"

    def grouped(self, nodes: Sequence[fx.Node], typed: bool = False) -> list[tuple[str, list[fx.Node]]]:
        """Inputs or items whose names differ in an index share one with a `*`, as `layers.*.q`. A few `x_1` do not."""
        pieces, alike = [_NUMBER.split(self.name(node)) for node in nodes], dict[Any, list[int]]()
        for i, node in enumerate(nodes):
            own = self.type(node) if typed else None if node.op == "placeholder" or is_hidden(node) else i
            alike.setdefault((*pieces[i][::2], own), []).append(i)
        groups = []
        for (*words, _), members in alike.items():
            if len(members) > LONGEST_LIST // 2 or any(word.strip("[]._") for word in words[1:]):
                columns = zip(*(pieces[i] for i in members), strict=True)
                groups.append(("".join(column[0] if len(set(column)) == 1 else "*" for column in columns), members))
            else:
                groups += [("".join(pieces[i]), [i]) for i in members]
        return [(name, [nodes[i] for i in members]) for name, members in sorted(groups, key=lambda group: group[1][0])]
