"""The floating-point operations in a program's matrix products, on one rank, at the sizes of the traced call."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import FlopCounterMode

from plait.fx.costs import elements
from plait.fx.gradient import Gradient
from plait.fx.graph import Region
from plait.fx.program import Program
from plait.torch_private import size_at

PRODUCTS = ("addmm", "baddbmm", "bmm", "conv1d", "conv2d", "einsum", "matmul", "mm", "scaled_dot_product_attention")

# These multiply each row of their first argument with one matrix of their second.
PROJECTIONS = (
    "linear",
    "linear_terms",
    "grouped_linear",
    "head_logprobs",
    "head_sample",
    "head_summaries",
    "head_logits",
    "cut_logprobs",
    "cut_sample",
)


class Work(NamedTuple):
    """One node's operations in each of its `calls`. Only needed ones count: nothing masked, nothing computed again."""

    node: fx.Node
    calls: int
    forward: float
    backward: float
    per_key: bool  # the figures are for each key that a query sees, on average


def work(program: Program, keys: float | None = None) -> list[Work]:
    """How many `keys` attention reads follows from the values in a layout, which the graph does not hold."""

    def visit(graph: fx.Graph, calls: int, differentiated: bool) -> Iterator[Work]:
        node: Any
        for node in graph.nodes:
            if isinstance(region := node.target, Region):
                inner = differentiated or isinstance(region, Gradient)
                yield from visit(region.body, calls * getattr(region, "trips", 1), inner)
            elif hasattr(op := getattr(node.meta.get("kernel"), "op", node.target), "namespace"):
                name = op.name().partition("::")[2].partition(".")[0]
                attends = op.namespace == "plait" and name.endswith("attention")
                if count := 4 * elements(_value(node.args[0])) * (keys or 1) if attends else _product(op, name, node):
                    # Each factor that is learned costs one more product of the same size.
                    sources = node.all_input_nodes[name == "add_linear" :][:2]
                    learned = sum(bool(source.meta.get("learned")) for source in sources)
                    factors = 2 * bool(node.meta.get("learned")) if "attention" in name else learned
                    yield Work(node, calls, count, count * factors * differentiated, attends and not keys)

    return list(visit(program.graph, 1, False))


def _product(op: Any, name: str, node: fx.Node) -> int:
    if op.namespace == "aten" and name in PRODUCTS:
        args, kwargs = fx.map_arg((node.args, node.kwargs), _empty)
        with FlopCounterMode(display=False) as counter:
            op(*args, **kwargs)
        return counter.get_total_flops()
    if op.namespace in ("aten", "plait") and name in PROJECTIONS:
        x, weight = map(_value, node.args[:2])
        return 2 * elements(x) * (size_at(weight.shape[-2]) if weight.ndim > 1 else 1)
    if op.namespace == "plait" and name in ("linears", "add_linear"):
        return 2 * elements(_value(node.args[name == "add_linear"])) * _value(node).shape[1]
    return 0


def _value(node: Any) -> Any:
    return node.meta["val"]


def _empty(node: fx.Node) -> Any:
    x = _value(node)
    return torch.empty([*map(size_at, x.shape)], dtype=x.dtype, device="meta") if isinstance(x, Tensor) else size_at(x)
