"""Turns a call of a pure function into a graph."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, Tensor, fx

from plait import tree
from plait.errors import PlaitError
from plait.fx.flow import mark_learned, settle_gradients
from plait.fx.gradient import TracedMicrobatches
from plait.fx.graph import inputs, prune
from plait.fx.objects import refilled, tensors_within
from plait.fx.observer import Observer, UsesTransforms
from plait.fx.scope import Like, marker, scopes
from plait.fx.signature import Call, Pattern, Signature
from plait.fx.source import user_line
from plait.ops.library import types_only
from plait.sharding import is_sharded
from plait.torch_private import (
    Symbols,
    data_dependence_errors,
    evaluate,
    expression,
    inlining_compiled_functions,
    is_fake_of,
    record,
)

SIZE = torch.ops.aten.sym_size.int
_TRACED = (Tensor, SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Trace:
    """`graph` takes a call's values and then `constants`; `rebuild` turns what it gives into the function's result."""

    graph: fx.Graph
    constants: list[Tensor]
    rebuild: Callable[[Sequence[Any]], Any]
    donations: dict[int, int]  # for an output, the input whose buffer it takes over
    signature: Signature


def trace(f: Callable[[dict[str, Any]], Any], call: Call, pattern: Pattern, donate: Sequence[str]) -> Trace:
    try:
        try:
            return _trace(f, call, pattern, donate, whole_ops=True)
        except UsesTransforms:
            return _trace(f, call, pattern, donate, whole_ops=False)
    except data_dependence_errors() as error:
        line = user_line(error.__traceback__)
        raise PlaitError(
            f"jit cannot trace a choice that depends on a tensor's value, at {line}. Use torch.where."
        ) from None


def _trace(
    f: Callable[[dict[str, Any]], Any], call: Call, pattern: Pattern, donate: Sequence[str], whole_ops: bool
) -> Trace:
    symbols = Symbols()
    likes = iter(call.likes(pattern, symbols.size))
    parts = {
        i: [next(likes) for _ in tree.tensors(x if isinstance(x, Tensor) else x.like)]
        for i, x in enumerate(call.inputs)
    }
    parts |= {i: [parts[i][0]._replace(shape=each.shape, stride=None)] for i, each in enumerate(call.layouts) if each}
    given = {id(x) for x in call.inputs}
    seen: dict[str, Any] = {}

    def traced_within(leaf: Any) -> list[Tensor]:
        return [x for x in tensors_within(leaf) if is_fake_of(x, symbols)]

    def flat(*fakes: Tensor) -> list[Any]:
        traced = iter(
            fake if isinstance(x, Tensor) else TracedMicrobatches(fake, x.like, parts[i])
            for i, (x, fake) in enumerate(zip(call.inputs, fakes, strict=True))
        )
        arguments = tree.unflatten([next(traced) if id(x) in given else x for x in call.leaves], call.structure)
        donated = {name: tree.map(lambda leaf: leaf, arguments[name]) for name in donate}  # f may edit its lists
        with inlining_compiled_functions(), Observer(whole_ops), types_only(whole_ops):
            result = f(arguments)
        for leaf in call.leaves:
            if id(leaf) not in given and traced_within(leaf):
                raise PlaitError(
                    f"jit takes a {type(leaf).__name__} for a constant, and the function has stored a tensor in it. "
                    "Make a new one inside the function and return it, or use a class decorated with plait.tree.node."
                )
        leaves = tree.flatten(result)[0]
        hidden = seen["hidden"] = [[] if isinstance(leaf, _TRACED) else traced_within(leaf) for leaf in leaves]
        seen.update(result=result, donations=_match(donated, result, fakes))
        return [*(leaf for leaf in leaves if isinstance(leaf, _TRACED)), *itertools.chain(*hidden)]

    with torch.inference_mode(False), torch.enable_grad(), symbols.fake_mode, scopes() as outline:
        fakes = [parts[i][0].empty() if isinstance(x, Tensor) else torch.empty(()) for i, x in enumerate(call.inputs)]
        module = record(flat, fakes, whole_ops=whole_ops)

    graph, constants = _lift_constants(module)
    labels = [
        name
        for name, x in zip(tree.named_leaves(call.arguments, is_sharded), call.leaves, strict=True)
        if id(x) in given
    ]
    for node, label in zip(inputs(graph), labels, strict=False):
        node.meta["label"] = label
    settle_gradients(graph)
    _anchor_sizes(graph)
    outline(graph)
    prune(graph)
    mark_learned(graph, [isinstance(x, Tensor) and x.requires_grad for x in [*call.inputs, *constants]])

    leaves, structure = tree.flatten(seen["result"])
    objects = {i: (tensors_within(leaves[i]), traced) for i, traced in enumerate(seen["hidden"]) if traced}

    def rebuild(values: Sequence[Any]) -> Any:
        rest = iter(values)
        filled = [next(rest) if isinstance(leaf, _TRACED) else leaf for leaf in leaves]
        for i, tensors in objects.items():
            filled[i] = refilled(leaves[i], *tensors, rest)
        return tree.unflatten(filled, structure)

    return Trace(graph, constants, rebuild, seen["donations"], Signature(call.kind, pattern, symbols.conditions()))


def _match(donated: dict[str, Any], result: Any, fakes: Sequence[Tensor]) -> dict[int, int]:
    """Pair each donated argument with the first free part of the result that has its structure, shapes and dtypes."""

    def type_of(value: Any) -> Any:
        return tree.flatten(value)[1], [str(Like.of(leaf)._replace(stride=None)) for leaf in tree.tensors(value)]

    position = {id(fake): i for i, fake in enumerate(fakes)}
    donations: dict[int, int] = {}
    for name, argument in donated.items():
        wanted, start = type_of(argument), 0
        for part in tree.flatten(result, is_leaf=lambda x: type_of(x) == wanted)[0]:  # noqa: B023 (used at once)
            places = [isinstance(leaf, Tensor) for leaf in tree.flatten(part)[0] if isinstance(leaf, _TRACED)]
            if type_of(part) == wanted and not donations.keys() & range(start, start + len(places)):
                outputs = [start + i for i, is_tensor in enumerate(places) if is_tensor]
                donations |= zip(outputs, (position[id(leaf)] for leaf in tree.tensors(argument)), strict=True)
                break
            start += len(places)
        else:
            raise PlaitError(f"{name!r} is donated, but no part of the result has its structure, shapes and dtypes.")
    return donations


def _lift_constants(module: fx.GraphModule) -> tuple[fx.Graph, list[Tensor]]:
    """A plain graph in which the tensors that the function closed over are inputs, after the others."""
    graph = fx.Graph()
    constants: list[Tensor] = []
    env = {node: graph.node_copy(node) for node in inputs(module.graph)}
    for node in module.graph.find_nodes(op="get_attr"):
        env[node] = graph.placeholder(f"constant_{len(constants)}")
        env[node].meta["val"] = node.meta.get("val")
        constants.append(getattr(module, node.target))
    graph.output(list(graph.graph_copy(module.graph, env)))  # type: ignore[arg-type]
    return graph, constants


def _anchor_sizes(graph: fx.Graph) -> None:
    """Read each symbol off the first tensor that has it, so that no size is taken from inside another region."""
    anchors: dict[Any, fx.Node] = {}
    first_op = next(node for node in graph.nodes if node.op != "placeholder")
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if node.target is SIZE and isinstance(value, SymInt) and expression(value).free_symbols <= anchors.keys():
            with graph.inserting_before(node):
                tracer = fx.proxy.GraphAppendingTracer(graph)
                size = evaluate(expression(value), {s: fx.Proxy(n, tracer) for s, n in anchors.items()})
            if isinstance(size, fx.Proxy):
                size.node.meta["val"] = value
            for user in list(node.users):
                user.args, user.kwargs = fx.map_arg(
                    (user.args, user.kwargs),
                    lambda n: getattr(size, "node", size) if n is node else n,  # noqa: B023
                )
            graph.erase_node(node)
        elif isinstance(value, Tensor) and node.target is not marker:
            for dim, size in enumerate(value.shape):
                if isinstance(size, SymInt) and expression(size).is_Symbol and expression(size) not in anchors:
                    with graph.inserting_before(first_op if node.op == "placeholder" else node.next):
                        anchors[expression(size)] = graph.call_function(SIZE, (node, dim))
                    anchors[expression(size)].meta["val"] = size
