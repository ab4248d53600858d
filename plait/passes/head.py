"""Fuses the head with what reads its log-probabilities, so that tokens × vocabulary logits never exist."""

from typing import Any, NamedTuple

import torch
from torch import fx

from plait import ops
from plait.fx import Program
from plait.fx.graph import pick
from plait.ops import batched, fused
from plait.passes.matching import Miss, emit, explaining, insert, learned, match, movable, name, shape, value
from plait.passes.spelling.views import aten, is_last, is_tensor, uncast

_PICKS = (aten.slice.Tensor, aten.select.int, aten.index_select.default)
_RESHAPES = (aten.view.default, aten.reshape.default)


class _Head(NamedTuple):
    """`log_softmax(steps(hidden @ weight.T) / temperature)`, where the steps only choose and arrange rows."""

    product: fx.Node
    hidden: fx.Node
    weight: fx.Node
    steps: list[fx.Node]
    temperature: fx.Node | float
    cut: fx.Node | None  # of an `ops.truncate` just before the `log_softmax`,
    spared: fx.Node | None  # and its targets

    def operands(self, last: Any) -> tuple[Any, ...]:
        return self.hidden, self.weight, self.temperature, *([self.cut] if self.cut else []), last


def fuse_head(program: Program) -> Program:
    """Find `log_softmax(linear(hidden, weight) / temperature)` that is read only by a gather, an entropy or a draw."""
    return program.rewrite("fuse_head", explaining(_rule))


def _rule(logprobs: fx.Node) -> str | None:
    gathers = [user for user in logprobs.users if match(user, aten.gather.default)[:1] == [logprobs]]
    if not match(logprobs, aten.log_softmax.int) or not gathers:
        return None
    head, gather = _head(logprobs), gathers[0]
    _, dim, index, _ = match(gather, aten.gather.default)
    draws = [user for user in logprobs.users if match(user, ops.sample)]
    entropy = _entropy(logprobs)
    if others := [user for user in logprobs.users if user not in (gather, *draws, *entropy[:2])]:
        raise Miss(f"{name(others[0])} reads it too")
    if not is_last(dim, logprobs) or shape(index) != [*shape(logprobs)[:-1], "1"] or "0" in shape(index):
        raise Miss("the gather does not take one token from each row")
    if not movable([head.product, gather, *draws, *entropy]):
        raise Miss("a tensor is written between the linear and the gather")

    if head.cut and not (_is_packed(head, logprobs) and (not head.spared if draws else _spares(head, index))):
        raise Miss("a cut is fused only with a temperature for each row, and with the gather's tokens as its targets")

    if not draws:
        op = fused.cut_logprobs if head.cut else fused.head_logprobs
        first_use = min([gather, *(entropy[-1].users if entropy else ())])
        if index > first_use:
            raise Miss("its entropy is used before the targets are known")
        if _is_packed(head, logprobs):
            _fuse(first_use, op, head.operands(index), [gather, *entropy[-1:]])
        else:
            _fuse_batched(first_use, head, index, [gather, *entropy[-1:]])
        return ("cut_logprobs" if head.cut else "head_logprobs") + " with entropy" * bool(entropy)
    drawn = len(draws) == 1 and match(index, aten.unsqueeze.default) in ([draws[0], 1], [draws[0], -1])
    if not drawn or entropy or learned(logprobs) or not _is_packed(head, logprobs):
        raise Miss("a draw is fused only with its own log-probability, a temperature for each row, and no gradient")
    _fuse(
        draws[0],
        fused.cut_sample if head.cut else fused.head_sample,
        head.operands(draws[0].args[1]),
        [draws[0], gather],
    )
    return "cut_sample" if head.cut else "head_sample"


def _spares(head: _Head, index: fx.Node) -> bool:
    while args := match(index, aten.unsqueeze.default, aten.view_as.default, *_RESHAPES):
        if (index := args[0]) is head.spared:
            break
    return index is head.spared


def _head(logprobs: fx.Node) -> _Head:
    logits, dim, _ = match(logprobs, aten.log_softmax.int)
    if not is_last(dim, logprobs):
        raise Miss("it is not over the last axis")
    logits, cut, spared = match(logits, ops.truncate) or (logits, None, None)
    steps: list[fx.Node] = []
    temperatures: list[Any] = []
    dtype = min(value(logits).dtype, value(logprobs).dtype, key=lambda dtype: dtype.itemsize)
    while True:
        if (args := match(logits, aten.to.dtype)) and _widens(args[0], logits):
            logits = args[0]
        elif (earlier := uncast(logits, dtype)) is not logits:
            logits = earlier
        elif not temperatures and (temperature := _temperature(logits, bool(steps))) is not None:
            temperatures.append(temperature)
            logits = logits.args[0]
        elif _arranges_rows(logits):
            steps.insert(0, logits)
            logits = logits.args[0]
        else:
            break
    hidden, weight = _product(logits)
    if dtype.itemsize < value(logits).dtype.itemsize or value(logprobs).dtype.itemsize > max(4, value(logits).itemsize):
        raise Miss("it is not computed in the precision of the linear, or in float32")
    return _Head(logits, hidden, weight, steps, (*temperatures, 1.0)[0], cut, spared)


