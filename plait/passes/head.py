"""Fuses the head with what reads its log-probabilities, so that tokens × vocabulary logits never exist."""

from typing import Any

import torch
from torch import fx

from plait import ops
from plait.fx import Program
from plait.fx.graph import pick
from plait.ops import fused
from plait.passes.matching import insert, learned, match, movable, value

aten = torch.ops.aten


def fuse_head(program: Program) -> Program:
    """Find `log_softmax(linear(hidden, weight) / temperature)` that is read only by a gather, an entropy or a draw."""
    return program.rewrite("fuse_head", _rule)


def _rule(logprobs: fx.Node) -> str | None:
    if not (head := _head(logprobs)):
        return None
    first, *operands = head
    gathers = [user for user in logprobs.users if _is_gather(user, logprobs)]
    draws = [user for user in logprobs.users if match(user, ops.sample)]
    entropy = _entropy(logprobs)
    if len(gathers) != 1 or set(logprobs.users) != {*gathers, *draws, *entropy[:2]}:
        return None
    gather, index = gathers[0], match(gathers[0], aten.gather.default)[2]
    if not movable([first, gather, *draws, *entropy]):
        return None

    if not draws:
        first_use = min([gather, *(entropy[-1].users if entropy else ())])
        if index > first_use:
            return None
        _fuse(first_use, fused.head_logprobs, (*operands, index), [gather, *entropy[-1:]])
        return "head_logprobs" + " with entropy" * bool(entropy)
    drawn = len(draws) == 1 and match(index, aten.unsqueeze.default) in ([draws[0], 1], [draws[0], -1])
    if drawn and not entropy and not learned(logprobs):
        _fuse(draws[0], fused.head_sample, (*operands, draws[0].args[1]), [draws[0], gather])
        return "head_sample"
    return None


def _head(logprobs: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node, fx.Node] | None:
    """The linear node, then its hidden states [rows, width] and weight, and the temperature [rows, 1]."""
    softmax = match(logprobs, aten.log_softmax.int)
    if not softmax or value(logprobs).ndim != 2 or softmax[1] not in (1, -1) or softmax[2] is not None:
        return None
    if not (scaled := match(softmax[0], aten.div.Tensor)) or not isinstance(scaled[1], fx.Node):
        return None
    logits, temperature = scaled
    if (cast := match(logits, aten.to.dtype)) and cast[1] == torch.float32:
        logits = cast[0]
    linear = match(logits, ops.linear)
    if not linear or linear[2:] != [None, 1] or value(linear[0]).ndim != 2:
        return None
    per_row = _shape(temperature) == [_shape(linear[0])[0], "1"] and not learned(temperature)
    if not per_row or value(logprobs).dtype != torch.promote_types(value(logits).dtype, torch.float32):
        return None
    return logits, linear[0], linear[1], temperature


def _shape(node: fx.Node) -> list[str]:
    return [str(size) for size in value(node).shape]


def _is_gather(node: fx.Node, logprobs: fx.Node) -> bool:
    args = match(node, aten.gather.default)
    return bool(args) and args[1] in (1, -1) and _shape(args[2]) == [_shape(logprobs)[0], "1"]


def _entropy(logprobs: fx.Node) -> list[fx.Node]:
    """The nodes of `-(logprobs.exp() * logprobs).sum(-1)`, if no part of it is used elsewhere."""
    chain = [user for user in logprobs.users if match(user, aten.exp.default)][:1]
    while chain and len(chain) < 4 and len(chain[-1].users) == 1:
        chain += chain[-1].users
    if len(chain) < 4:
        return []
    exp, product, total, negated = chain
    summed = match(total, aten.sum.dim_IntList)[1:] in ([[-1], False, None], [[1], False, None])
    multiplied = match(product, aten.mul.Tensor) in ([exp, logprobs], [logprobs, exp])
    return chain if multiplied and summed and match(negated, aten.neg.default) else []


def _fuse(at: fx.Node, op: Any, args: tuple[Any, ...], replaced: list[fx.Node]) -> None:
    node = insert(at, op, args)
    node.meta["source"] = replaced[0].meta["source"]
    for i, old in enumerate(replaced):
        old.replace_all_uses_with(pick(node, i, value(old)))
