"""Lays groups out as micro-batches in which a prompt stands once, followed by all its completions."""

import itertools
from collections.abc import Iterator, Sequence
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


@tree.node
class Batch(Sequences):
    """A micro-batch. Its targets are the sampled tokens, and the next four fields have an entry for each."""

    sampled: Tensor  # the log-probability with which the token was drawn
    exact: Tensor  # whether the engine that drew it computes the trainer's bits
    advantages: Tensor
    lengths: Tensor  # of the token's completion; 0 marks padding
    total_tokens: Tensor  # scalar: completion tokens in the whole step, computed or not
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
    lengths = [len(completion.ids) for group in groups for completion in group.completions]
    shape = _route_shape(groups)

    def build(pieces: list[_Piece]) -> Batch:
        batch = _batch(pieces, sum(lengths), len(lengths))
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


def _batch(pieces: list[_Piece], total_tokens: int, total_completions: int) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    segments: list[tuple[int, int, int]] = []
    prefixes: list[int] = []
    targets: list[tuple[int, int, float, bool, float, float, int]] = []

    def append(ids: Sequence[int], offset: int, prefix: int) -> range:
        start = len(tokens)
        tokens.extend(ids)
        positions.extend(range(offset, offset + len(ids)))
        segments.append((start, len(ids), offset))
        prefixes.append(prefix)
        return range(start, len(tokens))

    for group, members in pieces:
        prompt = append(group.prompt, 0, len(tokens))
        for completion, advantage in members:
            rows = [prompt[-1], *append(completion.ids[:-1], len(prompt), prompt[0])]  # the last predicts nothing
            constants = group.exact, group.sampling.scoring_temperature, advantage, len(completion.ids)
            targets += [(*each, *constants) for each in zip(rows, completion.ids, completion.logprobs, strict=True)]

    def padded(values: list, filler: object) -> list:
        return values + [filler] * (Batch.MIN_SIZE - len(values))

    layout = Packed(
        torch.tensor(padded(positions, 0)),
        torch.tensor(padded(segments, (len(tokens), 0, 0)), dtype=torch.int32),
        torch.tensor(padded(prefixes, 0), dtype=torch.int32),
    )
    columns = map(torch.tensor, zip(*padded(targets, (0, 0, 0.0, True, 1.0, 0.0, 0)), strict=True))
    sources, ids, sampled, exact, temperature, advantages, lengths = columns
    return Batch(
        tokens=torch.tensor(padded(tokens, 0)),
        layout=layout,
        rows=sources,
        targets=ids,
        temperature=temperature.float(),
        sampled=sampled,
        exact=exact,
        advantages=advantages,
        lengths=lengths,
        total_tokens=torch.tensor(total_tokens),
        total_completions=torch.tensor(total_completions),
    )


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