def _widens(before: fx.Node, after: fx.Node) -> bool:
    return value(before).is_floating_point() and value(after).dtype == torch.float32 and value(before).itemsize < 4


def _temperature(node: fx.Node, rearranged: bool) -> fx.Node | float | None:
    if not (args := match(node, aten.div.Tensor, aten.mul.Tensor)):
        return None
    by, divides = args[1], node.target is aten.div.Tensor
    if isinstance(by, int | float):
        return None if by <= 0 else float(by) if divides else 1 / by
    if not divides or not is_tensor(by):
        return None
    if learned(by):
        raise Miss("its temperature is learned")
    if shape(by)[-1:] not in ([], ["1"]) or shape(args[0]) != shape(node) or (rearranged and shape(by)):
        raise Miss("its temperature is not one number for each row")
    return by


def _arranges_rows(node: fx.Node) -> bool:
    if args := match(node, *_PICKS):
        return not is_last(args[1], args[0])
    if args := match(node, aten.flatten.using_ints):
        return not is_last(args[2], args[0])
    args = match(node, *_RESHAPES)
    return bool(args) and shape(args[0])[-1:] == shape(node)[-1:] and shape(node)[-1].isdigit()


def _product(node: fx.Node) -> tuple[fx.Node, fx.Node]:
    if args := match(node, ops.linear):
        if args[2:] != [None, 1]:
            raise Miss("the linear has a bias" if args[2] else "the linear is cut into leaves")
        return args[0], args[1]
    if args := match(node, aten.matmul.default):
        turned = match(args[1], aten.t.default, aten.numpy_T.default, aten.mT.default)
        if turned and value(turned[0]).ndim == 2 and movable([args[1], node]):
            return args[0], turned[0]
    raise Miss(f"its input comes from {name(node)}, and not from a linear")


def _is_packed(head: _Head, logprobs: fx.Node) -> bool:
    """Whether the operands and the results are those of the fused ops already."""
    return (
        not head.steps
        and isinstance(head.temperature, fx.Node)
        and shape(head.temperature) == [shape(logprobs)[0], "1"]
        and value(logprobs).ndim == 2
        and value(logprobs).itemsize >= 4
    )


def _entropy(logprobs: fx.Node) -> list[fx.Node]:
    """The nodes of `-(logprobs.exp() * logprobs).sum(-1)`, if no part of it is used elsewhere."""
    chain = [user for user in logprobs.users if match(user, aten.exp.default)][:1]
    while chain and len(chain) < 4 and len(chain[-1].users) == 1:
        chain += chain[-1].users
    if len(chain) < 4:
        return []
    exp, product, total, negated = chain
    summed = match(total, aten.sum.dim_IntList)[1:] in ([[dim], False, None] for dim in (-1, value(exp).ndim - 1))
    multiplied = match(product, aten.mul.Tensor) in ([exp, logprobs], [logprobs, exp])
    return chain if multiplied and summed and match(negated, aten.neg.default) else []


def _fuse(at: fx.Node, op: Any, args: tuple[Any, ...], replaced: list[fx.Node]) -> None:
    node = insert(at, op, args)
    node.meta["source"] = replaced[0].meta["source"]
    for i, old in enumerate(replaced):
        old.replace_all_uses_with(pick(node, i, value(old)))


def _fuse_batched(at: fx.Node, head: _Head, index: fx.Node, replaced: list[fx.Node]) -> None:
    """The steps choose the rows of the hidden states instead, and the fused op gets those as one axis."""
    hidden = head.hidden
    for step in head.steps:
        rest = match(step, step.target)[1:]
        if step.target in _RESHAPES:
            hidden = emit(at, aten.reshape.default, hidden, [*rest[0][:-1], value(hidden).shape[-1]])
        else:
            hidden = emit(at, step.target, hidden, *rest)  # type: ignore[arg-type]
    rows, targets = (emit(at, batched.pack_rows, x) for x in (hidden, index))
    temperature = emit(at, batched.per_row, head.temperature, index, value(rows).dtype)
    node = emit(at, fused.head_logprobs, rows, head.weight, temperature, targets)
    node.meta["source"] = replaced[0].meta["source"]
    for i, old in enumerate(replaced):
        result = pick(node, i, value(node)[i])
        old.replace_all_uses_with(emit(at, batched.unpack_rows, result, index, value(old).dtype))
