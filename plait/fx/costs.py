"""The memory and the traffic of a program on one rank, computed from its graph at the sizes of the traced call."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, fx

from plait.fx.gradient import Gradient
from plait.fx.graph import Region, inputs
from plait.fx.program import Program
from plait.fx.spread import BudgetedScan
from plait.sharding.collectives import Collective, collective_of
from plait.torch_private import size_at


class Traffic(NamedTuple):
    """One collective's calls, and the bytes that this rank sends in each."""

    node: fx.Node
    collective: Collective
    phase: str  # `forward`, `recomputed` or `backward` in each micro-batch, or `step` outside of them
    calls: int
    bytes: float


class Memory(NamedTuple):
    """In bytes."""

    arguments: int
    gradients: int
    activations: int  # what the loops save for one micro-batch's backward pass
    recomputed: int  # the trips that are computed again to keep that within its budget


def elements(value: Any, symbols: int | None = None) -> int:
    return math.prod(size_at(size, symbols) for size in value.shape)


def nbytes(value: Any, symbols: int | None = None) -> int:
    """Of a node's value, or a list of them. With `symbols`, every size that varies is given that value."""
    if isinstance(value, fx.Node):
        return nbytes(value.meta.get("val"), symbols)
    if isinstance(value, list | tuple):
        return sum(nbytes(item, symbols) for item in value)
    return elements(value, symbols) * value.dtype.itemsize if isinstance(value, Tensor) else 0


def memory(program: Program) -> Memory:
    gradients = [node.args[0] for node in program.nodes() if isinstance(node.target, Gradient)]
    loops = [(node.target, _carry(node)) for node in program.nodes() if isinstance(node.target, BudgetedScan)]
    return Memory(
        nbytes(inputs(program.graph)),
        nbytes(gradients),
        int(sum(loop.held(loop.repeated(*carry), *carry) for loop, carry in loops)),
        sum(loop.repeated(*carry) for loop, carry in loops),
    )


def traffic(program: Program) -> list[Traffic]:
    return list(_traffic(program.graph, "step", 1, 0))


def _carry(node: Any) -> tuple[int, int]:
    return elements(node.args[0][0].meta["val"]), nbytes(node.args[0])


def _traffic(graph: fx.Graph, phase: str, calls: int, repeated: int) -> Iterator[Traffic]:
    for node in graph.nodes:
        if isinstance(region := node.target, Region):
            again = region.repeated(*_carry(node)) if isinstance(region, BudgetedScan) else repeated
            inner = "forward" if isinstance(region, Gradient) else phase
            yield from _traffic(region.body, inner, calls * getattr(region, "trips", 1), again)
        elif collective := collective_of(node.target):
            given, result = nbytes(node.args[0]), nbytes(node)
            yield Traffic(node, collective, phase, calls, collective.sent(given, result))
            if not node.meta.get("learned"):
                continue
            if again := calls if getattr(collective, "transient", False) else repeated:
                yield Traffic(node, collective, "recomputed", again, collective.sent(given, result))
            transposed = collective.transposed()
            yield Traffic(node, transposed, "backward", calls, transposed.sent(result, result))
