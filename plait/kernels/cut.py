"""The head under top-k and top-p, on every target.

A word's mass is `exp(logit - peak)`, rounded down to a whole number of `1 / SCALE`. Whole numbers add up alike in any
order, so a row's floor, denominator and draw follow from its logits alone, however a kernel goes through them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import ops
from plait.kernels import head

SCALE = 2.0**40  # the masses of 8 million words fit in int64


class Parts(NamedTuple):
    """What a target provides. The first three are its kernels for `head_logits`, `head_merge` and `head_draw`.

    `sift(logits, cut, uniform)` gives float32 [rows, 2]: floor and peak; and int64 [rows, 3]: the kept words' Σ mass,
    their Σ mass × (peak - logit), and the first of them at which the running mass passes `uniform` of the whole.
    `slopes` computes `logit_gradients`.
    """

    logits: Callable[..., Any]
    merge: Callable[..., Any]
    draw: Callable[..., Any]
    sift: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    slopes: Callable[[Tensor, Tensor, Tensor, torch.dtype], Tensor]
    rows: int  # whose logits exist at a time; the backward pass holds one leaf of 16 times as many


def draw(parts: Parts, logits: Tensor, summaries: Tensor, cut: Tensor, uniform: Tensor, leaf: int) -> Any:
    plain, (bounds, sums) = parts.draw(logits, summaries, uniform, 0, leaf), parts.sift(logits, cut, uniform)
    tokens = torch.where(_is_whole(cut) | (uniform[:, None] < 0), plain[:, :1].long(), sums[:, 2:])
    logprobs = _normalise(logits.gather(1, tokens), bounds, sums)[0]
    return tokens.view(-1), _or_plain(logprobs, plain[:, 1:], cut)


def score(parts: Parts, hidden: Tensor, weight: Tensor, temperature: Tensor, cut: Tensor, targets: Tensor) -> Any:
    """As `empty_scores`."""
    leaf, (logprobs, entropy, saved) = ops.vocabulary_leaf(len(weight)), empty_scores(hidden)
    for rows in _blocks(len(hidden), parts.rows):
        logits, summaries = parts.logits(hidden[rows], weight, temperature[rows], leaf)
        bounds, sums = parts.sift(logits, cut[rows], logits.new_zeros(len(logits), dtype=torch.float64))
        summaries[..., 3] = logit = logits.gather(1, targets[rows])
        del logits  # before the next ones are allocated
        own, total, moment = _normalise(logit, bounds, sums)
        logprobs[rows] = _or_plain(own, parts.merge(summaries, targets[rows], leaf)[0], cut[rows])
        entropy[rows, None] = total.log() + moment / total
        saved[rows] = torch.cat([bounds, total, moment], 1)
    return logprobs, entropy, saved


def backward(
    parts: Parts, hidden: Tensor, weight: Tensor, frozen: bool, temperature: Tensor, targets: Tensor, terms: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `hidden` and, unless it is `frozen`, of `weight`. The logits come again with the same bits."""
    leaf, d_hidden = ops.vocabulary_leaf(len(weight)), hidden.new_zeros(hidden.shape, dtype=torch.float32)
    d_weight = head.empty_gradients(hidden, weight, frozen)[1].zero_()
    for rows in _blocks(len(hidden), 16 * parts.rows):
        for words in _blocks(len(weight), leaf):
            logits = parts.logits(hidden[rows], weight[words], temperature[rows], leaf)[0]
            slopes = parts.slopes(logits, targets[rows] - words.start, terms[rows], hidden.dtype)
            d_hidden[rows] += slopes @ weight[words]
            if not frozen:
                d_weight[words].addmm_(slopes.T, hidden[rows])
            del logits, slopes
    return d_hidden.to(hidden.dtype), d_weight


def gradient(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """For `opaque`, given a target's opaque `backward`."""

    def of_scores(grads: Any, outputs: Any, hidden: Tensor, weight: Tensor, temperature: Tensor, *rest: Any) -> Any:
        floor, peak, total, moment = outputs[2].split(1, 1)
        d_logprob, d_entropy = (0 * total if grad is None else grad.reshape(-1, 1) / temperature for grad in grads[:2])
        constant = -(d_logprob + d_entropy * moment / total) / total
        terms = torch.cat([floor, peak, constant, -d_entropy / total, d_logprob], 1)
        return run_backward(hidden, weight, not weight.requires_grad, temperature, rest[-1], terms)

    return of_scores


def logit_gradients(logits: Tensor, targets: Tensor, terms: Tensor, dtype: torch.dtype) -> Tensor:
    """For terms (floor, peak, a, b, c) and s = logit - peak: `exp(s) (a + b s)` if it is kept, + c at the target."""
    floor, peak, a, b, c = terms.split(1, 1)
    place = targets.clamp(0, logits.shape[1] - 1)
    dropped = (logits < floor).scatter_(1, place, (place != targets) & (logits.gather(1, place) < floor))
    slopes = torch.addcmul(a, b, logits.sub_(peak)).mul_(logits.exp_()).masked_fill_(dropped, 0)
    return slopes.scatter_add_(1, place, c * (place == targets)).to(dtype)


def _normalise(logit: Tensor, bounds: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A word's log-probability, and `sift`'s two sums as floats. A word below the floor joins those above it."""
    shifted, (total, moment) = logit - bounds[:, 1:], (sums[:, :2].float() / SCALE).split(1, 1)
    extra = shifted.exp().where(logit < bounds[:, :1], 0)
    return shifted - (total + extra).log(), total + extra, moment - extra * shifted


def _is_whole(cut: Tensor) -> Tensor:
    return (cut[:, :1] <= 0) & (cut[:, 1:] >= 1)


def _or_plain(logprobs: Tensor, plain: Tensor, cut: Tensor) -> Tensor:
    """A row without a cut has the bits that it has in a batch without one. And no NaN is cut away."""
    return torch.where(_is_whole(cut) | plain.isnan(), plain, logprobs)


def _blocks(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def empty_scores(hidden: Tensor, *_: object) -> tuple[Tensor, ...]:
    """The log-probabilities [rows, 1], the entropies [rows], and each row's floor, peak and two sums."""
    return tuple(hidden.new_empty(hidden.shape[0], *shape, dtype=torch.float32) for shape in ([1], [], [4]))


def empty_draws(logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape[0], dtype=torch.int64), logits.new_empty(logits.shape[0], 1)
