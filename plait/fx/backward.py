"""The backward pass as a graph, for reading. Each node's part of it is what autograd does on fake tensors."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from plait import tree
from plait.fx.dump import captured_names
from plait.fx.gradient import Gradient
from plait.fx.graph import Region, has_effect, inputs, is_eager, outputs, pick, prune
from plait.fx.observer import DETACH
from plait.fx.program import Note, Program
from plait.ops.library import Eager
from plait.sharding.collectives import Wait, collective_of
from plait.torch_private import Recording, record, traced_as

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Backward(Region):
    """`(gradients, []) -> gradients`: the backward pass of the node that `of` names. A loop's goes last trip first."""

    of: str
    trips: int | None

    @property
    def __name__(self) -> str:
        return f"{self.of}_backward"


@dataclass(frozen=True, eq=False)
class _Step(Eager):
    """The backward pass of another node that Python calls."""

    of: str

    @property
    def __name__(self) -> str:
        return f"{self.of}_backward"

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError


def backward(program: Program) -> Program | None:
    """A node for each `value_and_grad`, if there is one. Its inputs, but for `grad_...`, are from the forward pass."""
    graph, notes, calls = fx.Graph(), [], []
    for node in program.nodes():
        if not isinstance(node.target, Gradient):
            continue
        if has_effect(node):
            notes.append(Note("backward", f"that of {node.name} is left out, because it writes to a tensor in place"))
        else:
            body = _Reversal(node.target.body, {}).run(outputs(node.target.body)[:1])
            calls.append(graph.call_function(Backward(body, "gradient", None), ([], [])))
            calls[-1].meta["source"] = node.meta.get("source", "")
    graph.output(calls)
    return replace(program, graph=graph, notes=tuple(notes)) if calls or notes else None


