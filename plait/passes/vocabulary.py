"""Turns a fused head into this rank's share of it, where ranks hold parts of the vocabulary."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from plait import ops
from plait.fx.graph import results
from plait.ops import fused, partial
from plait.passes.placement import TOKENS, Placer, has_copies, splits, whole
from plait.sharding import Split
from plait.sharding.splits import on_dim

aten = torch.ops.aten


def _score(placer: Placer, node: fx.Node, hidden: Any, weight: Any, temperature: Any, targets: Any) -> fx.Node:
    """Only four numbers for each row and leaf of the vocabulary cross ranks."""
    tokens, words, leaf = [TOKENS] * (placer.mesh.cp > 1), _words(weight), _leaf(weight)
    hidden, temperature, targets = (placer.move(x, tokens) for x in (hidden, temperature, targets))
    weight = placer.move(weight, words, kept=True)  # the backward pass begins with it
    if not words:
        return _finish(placer, node, placer.call(node.target, (hidden, weight, temperature, targets)), tokens)
    own_targets = placer.compute(aten.sub.Tensor, targets, _first(placer, words[0]))
    like, leaves = _summaries(hidden, weight, words[0])
    own = placer.call(partial.head_summaries, (hidden, weight, temperature, own_targets, leaf), like, (leaves, *tokens))
    return _finish(placer, node, placer.call(partial.head_merge, (placer.move(own, tokens), targets, leaf)), tokens)


def _score_cut(placer: Placer, node: fx.Node, hidden: Any, weight: Any, *per_row: Any) -> fx.Node:
    """A floor needs a whole row, so the weight is gathered, and the ranks that held its parts share the rows."""
    tokens = [TOKENS] * (placer.mesh.cp > 1) + [Split(split.axes, 0, dealt=True) for split in _words(weight)]
    hidden, *rest = (placer.move(x, tokens) for x in (hidden, *per_row))
    return _finish(placer, node, placer.call(node.target, (hidden, placer.move(weight, kept=True), *rest)), tokens)


def _sample(placer: Placer, node: fx.Node, hidden: Any, weight: Any, *per_row: Any) -> fx.Node:
    """Without a cut, only the leaves' summaries cross ranks. With one, the logits do too."""
    words, leaf = _words(weight), _leaf(weight)
    hidden, temperature, *rest = (placer.move(x) for x in (hidden, *per_row))
    weight = placer.move(weight, words, kept=True)
    if not words:
        return _finish(placer, node, placer.call(node.target, (hidden, weight, temperature, *rest)))
    both, (like, leaves) = (
        placer.call(partial.head_logits, (hidden, weight, temperature, leaf)),
        _summaries(hidden, weight, words[0]),
    )
    logits = placer.call(operator.getitem, (both, 0), _floats(hidden, whole(weight).shape[0]), [on_dim(words[0], 1)])
    summaries = placer.move(placer.call(operator.getitem, (both, 1), like, [leaves]))
    if node.target is fused.cut_sample:
        return _finish(placer, node, placer.call(partial.cut_draw, (placer.move(logits), summaries, *rest, leaf)))
    drawn = placer.call(
        partial.head_draw, (logits, summaries, *rest, _first(placer, words[0]), leaf), _floats(hidden, 2)
    )
    drawn = placer.total(drawn, placer.mesh.group(*words[0].axes), _floats(hidden, 2), ())
    token = placer.compute(aten.to.dtype, placer.compute(aten.select.int, drawn, 1, 0), torch.int64)
    outputs = token, placer.compute(aten.slice.Tensor, drawn, 1, 1)
    for index, old in results(node).items():
        old.replace_all_uses_with(outputs[index])
    return node


def _finish(placer: Placer, node: fx.Node, made: fx.Node, tokens: Sequence[Split] = ()) -> fx.Node:
    """The loss gets whole results, so that it may mix a sequence's tokens as it likes."""
    for index, old in sorted(results(node).items()):
        old.replace_all_uses_with(placer.move(placer.call(operator.getitem, (made, index), whole(old), tokens)))
    return node


def _leaf(weight: fx.Node) -> int:
    return ops.vocabulary_leaf(whole(weight).shape[0])


def _words(weight: fx.Node) -> list[Split]:
    """The split of the vocabulary, if there is one into whole leaves."""
    size, found = whole(weight).shape[0], [s for s in splits(weight) if s.dim == 0 and s.parts and not has_copies(s)]
    return [s for s in found if all(start % _leaf(weight) == 0 or start == size for start, _ in s.parts or ())]


def _first(placer: Placer, words: Split) -> int:
    return (words.parts or ())[placer.mesh.group(*words.axes).index][0]


def _summaries(hidden: fx.Node, weight: fx.Node, words: Split) -> tuple[Tensor, Split]:
    """Their type on one device, and their split."""
    leaf = _leaf(weight)
    parts = tuple((-(-a // leaf), -(-b // leaf)) for a, b in words.parts or ())
    return _floats(hidden, -(-whole(weight).shape[0] // leaf), 4), replace(words, dim=1, parts=parts)


def _floats(hidden: fx.Node, *shape: int) -> Tensor:
    return ops.widen(whole(hidden)).new_empty(whole(hidden).shape[0], *shape)


RULES: dict[Any, Callable[..., fx.Node]] = {
    fused.head_logprobs: _score,
    fused.cut_logprobs: _score_cut,
    fused.head_sample: _sample,
    fused.cut_sample: _sample,
}
