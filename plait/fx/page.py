"""Lowered functions as one HTML page."""

import linecache
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jinja2
from torch import fx

from plait.fx import costs, dump, flops
from plait.fx.generated import why_not
from plait.fx.graph import Region
from plait.fx.program import Program
from plait.fx.summary import flop, size
from plait.sharding.collectives import Wait, collective_of

if TYPE_CHECKING:
    from plait.fx.lowered import Lowered

Facts = dict[fx.Node, list[tuple[str, str]]]


def render(title: str, functions: list[dict[str, Any]]) -> str:
    template = jinja2.Environment(loader=jinja2.PackageLoader("plait", "pages")).get_template("graph.html")
    return template.render(data={"title": title, "functions": functions})


def describe(lowered: "Lowered", code: dict[str, str] | None, caption: str = "") -> dict[str, Any]:
    """What the page shows of one function. `code` is Inductor's, if it was asked for."""
    stages: list[dict[str, Any]] = []
    for name, program in lowered.stages.items():
        stages.append({"name": name, "diff": lowered.diff(name)})
        if stages[-1]["diff"] or len(stages) == 1:
            facts = _facts(program, lowered.keys)
            stages[-1] |= {"text": lowered.text(name), "nodes": _nodes(lowered.listing(program), program, facts)}
    if back := lowered.backward_program:
        nodes = _nodes(lowered.listing(back), back, {})
        stages.append({"name": "backward", "text": lowered.backward(), "nodes": nodes, "apart": True})
    on_request = "It takes a while, so it is made on request: `plait graph --inductor`, or `html(inductor=True)`."
    return {
        "name": lowered.name,
        "caption": f"For {lowered.program.target} on {lowered.program.mesh}. {caption}",
        "tables": lowered.tables(),
        "stages": stages,
        "code": list(code.items()) if code else why_not(lowered.program) or on_request,
    }


def _facts(program: Program, keys: float | None) -> Facts:
    facts: Facts = defaultdict(list)
    for work in flops.work(program, keys):
        counts = ("forward", work.forward), ("backward", work.backward)
        facts[work.node] += [(phase, flop(n, work.per_key) + _times(work.calls)) for phase, n in counts if n]
    for sent in costs.traffic(program):
        what = f"{sent.collective.__name__} over {sent.collective.group.name} sends {size(sent.bytes)}"
        facts[sent.node].append((sent.phase, what + _times(sent.calls)))
    return facts


def _times(calls: int) -> str:
    return f", {calls} times" * (calls > 1)


def _nodes(lines: Sequence[dump.Line], program: Program, facts: Facts) -> list[dict[str, Any]]:
    places = {node: i for i, line in enumerate(lines) for node in line.nodes}

    def origins(node: fx.Node) -> Iterator[int]:
        for source in node.all_input_nodes:
            if source in places:
                yield places[source]
            elif source.target is operator.getitem:
                yield from origins(source)

    def entry(line: dump.Line) -> dict[str, Any]:
        node = line.nodes[0]
        file, _, number = node.meta.get("source", "").rpartition(":")
        held = costs.nbytes(line.nodes) if line.type else 0
        return {
            **{key: getattr(line, key) for key in ("name", "type", "op", "arguments")},
            "kind": _kind(line),
            "count": getattr(node.target, "trips", None) or len(line.nodes),
            "reads": sorted(set(origins(node))),
            "place": dump.place(node),
            "code": linecache.getline(file, int(number)).strip() if number.isdigit() else "",
            "facts": [
                *(("kernel", text) for text in _choices(line, program)),
                *facts.get(node, ()),
                *[("holds", size(held))] * bool(held),
            ],
            "body": _nodes(line.body, program, facts) if line.body else None,
        }

    return [entry(line) for line in lines]


def _choices(line: dump.Line, program: Program) -> list[str]:
    """What `select_kernels` has noted about the line's kernel, or about its op for want of one."""
    op = line.op.partition(".")[2]
    notes = dict.fromkeys(note.text for note in program.notes if note.source == "select_kernels")
    return [text for text in notes if f"-> {line.op}," in text or text.startswith((f"{op} has no ", f"{op} stays "))]


def _kind(line: dump.Line) -> str:
    target = line.nodes[0].target
    if line.op in ("given", "return"):
        return "value"
    if isinstance(target, Region):
        return "region"
    if collective_of(target) or isinstance(target, Wait):
        return "collective"
    return (
        "kernel" if "kernel" in line.nodes[0].meta or getattr(target, "namespace", "").startswith("plait") else "plain"
    )
