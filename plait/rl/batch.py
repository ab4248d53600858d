"""A micro-batch, in which a prompt stands once, followed by all its completions."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait import tree
from plait.models import Sequences
from plait.ops import NO_CUT, Packed
from plait.rollout import Completion, Group


@tree.node
class Batch(Sequences):
    """A micro-batch. Its targets are the sampled tokens, and the next five fields have an entry for each."""

    sampled: Tensor  # the log-probability with which the token was drawn
    exact: Tensor  # whether the engine that drew it computes the trainer's bits
    advantages: Tensor
    lengths: Tensor  # sampled tokens in the token's completion; 0 marks padding
    firsts: Tensor  # the first target of the token's completion
    total_tokens: Tensor  # scalar: sampled tokens in the whole step, computed or not
    total_completions: Tensor  # scalar, likewise
    total_allowed: Tensor  # scalar: the tokens that the step's completions would have at their longest

    @property
    def mask(self) -> Tensor:
        return self.lengths > 0


class Piece(NamedTuple):
    """A prompt with some or all of its completions, each with its advantage."""

    group: Group
    members: list[tuple[Completion, float]]

    @property
    def size(self) -> int:
        return len(self.group.prompt) + sum(len(completion.ids) for completion, _ in self.members)


def build(pieces: list[Piece], totals: dict[str, int], cut: bool, routes: tuple[int, ...] | None) -> Batch:
    """`totals` has the step's scalars by name, and `routes` the shape of a token's experts if they are known."""
    runs: list[Sequence[int]] = []  # of tokens: each prompt, then each of its completions
    segments: list[tuple[int, int, int]] = []
    prefixes: list[int] = []
    ends: list[tuple[int, int]] = []  # for each completion: its prompt's last row, and its own first
    size = 0
    for group, members in pieces:
        start, length = size, len(group.prompt)
        for i, ids in enumerate([group.prompt, *(each.ids[:-1] for each, _ in members)]):  # the last predicts nothing
            runs.append(ids)
            segments.append((size, len(ids), length if i else 0))
            prefixes.append(start)
            ends += [(start + length - 1, size)] if i else []
            size += len(ids)
    starts, sizes, offsets = np.array(segments, np.int64).reshape(-1, 3).T
    positions = np.arange(size) + np.repeat(offsets - starts, sizes)

    groups = [piece.group for piece in pieces for _ in piece.members]
    completions = [completion for piece in pieces for completion, _ in piece.members]
    advantages = [advantage for piece in pieces for _, advantage in piece.members]
    owners, places, drawn = _targets(completions)
    lengths = np.bincount(owners, minlength=len(completions))
    last, first = np.array(ends, np.int64).reshape(-1, 2)[owners].T

    def spread(values: Sequence[Any], dtype: type, filler: Any) -> Tensor:
        """A value for each completion, as one for each of its targets."""
        return _padded(np.array(values, dtype).reshape(-1, *np.shape(filler))[owners], filler)

    return Batch(
        tokens=_padded(_joined(runs, np.int64), 0),
        layout=Packed(
            _padded(positions, 0),
            _padded(np.array(segments, np.int32).reshape(-1, 3), (size, 0, 0)),
            _padded(np.array(prefixes, np.int32), 0),
        ),
        rows=_padded(np.where(places == 0, last, first + places - 1), 0),
        targets=_padded(_joined((each.ids for each in completions), np.int64)[drawn], 0),
        temperature=spread([group.sampling.scoring_temperature for group in groups], np.float32, 1),
        cut=spread([group.sampling.cut or NO_CUT for group in groups], np.float32, NO_CUT) if cut else None,
        sampled=_padded(_joined((each.logprobs for each in completions), np.float32)[drawn], 0),
        exact=spread([group.exact for group in groups], np.bool_, True),
        advantages=spread(advantages, np.float32, 0),
        lengths=spread(lengths.tolist(), np.int64, 0),
        firsts=spread((lengths.cumsum() - lengths).tolist(), np.int64, 0),
        routes=_routes(pieces, (max(size, Batch.MIN_SIZE), *routes)) if routes else None,
        **{name: torch.tensor(total) for name, total in totals.items()},
    )


def length_of(completion: Completion) -> int:
    """How many of its tokens the model drew."""
    return len(completion.ids) - sum(stop - start for start, stop in completion.given)


def _targets(completions: list[Completion]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each sampled token's completion and its place in it; and which of all the completions' tokens those are."""
    sizes = np.array([len(each.ids) for each in completions], np.int64)
    starts, drawn = sizes.cumsum() - sizes, np.ones(sizes.sum(), bool)
    for completion, offset in zip(completions, starts, strict=True):
        for start, stop in completion.given:
            drawn[offset + start : offset + stop] = False
    owners = np.repeat(np.arange(len(sizes)), sizes)[drawn]
    return owners, np.flatnonzero(drawn) - starts[owners], drawn


def _joined(lists: Iterable[Sequence[Any]], dtype: type) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(lists), dtype)


def _padded(values: np.ndarray, filler: Any) -> Tensor:
    padding = np.full((max(Batch.MIN_SIZE - len(values), 0), *values.shape[1:]), filler, values.dtype)
    return torch.from_numpy(np.concatenate([values, padding]))


def _routes(pieces: list[Piece], shape: tuple[int, ...]) -> Tensor:
    """In the order of `build`'s tokens. A prompt stands once, so it takes the experts of its first completion."""
    routes, end = np.full(shape, -1, np.int16), 0
    for group, members in pieces:
        for i, (completion, _) in enumerate(members):
            skipped = len(group.prompt) if i else 0
            start, end = end, end + len(group.prompt) + len(completion.ids) - 1 - skipped
            if completion.routes is not None:
                routes[start:end] = completion.routes[skipped:]
    return torch.from_numpy(routes)
