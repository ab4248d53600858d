"""Where gradients flow in a traced graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from plait.fx.gradient import Gradient
from plait.fx.graph import Region, has_effect, inputs
from plait.fx.observer import DETACH
from plait.torch_private import SET_GRAD_ENABLED, mutates


def settle_gradients(graph: fx.Graph) -> None:
    """Spell `no_grad` as `detach`, and drop the `detach` nodes that are only autograd's own bookkeeping."""
    stopped: set[fx.Node] = set()
    for node in list(graph.nodes):
        stops = node.meta.get("stops_gradient")
        if node.target is SET_GRAD_ENABLED:
            graph.erase_node(node)
        elif node.target is DETACH and not stops:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif stops and node.target is not DETACH:
            if mutates(node) and isinstance(node.args[0], fx.Node):  # the tensor itself keeps its history
                node.replace_all_uses_with(node.args[0])
            for source in node.all_input_nodes:
                if isinstance(source.meta.get("val"), Tensor) and source not in stopped:
                    with graph.inserting_before(node):
                        detached = graph.call_function(DETACH, (source,))
                    detached.meta.update(val=source.meta["val"], source=node.meta["source"])
                    node.replace_input_with(source, detached)
        if stops:
            stopped.add(node)
        elif mutates(node):  # it may give any of them a history, through a view
            stopped.clear()


def _any_learned(column: Any) -> bool:
    return any(node.meta["learned"] for node in (column if isinstance(column, list) else [column]))


def mark_learned(graph: fx.Graph, given: Sequence[bool]) -> None:
    """Set each node's `meta["learned"]`: whether a gradient may be wanted for it, if it is for the inputs `given`."""
    for node, learned in zip(inputs(graph), given, strict=True):
        node.meta["learned"] = learned
    tainted = False  # after a learned value is written into a tensor, any view of that tensor is learned too
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        value = node.meta.get("val")
        learned = tainted or any(source.meta["learned"] for source in node.all_input_nodes)
        if isinstance(node.target, Region):
            captured = [source.meta["learned"] or tainted for source in node.args[-1]]
            own = len(inputs(node.target.body)) - len(captured)
            if isinstance(node.target, Gradient):
                learned, count = False, len(node.args[0]) if isinstance(node.args[0], list) else own
                mark_learned(node.target.body, [i < count for i in range(own + len(captured))])
            else:
                # A loop's carry may come from any operand, but a column of frozen weights stays frozen.
                columns = [tainted or _any_learned(column) for column in node.args[-2]]
                mark_learned(node.target.body, [learned] * (own - len(columns)) + columns + captured)
        tainted = tainted or (learned and has_effect(node))
        discrete = isinstance(value, torch.SymInt) or (isinstance(value, Tensor) and not value.is_floating_point())
        node.meta["learned"] = learned and node.target is not DETACH and not discrete
