"""Turns one op into this rank's share of it. Each function here gives the node that takes the op's place."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from plait import ops
from plait.ops import fused, partial
from plait.passes import vocabulary
from plait.passes.experts import is_routed, route
from plait.passes.labels import Rule, rule_of
from plait.passes.placement import TOKENS, Placer, has_copies, ordered, refusal, splits, whole
from plait.sharding import Split
from plait.sharding.splits import Splits, local_shape, on_dim
from plait.torch_private import arguments

aten = torch.ops.aten


def partition(placer: Placer, node: fx.Node) -> fx.Node:
    if is_routed(node):
        return route(placer, node)
    if node.target in SPECIAL:
        return SPECIAL[node.target](placer, node, *arguments(node))
    if (rule := rule_of(node)) is None:
        if any(not split.stored for source in node.all_input_nodes for split in splits(source)):
            placer.note(f"{node.target} has no sharding rule, so its operands are gathered")
        _place_operands(placer, node, {})
        return node

    claims = _claims(placer, node, rule)
    wanted = {i: _spread(claims, labels) for i, labels in rule.operands.items()}
    how, summed = _spread(claims, rule.result), [split for label, split in claims if label in list(rule.summed)]
    if node.target is ops.linear:
        wanted[2] = () if summed else _spread(claims, "n")
    _place_operands(placer, node, wanted)
    if not summed:
        return placer.settle(node, how)
    group = placer.mesh.group(*(axis for split in summed for axis in split.axes))
    if node.target is ops.linear:
        return _row_parallel(placer, node, summed[0], how, *arguments(node))
    if node.target is aten.embedding.default:
        return placer.total(_lookup(placer, summed[0], *arguments(node)), group, whole(node), how)
    own = placer.call(node.target, node.args, whole(node), how)
    own.kwargs = node.kwargs
    return placer.total(own, group, whole(node), how)


def _claims(placer: Placer, node: fx.Node, rule: Rule) -> list[tuple[Hashable, Split]]:
    """The label that each mesh axis splits. Dealt rows yield to fixed parts, and a matmul's input to its weight."""
    operands = [(x, labels) for i, labels in rule.operands.items() for x in _nodes(node.args[i : i + 1])]
    # Where ranks differ in their data, even a scalar may differ, and could not be mixed into a stored part.
    alike = len({splits(x) for x, _ in operands if placer.shared or whole(x).ndim}) == 1
    claims: dict[tuple[str, ...], tuple[Hashable, Split]] = {}
    for x, labels in operands:
        for split in splits(x):
            label, earlier = labels[split.dim], claims.get(split.axes)
            summable = label in list(rule.summed) and not split.dealt and not has_copies(split)
            if label is None or not (label in list(rule.result) or summable):
                continue
            if split.stored and not (alike and (rule.elementwise or summable) and not rule.costly):
                continue
            if earlier and earlier[1].parts and split.parts and earlier[0] != label and rule.elementwise:
                raise refusal(
                    node, "its operands are split along different dimensions. Give both the same logical axes."
                )
            if not earlier or (split.parts and (earlier[1].dealt or earlier[0] != label)):
                claims[split.axes] = label, split
    if rule.costly and placer.mesh.cp > 1 and TOKENS.axes not in claims:
        sizes = next(iter(whole(node))).shape if isinstance(whole(node), list | tuple) else whole(node).shape
        for label, size in zip(rule.result, sizes, strict=True):
            if label is not None and str(size) in placer.tokens:
                claims.setdefault(TOKENS.axes, (label, TOKENS))
    fixed = [label for label, split in claims.values() if split.parts]
    lost = {labels[s.dim] for x, labels in operands for s in splits(x) if s.parts} - set(fixed)
    return [(label, s) for label, s in claims.values() if s.parts or label not in (fixed if s.dealt else lost)]


def _spread(claims: list[tuple[Hashable, Split]], labels: Sequence[Hashable]) -> Splits:
    return ordered([on_dim(split, list(labels).index(label)) for label, split in claims if label in list(labels)])


