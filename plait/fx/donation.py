"""Makes a program write its results into the buffers of donated arguments."""

import itertools
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from plait.errors import PlaitError
from plait.fx.graph import Region, add_input, clone, has_effect, inputs, is_result, outputs, pick, prune, results
from plait.fx.loops import Scan
from plait.fx.program import Program
from plait.sharding import world

aten = torch.ops.aten


@dataclass(frozen=True, eq=False)
class Commit(Region):
    """`(written, read) -> outputs`: all the writes to donated buffers, as one step that no interrupt can split."""

    def __call__(self, written: list[Tensor], read: list[Any]) -> list[Any]:
        places = {(x.data_ptr(), x.shape) for x in written if x.numel()}
        if len(places) < sum(x.numel() > 0 for x in written):
            raise PlaitError("A donated argument holds the same tensor twice. Clone one of the two.")
        if any(stride == 0 and size > 1 for x in written for stride, size in zip(x.stride(), x.shape, strict=True)):
            raise PlaitError("A donated argument holds an expanded tensor, which cannot be written to. Clone it.")
        storages = {x.untyped_storage().data_ptr() for x in written}

        def detached(x: Any) -> Any:
            if isinstance(x, list):
                return [detached(item) for item in x]
            return x.clone() if isinstance(x, Tensor) and x.untyped_storage().data_ptr() in storages else x

        read = detached(read)
        world.settle(written[0].device)
        with _uninterrupted(), torch.no_grad():
            return self.body(*written, *read)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the block ends. Only the main thread ever runs their handlers."""
    held: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {n: signal.signal(n, lambda n, _: held.append(n)) for n in numbers if signal.getsignal(n) is not None}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in held:
            signal.raise_signal(caught)


def donate(program: Program, donations: dict[int, int], atomic: bool) -> Program:
    """Write output i into input `donations[i]`.

    A loop that makes a new column from a donated one writes it in place, so the two never exist together. If
    `atomic`, that is done only for loops that can be put off until the commit.
    """
    graph = clone(program.graph)
    sources = inputs(graph)
    buffers = {i: sources[j] for i, j in donations.items()}
    end = graph.output_node()
    last_effect = max((i for i, node in enumerate(graph.nodes) if has_effect(node)), default=-1)
    loops = [node for node in list(graph.nodes)[last_effect + 1 :] if isinstance(node.target, Scan)]
    pending, deferred = dict(buffers), {}
    for loop in loops:
        if not atomic or all(user is end for user in _users(loop)):
            written = _write_in_place(loop, pending, exclusive=not atomic)
            if atomic and written:
                deferred[loop] = written
    if pending or deferred:
        _commit(graph, buffers, pending, deferred)
    prune(graph)
    return replace(program, graph=graph)


def _items(node: fx.Node) -> list[fx.Node]:
    """The nodes that pick from `node`'s result, each before those that pick from it."""
    return [item for user in node.users if is_result(user) for item in [user, *_items(user)]]


def _users(loop: fx.Node) -> set[fx.Node]:
    return {user for item in _items(loop) for user in item.users if not is_result(user)}


def _origin(node: fx.Node) -> fx.Node:
    """The value of which `node` may be a mere copy. Inductor drops such a copy even if the original is overwritten."""
    return _origin(node.all_input_nodes[0]) if len(node.all_input_nodes) == 1 else node


def _store_in_place(source: fx.Node, index: int) -> bool:
    """If output `index` is `source` after some `index_put`s, have those write to it.

    Inductor would find that within one compiled region. Across a collective it would copy the whole buffer, twice.
    """
    out = outputs(source.graph)
    chain = [out[index]]
    while chain[0].target is aten.index_put.default:
        chain.insert(0, chain[0].args[0])
    readers = [(user, write) for old, write in itertools.pairwise(chain) for user in old.users]
    aliased = any(getattr(user.target, "is_view", False) for node in chain for user in node.users)
    if chain[0] is not source or aliased or out.count(chain[-1]) > 1 or any(user > write for user, write in readers):
        return False
    for write in chain[1:]:
        write.target = aten.index_put_.default
        write.replace_all_uses_with(source)
    return True


