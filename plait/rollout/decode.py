"""One pass of the sampler through the model: its input as tensors, and the pure function that takes it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from plait import ops, tree
from plait.models import Model, Params
from plait.ops import Cache, Paged
from plait.rollout.scheduler import PAGE_SIZE, SPARE_PAGE, Work


@tree.node
class Tick(tree.Ragged):
    tokens: Tensor  # [tokens]
    layout: Paged
    rows: Tensor  # [rows]: the tokens after which to sample
    temperature: Tensor  # [rows]
    uniform: Tensor  # [rows] float64, as `ops.sample` takes it


def decode(model: Model, params: Params[Tensor], cache: list[Cache], tick: Tick) -> tuple[list[Cache], Tensor, Tensor]:
    """The new cache, the tokens drawn [rows], and their log-probabilities [rows, 1]."""
    hidden, cache = model.hidden(params, tick.tokens, tick.layout, cache)
    logprobs = model.distribution(params, hidden, tick.rows, tick.temperature)
    tokens = ops.sample(logprobs, tick.uniform)
    return cache, tokens, logprobs.gather(-1, tokens[:, None])


def make_tick(work: Work, bucket: Callable[[int], int] = lambda size: size) -> Tick:
    """Lay `work` out on the CPU, with each axis padded to its `bucket`. Takes one random number from each sequence."""

    def padded(size: int) -> int:
        return bucket(max(size, Tick.MIN_SIZE))

    count = padded(sum(len(segment.tokens) for segment in work.segments))
    tokens, positions = np.zeros((2, count), np.int64)
    slots = SPARE_PAGE * PAGE_SIZE + np.arange(count) % PAGE_SIZE
    segments = np.zeros((padded(len(work.segments)), 3), np.int32)
    pages = np.full((len(segments), padded(max(len(s.pages) for s in work.segments))), SPARE_PAGE, np.int32)
    start = 0
    for i, segment in enumerate(work.segments):
        span, places = slice(start, start + len(segment.tokens)), segment.offset + np.arange(len(segment.tokens))
        segments[i] = start, len(segment.tokens), segment.offset
        pages[i, : len(segment.pages)] = segment.pages
        tokens[span], positions[span] = segment.tokens, places
        slots[span] = pages[i, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
        start = span.stop
    segments[len(work.segments) :, 0] = start

    rows = np.arange(padded(len(work.decoding)))
    temperature, uniform = np.ones(len(rows), np.float32), np.full(len(rows), -1.0)
    for i, run in enumerate(work.decoding):
        temperature[i] = run.request.sampling.scoring_temperature
        if run.request.sampling.temperature:
            uniform[i] = run.random.random()

    layout = Paged(*map(torch.tensor, (positions, segments, pages, slots)))
    return Tick(torch.tensor(tokens), layout, *map(torch.tensor, (rows, temperature, uniform)))
