"""Lays groups out as micro-batches in which a prompt stands once, followed by all its completions."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait import tree
from plait.errors import PlaitError
from plait.fx import Microbatches
from plait.models import Sequences
from plait.ops import Packed
from plait.rollout import Completion, Group
from plait.sharding import Mesh
from plait.sharding.splits import DATA
from plait.target import default_device

TOKEN_BUDGET = {"cpu": 2048, "cuda": 8192}
UNCUT = (0, 1)  # the top-k and top-p that keep every token


@tree.node
class Batch(Sequences):
    """A micro-batch. Its targets are the sampled tokens, and the next four fields have an entry for each."""

    sampled: Tensor  # the log-probability with which the token was drawn
    exact: Tensor  # whether the engine that drew it computes the trainer's bits
    advantages: Tensor
    lengths: Tensor  # sampled tokens in the token's completion; 0 marks padding
    total_tokens: Tensor  # scalar: sampled tokens in the whole step, computed or not
    total_completions: Tensor  # scalar, likewise

    @property
    def mask(self) -> Tensor:
        return self.lengths > 0


class _Piece(NamedTuple):
    """A prompt with some or all of its completions, each with its advantage."""

    group: Group
    members: list[tuple[Completion, float]]

    @property
    def size(self) -> int:
        return len(self.group.prompt) + sum(len(completion.ids) for completion, _ in self.members)


def pack(
    groups: Sequence[Group],
    advantages: Sequence[Sequence[float]],
    *,
    token_budget: int | None = None,
    keep_all: bool = False,
    device: torch.device | str | None = None,
    mesh: Mesh = Mesh(),
    overlap: bool | None = False,
) -> Microbatches[Any]:
    """Pack groups into micro-batches of at most `token_budget` tokens.

    A group whose advantages are all 0 gives no policy gradient, and is left out unless `keep_all` (which a KL
    penalty needs). A group over the budget is split, and each part repeats the prompt. A part passes the budget
    only to hold one completion, or as many completion tokens as prompt tokens.

    On a `mesh`, every rank packs the same groups. The budget is for one rank of `cp`, and the micro-batches come in
    rounds of about equal ones, one for each rank of `dp × ep`. Where `mesh.overlaps(overlap)`, each is a pair
    of `Batch`es of half the budget, which `Objective` takes as it takes one.
    """
    if [len(group.completions) for group in groups] != [len(row) for row in advantages]:
        raise PlaitError("pack needs one advantage for each completion of each group.")
    if not all(group.prompt and 0 < len(c.ids) == len(c.logprobs) for group in groups for c in group.completions):
        raise PlaitError("A prompt or a completion is empty, or lacks a log-probability for each of its tokens.")
    device = torch.device(device or default_device())
    halves = 2 if mesh.overlaps(overlap) else 1
    budget = -(-(token_budget or TOKEN_BUDGET[device.type]) * mesh.cp // halves)
    ranks = mesh.group(*DATA).size * halves
    kept = [(group, row) for group, row in zip(groups, advantages, strict=True) if keep_all or any(row)]
    share = -(-sum(len(g.prompt) * ranks + sum(len(c.ids) for c in g.completions) for g, _ in kept) // ranks)
    limit = min(budget, share)
    pieces = [piece for g, row in kept for piece in _split(g, row, _even(g, limit) if halves > 1 else limit)]
    lengths = [length_of(completion) for group in groups for completion in group.completions]
    shape, cut = _route_shape(groups), any(group.sampling.cut for group in groups)

    def build(pieces: list[_Piece]) -> Batch:
        batch = _batch(pieces, sum(lengths), len(lengths), cut)
        if shape:
            batch = replace(batch, routes=_routes(pieces, (len(batch.tokens), *shape)))
        return tree.map(lambda leaf: leaf.to(device), batch)

    bins = _balance(pieces, budget, ranks)
    if halves == 1:
        return Microbatches(map(build, bins), like=None if bins else build([]))
    pairs = [(build(first), build(second)) for first, second in _pairs(bins, ranks // 2)]
    return Microbatches(pairs, like=None if bins else (build([]), build([])))


def _even(group: Group, budget: int) -> int:
    """The budget that cuts a group into about equal parts. A small half could not hide a large one's traffic."""
    lengths = [len(completion.ids) for completion in group.completions]
    parts = -(-sum(lengths) // max(budget - len(group.prompt), 1))
    return min(budget, len(group.prompt) + -(-sum(lengths) // parts) + max(lengths) - 1)


def _split(group: Group, advantages: Sequence[float], budget: int) -> Iterator[_Piece]:
    limit = max(budget, 2 * len(group.prompt))  # repeating a long prompt must not swamp the useful work
    piece = _Piece(group, [])
    for completion, advantage in zip(group.completions, advantages, strict=True):
        if piece.members and piece.size + len(completion.ids) > limit:
            yield piece
            piece = _Piece(group, [])
        piece.members.append((completion, float(advantage)))
    yield piece


def _balance(pieces: list[_Piece], budget: int, ranks: int) -> list[list[_Piece]]:
    """Largest first, each into the emptiest micro-batch, so that none is left too small to be efficient."""
    count = -(-sum(min(piece.size, budget) for piece in pieces) // (budget * ranks)) * ranks
    bins: list[list[_Piece]] = [[] for _ in range(count)]
    loads = [0] * count
    for piece in sorted(pieces, key=lambda piece: -piece.size):
        i = loads.index(min(loads))
        if loads[i] and loads[i] + piece.size > budget:
            i = len(bins)
            bins += [[] for _ in range(ranks)]
            loads += [0] * ranks
        bins[i].append(piece)
        loads[i] += piece.size
    return [each for each in bins if each]


def _pairs(bins: list[list[_Piece]], ranks: int) -> Iterator[tuple[list[_Piece], list[_Piece]]]:
    """The larger half comes first, and every rank gets a first half before any gets a second."""
    bins = sorted(bins, key=lambda pieces: -sum(piece.size for piece in pieces))
    count = -(-len(bins) // (2 * ranks)) * ranks
    return itertools.zip_longest(bins[:count], bins[count:], fillvalue=[])


def _batch(pieces: list[_Piece], total_tokens: int, total_completions: int, cut: bool) -> Batch:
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
        cut=spread([group.sampling.cut or UNCUT for group in groups], np.float32, UNCUT) if cut else None,
        sampled=_padded(_joined((each.logprobs for each in completions), np.float32)[drawn], 0),
        exact=spread([group.exact for group in groups], np.bool_, True),
        advantages=spread(advantages, np.float32, 0),
        lengths=spread([length_of(each) for each in completions], np.int64, 0),
        total_tokens=torch.tensor(total_tokens),
        total_completions=torch.tensor(total_completions),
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


def _route_shape(groups: Sequence[Group]) -> tuple[int, ...] | None:
    """(sparse layers, top), if any completion names its experts."""
    known = [
        (len(g.prompt) + len(c.ids) - 1, c.routes.shape) for g in groups for c in g.completions if c.routes is not None
    ]
    if any(len(shape) != 3 or shape != (tokens, *known[0][1][1:]) for tokens, shape in known):
        raise PlaitError(
            "A completion's routes need a row [layers, top] for its prompt's tokens and its own but the last."
        )
    return known[0][1][1:] if known else None


def _routes(pieces: list[_Piece], shape: tuple[int, ...]) -> Tensor:
    """In the order of `_batch`'s tokens. A prompt stands once, so it takes the experts of its first completion."""
    routes, end = np.full(shape, -1, np.int16), 0
    for group, members in pieces:
        for i, (completion, _) in enumerate(members):
            skipped = len(group.prompt) if i else 0
            start, end = end, end + len(group.prompt) + len(completion.ids) - 1 - skipped
            if completion.routes is not None:
                routes[start:end] = completion.routes[skipped:]
    return torch.from_numpy(routes)
