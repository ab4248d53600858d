"""Makes a program fast: each run of ordinary nodes, between regions and collectives, goes to `torch.compile`."""

import functools
import hashlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import SymInt, Tensor, fx

from plait.fx.graph import clone, extract, inputs, is_eager, is_result, pick
from plait.fx.loops import Sum
from plait.fx.program import interpret
from plait.fx.trace import SIZE
from plait.torch_private import inductor, mark_dynamic, never_negative

aten = torch.ops.aten

INDUCTOR = {
    "emulate_precision_casts": True,  # round where the graph rounds, whatever is fused
    "deterministic": True,  # never choose a reduction's order by timing it
    "cpp.enable_tiling_heuristics": False,  # always vectorise: a scalar `exp` gives other bits
    "cpp.dynamic_threads": True,  # use all threads, even if the first call was small
    "size_asserts": False,  # the kernels' shapes are tested, and checking them costs as much as a small kernel
}


def compile_graph(graph: fx.Graph) -> Callable[..., list[Any]]:
    # Told to be deterministic, Inductor gives a whole sum to one of a GPU's cores. PyTorch's own repeats too.
    sums = [node.target.body for node in graph.nodes if isinstance(node.target, Sum)]
    plain = [body for body in sums if _on_gpu([node.meta.get("val") for node in inputs(body)])]
    graph = clone(graph, lambda body: interpret(body) if body in plain else compile_graph(body))
    calls = [node for node in graph.nodes if node.op != "placeholder" and not _is_free(node)]
    for ordinary, nodes in itertools.groupby(calls, lambda node: node.op == "call_function" and not is_eager(node)):
        if ordinary and not all(map(_is_view, run := list(nodes))):
            _replace(graph, run)
    return fx.GraphModule({}, graph).forward


def _on_gpu(values: list[Any]) -> bool:
    return any(isinstance(value, Tensor) and value.is_cuda for value in values)


def _is_view(node: fx.Node) -> bool:
    """A run of these alone, as between two collectives, is not worth compiling."""
    return node.target in (aten.reshape.default, aten.unsqueeze.default, aten.select.int)


def _is_free(node: fx.Node) -> bool:
    """Picking a result, or reading the size of one, is left to Python."""
    if node.target is SIZE:
        return all(source.op == "placeholder" or is_result(source) for source in node.all_input_nodes)
    return is_result(node) or node.meta.get("free", False)


def _replace(graph: fx.Graph, nodes: list[fx.Node]) -> None:
    inside = set(nodes)
    used = [node for node in nodes if not inside.issuperset(node.users)]
    part, captured = extract(nodes, used)
    with graph.inserting_after(nodes[-1]):
        call = graph.call_function(_compile(part), tuple(captured))
    for i, node in enumerate(used):
        node.replace_all_uses_with(pick(call, i, node.meta.get("val")), lambda user: user not in inside)
    for node in reversed(nodes):
        graph.erase_node(node)


def _compile(graph: fx.Graph) -> Callable[..., list[Any]]:
    """Compile once for all sizes of the axes that were traced as symbols."""
    sources = inputs(graph)
    values = [node.meta.get("val") for node in sources]
    # Dynamo takes an int for a constant, so a symbolic size travels as the length of an empty tensor.
    sizes = [i for i, value in enumerate(values) if isinstance(value, SymInt) and never_negative(value)]
    for i in sizes:
        with graph.inserting_after(sources[-1]):
            length = graph.call_function(SIZE, (sources[i], 0))
        sources[i].replace_all_uses_with(length, lambda user: user is not length)  # noqa: B023 (used at once)
    symbolic = {i: [0] for i in sizes} | {
        i: dims
        for i, value in enumerate(values)
        if isinstance(value, Tensor) and (dims := [d for d, size in enumerate(value.shape) if isinstance(size, SymInt)])
    }
    backend = inductor(INDUCTOR, _widen_sums, cache_key(), frugal=not _on_gpu(values))
    compiled = torch.compile(fx.GraphModule({}, graph).forward, fullgraph=True, backend=backend)

    def region(*args: Any) -> list[Any]:
        given = list(args)
        for i in sizes:
            given[i] = torch.empty(given[i], 0)
        for i, dims in symbolic.items():
            mark_dynamic(given[i], dims)
        return compiled(*given)

    return region


def _widen_sums(graph: fx.Graph) -> None:
    """On a CPU, Inductor compiles a float32 sum again when its length passes 4096; a float64 one it does not."""
    for node in [node for node in graph.nodes if node.target in (aten.sum.default, aten.sum.dim_IntList)]:
        x, total = node.all_input_nodes[0].meta["val"], node.meta["val"]
        dims = node.args[1] if len(node.args) > 1 and node.args[1] else range(x.ndim)
        if x.is_cpu and total.dtype == torch.float32 and any(isinstance(x.shape[dim], SymInt) for dim in dims):
            with graph.inserting_before(node):
                wide = graph.call_function(node.target, node.args, {**node.kwargs, "dtype": torch.float64})
            wide.meta["val"] = total.double()
            node.target, node.args, node.kwargs = torch.ops.prims.convert_element_type.default, (wide, total.dtype), {}


@functools.cache
def cache_key() -> str:
    """PyTorch's cache on disk is keyed by graphs, which name our ops but do not hold their definitions."""
    root = Path(__file__).parents[1]
    sources = sorted(path for folder in ("ops", "kernels") for path in (root / folder).rglob("*.py"))
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in [*sources, Path(__file__), root / "torch_private.py"])
    ).hexdigest()
