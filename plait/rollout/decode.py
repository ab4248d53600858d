"""One pass of a sampler through the model: its input as tensors, and the pure function that takes it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait import ops, tree
from plait.models import Model, Params
from plait.ops import Cache, Paged

PAGE_SIZE = 16
SPARE_PAGE = 0  # padding tokens are written here


class Segment(NamedTuple):
    """Consecutive tokens of a sequence, from position `offset` on."""

    tokens: Sequence[int]
    offset: int
    pages: list[int]
    draw: tuple[float, float] | None = None  # to sample after the last token: the temperature and the random number
    cut: tuple[float, float] | None = None  # of that draw: `Sampling.cut`


@tree.node
class Tick(tree.Ragged):
    tokens: Tensor  # [tokens]
    layout: Paged
    rows: Tensor  # [rows]: the tokens after which to sample
    temperature: Tensor  # [rows]
    uniform: Tensor  # [rows] float64, as `ops.sample` takes it
    cut: Tensor | None = None  # [rows, 2] float32, as `ops.truncate` takes it, unless no row has one


def decode(
    model: Model, params: Params[Tensor], cache: list[Cache], tick: Tick | tuple[Tick, Tick], record: bool = False
) -> tuple[Any, ...]:
    """The new cache, the tokens drawn [rows], their log-probabilities [rows, 1], and with `record` the tokens' routes.

    For two `halves`, the new cache and then a tuple of the rest for each.
    """
    if isinstance(tick, tuple):
        first = decode(model, params, cache, tick[0], record)
        second = decode(model, params, first[0], tick[1], record)
        return second[0], first[1:], second[1:]
    hidden, cache, chosen = model.forward(params, tick.tokens, tick.layout, cache)
    logprobs = model.distribution(params, hidden, tick.rows, tick.temperature, tick.cut)
    tokens = ops.sample(logprobs, tick.uniform)
    routes = [torch.stack(chosen, 1).short()] if record else []
    return cache, tokens, logprobs.gather(-1, tokens[:, None]), *routes


def halves(work: Sequence[Segment]) -> tuple[list[Segment], list[Segment]]:
    """Two tokens or more, cut in the middle. The second half may read the keys of the first."""
    room, first, second = sum(len(segment.tokens) for segment in work) // 2, [], []
    for segment in work:
        head, tail = segment.tokens[:room], segment.tokens[room:]
        if head:
            first.append(segment._replace(tokens=head, draw=None if tail else segment.draw))
        if tail:
            second.append(segment._replace(tokens=tail, offset=segment.offset + len(head)))
        room -= len(head)
    return first, second


def make_tick(work: Sequence[Segment], bucket: Callable[[int], int] = lambda size: size) -> Tick:
    """Lay `work` out on the CPU, with each axis padded to its `bucket`."""

    def padded(size: int) -> int:
        return bucket(max(size, Tick.MIN_SIZE))

    count = padded(sum(len(segment.tokens) for segment in work))
    tokens, positions = np.zeros((2, count), np.int64)
    slots = SPARE_PAGE * PAGE_SIZE + np.arange(count) % PAGE_SIZE
    segments = np.zeros((padded(len(work)), 3), np.int32)
    pages = np.full((len(segments), padded(max(len(segment.pages) for segment in work))), SPARE_PAGE, np.int32)
    draws, start = [], 0
    for i, segment in enumerate(work):
        span, places = slice(start, start + len(segment.tokens)), segment.offset + np.arange(len(segment.tokens))
        segments[i] = start, len(segment.tokens), segment.offset
        pages[i, : len(segment.pages)] = segment.pages
        tokens[span], positions[span] = segment.tokens, places
        slots[span] = pages[i, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
        start = span.stop
        if segment.draw:
            draws.append((start - 1, *segment.draw))
    segments[len(work) :, 0] = start

    rows, temperature, uniform = zip(*draws, *[(0, 1.0, -1.0)] * (padded(len(draws)) - len(draws)), strict=True)
    cuts = [segment.cut for segment in work if segment.draw]
    cut = [each or ops.NO_CUT for each in cuts] + [(1.0, 1.0)] * (len(rows) - len(cuts))  # padding takes the quickest
    return Tick(
        torch.tensor(tokens),
        Paged(*map(torch.tensor, (positions, segments, pages, slots))),
        torch.tensor(rows),
        torch.tensor(temperature, dtype=torch.float32),
        torch.tensor(uniform, dtype=torch.float64),
        torch.tensor(cut, dtype=torch.float32) if any(cuts) else None,
    )