def _nodes(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(value, found.append)
    return found


def _place_operands(placer: Placer, node: fx.Node, wanted: dict[int, Splits]) -> None:
    """Spread the arguments at the `wanted` positions so, and gather all others."""
    kept = node.target is aten.embedding.default  # its backward pass needs no table

    def placed(value: Any, how: Splits = ()) -> Any:
        return fx.map_arg(value, lambda x: placer.move(x, how, kept) if isinstance(whole(x), Tensor) else x)

    node.args = tuple(placed(value, wanted.get(i, ())) for i, value in enumerate(node.args))
    node.kwargs = placed(node.kwargs)


def _row_parallel(
    placer: Placer, node: fx.Node, split: Split, how: Splits, x: Any, weight: Any, bias: Any, leaves: int
) -> fx.Node:
    """A rank's leaves make as many whole subtrees of `pairwise`'s as their number has odd factors."""
    group, like = placer.mesh.group(*split.axes), whole(node)
    own = leaves // group.size
    if leaves % group.size or len({stop - start for start, stop in split.parts or ()}) > 1:
        placer.note(f"a linear of {leaves} leaves is summed over {group.size} ranks, so its bits depend on the layout")
        own = 1
    subtree = own & -own
    wide = ops.widen(like)
    terms = placer.call(partial.linear_terms, (x, weight, subtree, own // subtree), wide.tile(own // subtree), how)
    total = placer.total(terms, group, like if bias is None else wide, how, own // subtree)
    if bias is None:
        return total
    biased = placer.call(aten.add.Tensor, (total, bias), wide, splits(total))
    return placer.call(aten.to.dtype, (biased, like.dtype), like, splits(total))


def _lookup(placer: Placer, split: Split, weight: Any, indices: Any, *options: Any) -> fx.Node:
    """The rows that this rank holds, and zeros for the others."""
    start, stop = (split.parts or ())[placer.mesh.group(*split.axes).index]
    if start == stop:
        weight = placer.compute(aten.constant_pad_nd.default, weight, [0, 0, 0, 1])
    own = placer.compute(aten.sub.Tensor, indices, start)
    rows = placer.compute(aten.clamp.default, own, 0, max(stop - start - 1, 0))
    held = placer.compute(aten.unsqueeze.default, placer.compute(aten.eq.Tensor, rows, own), -1)
    return placer.compute(aten.mul.Tensor, placer.compute(aten.embedding.default, weight, rows, *options), held)


def _reshape(placer: Placer, node: fx.Node, x: fx.Node, *_: Any) -> fx.Node:
    """A split survives if its dimension begins at the same stride afterwards, and its parts end on whole rows."""
    before, after = whole(x).shape, whole(node).shape

    def carried(split: Split) -> Split | None:
        outer, inner = math.prod(before[: split.dim]), math.prod(before[split.dim + 1 :])
        for dim, size in enumerate(after):
            if str(math.prod(after[:dim])) != str(outer) or str(size) == "1" or split.stored:
                continue
            if str(size) == str(before[split.dim]):
                return on_dim(split, dim)
            unit = math.prod(after[dim + 1 :])
            edges = [edge for part in split.parts or () for edge in part]
            if edges and isinstance(inner * unit, int) and not any(edge * inner % unit for edge in edges):
                return Split(
                    split.axes, dim, tuple((a * inner // unit, b * inner // unit) for a, b in split.parts or ())
                )
        return None

    kept = {split: new for split in splits(x) if (new := carried(split))}
    how = ordered(list(kept.values()))
    if not how:
        _place_operands(placer, node, {})
        return node
    sizes = local_shape(after, how, placer.mesh)
    inferred = sum(not isinstance(size, int) for size in sizes) == 1 and "0" not in map(str, sizes)
    shape = [size if isinstance(size, int) else -1 if inferred else placer.size(size) for size in sizes]
    return placer.call(aten.reshape.default, (placer.move(x, list(kept)), shape), whole(node), how)


def _attention(placer: Placer, node: fx.Node, q: Any, k: Any, v: Any, *rest: Any) -> fx.Node:
    """Heads are split as the queries' are. Queries are dealt out, and each rank reads all the keys."""
    heads, kv_heads = _heads(q, k)
    tokens = (
        [TOKENS] if placer.mesh.cp > 1 and node.target in (fused.rope_attention, fused.paged_rope_attention) else []
    )
    wanted: dict[int, Any] = {0: (*heads, *tokens), 1: kv_heads, 2: kv_heads}
    group = placer.mesh.group("cp")
    if tokens and node.target is fused.rope_attention:
        q_weight, k_weight, eps, cos, sin, *layout = rest
        k_weight, cos, sin = k_weight and placer.move(k_weight), placer.move(cos, tokens), placer.move(sin, tokens)
        own = placer.move(k, (*kv_heads, *tokens))
        k = placer.call(fused.norm_rope, (own, k_weight, eps, cos, sin), whole(k), splits(own))
        node.target, node.kwargs = partial.dealt_rope_attention, {}
        node.args = q, k, v, q_weight, eps, cos, sin, *layout, group.index, group.size
    elif tokens:
        node.args, node.kwargs = (q, k, v, *rest[:-2], group.index, group.size), {}
    _place_operands(placer, node, wanted | dict.fromkeys([5, 6] if tokens else [], tuple(tokens)))
    return placer.settle(node, wanted[0])


def _heads(q: fx.Node, k: fx.Node) -> tuple[Splits, Splits]:
    """The queries' split of heads and the one that it needs of k, unless a rank would get unequal groups."""
    size = whole(q).shape[1] // whole(k).shape[-2]
    for split in splits(q):
        if split.dim == 1 and split.parts:
            parts = tuple((start // size, -(-stop // size)) for start, stop in split.parts)
            fits = [
                b - a == 1 or (start, stop) == (a * size, b * size)
                for (start, stop), (a, b) in zip(split.parts, parts, strict=True)
            ]
            if all(fits) and all(start < stop for start, stop in split.parts):
                return (split,), (Split(split.axes, whole(k).ndim - 2, parts),) if len(set(parts)) > 1 else ()
    return (), ()


_RESHAPES = (
    *(aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.flatten.using_ints, aten.unflatten.int),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.default, aten.view_as.default),
)
ATTENTIONS = ops.attention, ops.paged_attention, fused.rope_attention, fused.paged_rope_attention
SPECIAL: dict[Any, Callable[..., fx.Node]] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(ATTENTIONS, _attention),
    **vocabulary.RULES,
}