def _write_in_place(loop: fx.Node, pending: dict[int, fx.Node], exclusive: bool) -> list[int]:
    """Make `loop` overwrite each column that it can, take those outputs off `pending`, and give their indices."""
    end, body, out = loop.graph.output_node(), loop.target.body, outputs(loop.graph)  # type: ignore[union-attr]
    carry, columns, captured = loop.args  # type: Any, Any, Any
    place = {out[i]: i for i in pending if out.count(out[i]) == 1}
    read = [leaf for column in columns if isinstance(column, list) for leaf in column] + [*carry, *captured]
    writes: dict[int, int] = {}
    for j, column in results(loop).items():
        items = [item for _, item in sorted(results(column).items())]
        if j < len(carry) or len(items) != len(column.users) or any(set(item.users) != {end} for item in items):
            continue
        buffers = [pending[place[item]] for item in items if item in place]
        if (
            buffers not in columns
            or len(buffers) != len(items)
            or not all(b.meta["val"].is_contiguous() for b in buffers)
        ):
            continue
        if exclusive and any(set(b.users) != {loop} or read.count(b) > 1 for b in buffers):
            continue
        source = inputs(body)[len(carry) + columns.index(buffers)]
        if any(_origin(value) is source for k, value in enumerate(outputs(body)) if k != j):
            continue
        writes[j] = columns.index(buffers)
        for item in items:
            out[place[item]] = pending.pop(place[item])
    if not writes:
        return []

    end.args = (out,)
    sources = {j: inputs(body)[len(carry) + index] for j, index in writes.items()}
    stored = {j for j, source in sources.items() if _store_in_place(source, j)}
    with body.inserting_before(body.output_node()):
        values = [body.call_function(aten.clone.default, (value,)) for value in outputs(body)]  # they may be views
        for j in sorted(writes.keys() - stored):
            body.call_function(aten.copy_.default, (sources[j], values[j]))
    for j in stored:
        body.erase_node(values[j])
    kept = [j for j in range(len(values)) if j not in writes]
    body.output_node().args = ([values[j] for j in kept],)
    for j, item in results(loop).items():
        if j in writes:
            for dead in reversed([item, *_items(item)]):
                loop.graph.erase_node(dead)
        else:
            item.args = loop, kept.index(j)
    return list(writes.values())


def _commit(
    graph: fx.Graph, buffers: dict[int, fx.Node], pending: dict[int, fx.Node], loops: dict[Any, list[int]]
) -> None:
    """Move `loops`, which write the given columns, and the `pending` copies into a `Commit` at the end of `graph`."""
    out, body = outputs(graph), fx.Graph()
    moved = [node for loop in loops for node in [loop, *_items(loop)]]
    written = {buffer: add_input(body, buffer) for buffer in buffers.values()}
    read: dict[fx.Node, fx.Node] = {}
    env: dict[fx.Node, fx.Node] = {}
    start = body.output([])  # a fixed point before which inputs go, and after which calls do

    def value(node: fx.Node) -> fx.Node:
        if node not in env:
            with body.inserting_before(start):
                env[node] = read[node] = add_input(body, node)
        return env[node]

    node: Any
    for node in moved:
        if node in loops:
            carry, columns, captured = node.args
            columns = [
                fx.map_arg(column, written.__getitem__ if i in loops[node] else value)
                for i, column in enumerate(columns)
            ]
            env[node] = body.call_function(
                node.target, (fx.map_arg(carry, value), columns, fx.map_arg(captured, value))
            )
        else:
            env[node] = body.node_copy(node, value)
    for i, buffer in pending.items():
        if out[i] is not buffer:
            body.call_method("copy_", (written[buffer], value(out[i])))
    others = [i for i, node in enumerate(out) if i not in buffers and isinstance(node, fx.Node)]
    returned = [value(out[i]) for i in others]
    body.erase_node(start)
    body.output(returned)

    with graph.inserting_before(graph.output_node()):
        commit = graph.call_function(Commit(body), (list(written), list(read)))
    new = buffers | {i: pick(commit, j, out[i].meta.get("val")) for j, i in enumerate(others)}
    graph.output_node().args = ([new.get(i, node) for i, node in enumerate(out)],)
    for node in reversed(moved):
        graph.erase_node(node)
