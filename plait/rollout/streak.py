"""Several decode steps in a row, in which the device feeds each drawn token back without waiting for the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import tree
from plait.rollout.decode import PAGE_SIZE, SPARE_PAGE, Segment, Tick, make_tick


@tree.node
class Streak:
    """Row i of everything is one sequence."""

    tick: Tick  # the next one
    step: Tensor  # [1]: how many are done
    uniforms: Tensor  # [steps, rows] float64
    lengths: Tensor  # [rows]: the steps that a sequence has pages for. Later ones give it tokens of no use
    drawn: Tensor  # [steps, rows, 2] float64: each token and its log-probability


def make_streak(
    work: Sequence[Segment], uniforms: Sequence[Sequence[float]], steps: int, bucket: Callable[[int], int]
) -> Streak:
    """On the CPU, for segments of one token. `uniforms` has each one's random numbers, at most `steps` of them."""
    tick = make_tick(work, bucket)
    table, lengths = np.full((steps, len(tick.rows)), -1.0), np.zeros(len(tick.rows), np.int64)
    for row, own in enumerate(uniforms):
        table[: len(own), row], lengths[row] = own, len(own)
    drawn = torch.zeros(*table.shape, 2, dtype=torch.float64)
    return Streak(tick, torch.zeros(1, dtype=torch.int64), torch.from_numpy(table), torch.from_numpy(lengths), drawn)


def advance(decode: Callable[[Tick], tuple[Any, ...]], streak: Streak) -> tuple[Any, ...]:
    """Take a step in place, as a CUDA graph needs it. Gives what `decode` gives after the tokens and their values."""
    tick, layout = streak.tick, streak.tick.layout
    tick.uniform.copy_(streak.uniforms.index_select(0, streak.step)[0])
    tokens, logprobs, *rest = decode(tick)
    streak.drawn.index_copy_(0, streak.step, torch.stack([tokens.double(), logprobs[:, 0].double()], 1)[None])
    streak.step.add_(1)

    goes_on = streak.lengths > streak.step
    tick.tokens.copy_(tokens)
    layout.positions.add_(goes_on)
    layout.segments[:, 1].copy_(goes_on)
    layout.segments[:, 2].copy_(layout.positions)
    page = layout.pages.gather(1, layout.positions[:, None] // PAGE_SIZE)[:, 0]
    torch.add(layout.positions % PAGE_SIZE, page.where(goes_on, SPARE_PAGE), alpha=PAGE_SIZE, out=layout.slots)
    return tuple(rest)