class _Reversal:
    """`grads` holds a node of the new graph for each forward value, or a dict of them for a list of values."""

    def __init__(self, forward: fx.Graph, labels: dict[fx.Node, str]) -> None:
        self.forward, self.graph, self.source = forward, fx.Graph(), ""
        self.grads: dict[fx.Node, Any] = {}
        self.saved: dict[Any, fx.Node] = {}
        self.labels = labels

    def run(self, seeds: list[Any]) -> fx.Graph:
        for node in filter(_is_learned, seeds):
            name, value = f"grad_{self.label(node)}", node.meta.get("val")
            if isinstance(value, list):  # a collective that is still under way
                self.add(node, {i: self.given(f"{name}[{i}]", {"val": x}) for i, x in enumerate(value)})
            else:
                self.add(node, self.given(name, node.meta))
        for node in reversed(self.forward.nodes):
            if node.op == "call_function" and (grad := self.grads.pop(node, None)) is not None:
                self.visit(node, grad)
        self.graph.output([grad for node in inputs(self.forward) if (grad := self.grads.get(node)) is not None])
        prune(self.graph)
        for node in reversed(inputs(self.graph)):
            if not node.users:
                self.graph.erase_node(node)
        return self.graph

    def visit(self, node: Any, grad: Any) -> None:
        self.source = node.meta.get("source", "")
        if node.target is operator.getitem:
            self.add(node.args[0], {node.args[1]: grad})
        elif isinstance(node.target, Wait):
            self.add(node.args[0], grad)
        elif is_eager(node):
            self.eager(node, grad)
        else:
            self.trace(node, grad if isinstance(grad, dict) else {0: grad})

    def eager(self, node: Any, grad: Any) -> None:
        target, grads = node.target, _flat(grad)
        if isinstance(target, Region):
            body = _Reversal(target.body, captured_names(node, self.label)).run(outputs(target.body))
            call = self.call(Backward(body, target.__name__, getattr(target, "trips", None)), (grads, []))
        else:
            each = collective_of(target)
            call = self.call(each.transposed() if each else _Step(target.__name__), (grads,))
        for i, source in enumerate(filter(_is_learned, node.all_input_nodes)):
            value = source.meta.get("val")
            if collective_of(target):  # it sends the gradient in the dtype in which that arrives
                value = value.new_empty(value.shape, dtype=grads[0].meta["val"].dtype)
            item = pick(call, i, value)
            item.meta["splits"] = source.meta.get("splits", ())
            self.add(source, item)

    def trace(self, node: Any, grads: dict[int, fx.Node]) -> None:
        """Trace the node and its gradient in one graph, and keep the second half."""
        sources, forward = node.all_input_nodes, dict[fx.Node, Any]()
        wanted = [x for x in sources if _is_learned(x) and isinstance(x.meta["val"], Tensor)]
        if not wanted:
            return

        def joint(*values: Any) -> Any:
            env = dict(zip(sources, values, strict=False))
            args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
            ys = tree.tensors(node.target(*args, **kwargs))
            forward.update(dict.fromkeys(Recording().graph.nodes))
            forward[traced_as(ys[0])] = node if len(ys) == 1 else None
            pairs = [(ys[i], g) for i, g in zip(grads, values[len(sources) :], strict=True) if ys[i].requires_grad]
            if not pairs:
                return [None] * len(wanted)
            results, cotangents = zip(*pairs, strict=True)
            return list(torch.autograd.grad(results, [env[x] for x in wanted], cotangents, allow_unused=True))

        with torch.inference_mode(False), torch.enable_grad(), wanted[0].meta["val"].fake_mode:
            values = [_fresh(x, x in wanted) for x in sources] + [_fresh(grad, False) for grad in grads.values()]
            traced = record(joint, values, whole_ops=False).graph

        env: dict[fx.Node, Any] = dict(zip(inputs(traced)[len(sources) :], grads.values(), strict=True))
        forward.update(zip(inputs(traced), sources, strict=False))

        def look_up(inner: Any) -> Any:
            if _is_idle(inner) and not forward.get(inner):
                return look_up(inner.all_input_nodes[0])
            if inner not in env:
                key = forward[inner] or inner
                name = self.label(key) if forward[inner] else f"{node.name}_{inner.name.lstrip('_')}"
                env[inner] = self.saved[key] = self.saved.get(key) or self.given(name, key.meta)
            return env[inner]

        for inner in traced.nodes:
            if inner.op == "call_function" and inner not in forward and not _is_idle(inner):
                args, kwargs = fx.map_arg((inner.args, inner.kwargs), look_up)
                env[inner] = self.call(inner.target, args, kwargs, inner.meta.get("val"))
        for source, grad in zip(wanted, outputs(traced), strict=True):
            if grad is not None:
                look_up(grad).meta["splits"] = source.meta.get("splits", ())
                self.add(source, look_up(grad))

    def label(self, node: Any) -> str:
        """A forward value's name in the dump."""
        if node.target is operator.getitem:
            return f"{self.label(node.args[0])}[{node.args[1]}]"
        return self.labels.get(node, node.name)

    def given(self, name: str, meta: dict[str, Any]) -> fx.Node:
        node = self.graph.placeholder(name)
        node.target = node.name  # an identifier, and unique
        node.meta.update(val=meta.get("val"), splits=meta.get("splits", ()), label=name)
        return node

    def call(self, target: Any, args: Any, kwargs: Any = None, value: Any = None) -> fx.Node:
        name = target.__name__.partition(".")[0].lstrip("_")
        node = self.graph.create_node("call_function", target, tuple(args), dict(kwargs or {}), name)
        node.meta.update(val=value, source=self.source)
        return node

    def add(self, node: fx.Node, grad: Any) -> None:
        self.grads[node] = self.sum(self.grads.get(node), grad)

    def sum(self, a: Any, b: Any) -> Any:
        if a is None or b is None:
            return a or b
        if isinstance(a, dict) and isinstance(b, dict):
            return {key: self.sum(a.get(key), b.get(key)) for key in a | b}
        like = _flat(a)[0].meta
        total = self.call(aten.add.Tensor, (a, b), value=like.get("val"))
        total.meta["splits"] = like.get("splits", ())
        return total


def _is_learned(node: Any) -> bool:
    """Passes mark every tensor that they make, but not every list."""
    if not isinstance(node, fx.Node):
        return False
    return node.meta["learned"] if "learned" in node.meta else any(map(_is_learned, node.all_input_nodes))


def _is_idle(node: fx.Node) -> bool:
    """Whether it gives its argument as it is. That is also how autograd saves a result."""
    if node.target not in (DETACH, aten.alias.default, aten.view.default, aten.cat.default):
        return False
    return str(node.meta["val"].shape) == str(node.all_input_nodes[0].meta["val"].shape)


def _flat(grad: Any) -> list[fx.Node]:
    return [node for _, item in sorted(grad.items()) for node in _flat(item)] if isinstance(grad, dict) else [grad]


def _fresh(node: fx.Node, learned: bool) -> Any:
    x = node.meta["val"]
    return x.new_empty(x.shape).requires_grad_(learned) if isinstance(x, Tensor) else x
