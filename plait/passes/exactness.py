"""Names each op on the way to a log-probability whose bits are not known to be independent of the batch."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import SymFloat, SymInt, fx

from plait import tree
from plait.errors import PlaitError
from plait.fx import Program
from plait.fx.gradient import Gradient
from plait.fx.graph import Region, has_effect, inputs, outputs
from plait.fx.program import Note
from plait.ops import batched
from plait.ops.library import Eager
from plait.passes.matching import match, name, op_name, source
from plait.sharding.collectives import collective_of

# Where log-probabilities are made.
ENDS = {
    "head_logprobs",
    "head_sample",
    "head_merge",
    "head_draw",
    "cut_logprobs",
    "cut_sample",
    "cut_draw",
    "log_softmax",
    "_log_softmax",
    "logsumexp",
    "cross_entropy_loss",
}

# PyTorch's ops that move values, or round each one correctly; and those of the exponential, which is always vectorised.
_MOVES = """alias cat chunk clone concat constant_pad_nd contiguous copy detach embedding expand expand_as flatten full
    full_like gather index index_put index_select lift_fresh_copy masked_fill mT narrow new_full new_ones new_zeros
    numpy_T ones ones_like permute repeat repeat_interleave reshape reshape_as select slice split split_with_sizes
    squeeze stack t transpose unbind unflatten unsqueeze view view_as where zeros zeros_like _unsafe_view"""
_ROUNDS = "abs add clamp div maximum minimum mul neg relu rsub sqrt square sub to _to_copy type_as exp sigmoid silu"
_INVARIANT = {*_MOVES.split(), *_ROUNDS.split()}


class Doubt(NamedTuple):
    op: str
    source: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op} at {self.source} {self.reason}"


def check_exactness(program: Program, strict: bool = False) -> Program:
    """Note each of `doubts(program)`; `strict` refuses them."""
    found = doubts(program)
    if strict and found:
        more = f", and so may {len(found) - 1} more ops, which `lower` lists without strict" * (len(found) > 1)
        raise PlaitError(f"{found[0]}. It may change a log-probability's bits{more}.")
    return replace(program, notes=(*program.notes, *(Note("check_exactness", str(doubt)) for doubt in found)))


def doubts(program: Program) -> list[Doubt]:
    """In the program's order. Its kernels must have been selected."""
    upstream = _upstream(program)
    found = (
        Doubt(op_name(node), source(node), reason)
        for node in program.nodes()
        if node in upstream and (reason := _reason(node))
    )
    return list(dict.fromkeys(found))


def _upstream(program: Program) -> set[fx.Node]:
    """The ends, and all that they read: across regions, and through writes to the memory that they read."""
    nodes = list(program.nodes())
    owners = {each: node for node in nodes if isinstance(node.target, Region) for each in inputs(node.target.body)}
    writes = [node for node in nodes if node.op == "call_function" and has_effect(node)]

    def reads(node: fx.Node) -> Iterator[Any]:
        yield from node.all_input_nodes
        yield from (write for write in writes if write.graph is node.graph and _memory(write) & _memory(node))
        if isinstance(node.target, Region):
            yield from outputs(node.target.body)
        if owner := owners.get(node):
            # A loop's body also reads what its last trip gave, but a gradient's does not.
            yield from owner.all_input_nodes if isinstance(owner.target, Gradient) else [owner]

    stack, found = [node for node in nodes if node.op == "call_function" and op_name(node) in ENDS], set()
    while stack:
        if isinstance(node := stack.pop(), fx.Node) and node not in found:
            found.add(node)
            stack += reads(node)
    return found


def _memory(node: fx.Node) -> set[Any]:
    return {x.untyped_storage() for x in tree.tensors(node.meta.get("val"))}


def _reason(node: fx.Node) -> str | None:
    if kernel := node.meta.get("kernel"):
        return None if kernel.invariant else f"runs as {kernel.name}, which is declared to depend on the batch"
    if node.op != "call_function" or node.target is operator.getitem or isinstance(node.target, Eager):
        exact = getattr(collective_of(node.target), "exact", True)
        return None if exact else "adds in an order that follows the size of the batch"
    if getattr(node.target, "__module__", None) == batched.__name__ or _is_number(node):
        return None
    if getattr(node.target, "namespace", None) == "plait":
        return "has no kernel"
    if (
        torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        and name(node) != "scaled_dot_product_attention"
    ):
        return "draws random numbers"
    if node.meta.get("val") is not None and not any(
        x.is_floating_point() or x.is_complex() for x in tree.tensors(node.meta["val"])
    ):
        return None  # whole numbers are exact in any order
    plain = name(node).removesuffix("_") if getattr(node.target, "namespace", None) == "aten" else None
    if plain not in _INVARIANT or (plain == "index_put" and match(node, node.target)[3]):
        return "is not known to be batch-invariant"
    if plain in _ROUNDS.split() and any(map(_is_number, node.all_input_nodes)):
        return "computes with a size of the batch"
    return None


def _is_number(node: fx.Node) -> bool:
    """A size, or Python's arithmetic on sizes."""
    if "val" not in node.meta and node.op == "call_function" and not hasattr(node.target, "namespace"):
        return all(map(_is_number, node.all_input_nodes))
    return isinstance(node.meta.get("val"), SymInt | SymFloat | int | float)
