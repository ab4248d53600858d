"""Deals a step's groups out to micro-batches of about equal size."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from plait import tree
from plait.errors import PlaitError
from plait.fx import Microbatches
from plait.rl.batch import Batch, Piece, build, length_of
from plait.rollout import Completion, Group
from plait.sharding import Mesh
from plait.sharding.splits import DATA
from plait.target import default_device

__all__ = ["TOKEN_BUDGET", "Batch", "computed", "length_of", "pack"]

TOKEN_BUDGET = {"cpu": 2048, "cuda": 16384}


def pack(
    groups: Sequence[Group],
    advantages: Sequence[Sequence[float]],
    *,
    token_budget: int | None = None,
    keep_all: bool = False,
    mask_truncated: bool = False,
    device: torch.device | str | None = None,
    mesh: Mesh = Mesh(),
    overlap: bool | None = False,
) -> Microbatches[Any]:
    """Pack groups into micro-batches of at most `token_budget` tokens.

    A group whose advantages are all 0 gives no policy gradient, and is left out unless `keep_all` (which a KL
    penalty or an entropy bonus needs). With `mask_truncated`, so is a completion that its length cut off, and its
    tokens do not count. A group over the budget is split, and each part repeats the prompt. A part passes the budget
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
    kept = computed(groups, advantages, keep_all, mask_truncated)
    share = -(-sum(piece.size + len(piece.group.prompt) * (ranks - 1) for piece in kept) // ranks)
    limit = min(budget, share)
    pieces = [part for piece in kept for part in _split(piece, _even(piece, limit) if halves > 1 else limit)]
    counted = computed(groups, advantages, True, mask_truncated)
    totals = {
        "total_tokens": max(sum(length_of(each) for piece in counted for each, _ in piece.members), 1),
        "total_completions": sum(len(group.completions) for group in groups),
        "total_allowed": sum(len(group.completions) * group.sampling.max_new_tokens for group in groups),
    }
    cut, routes = any(group.sampling.cut for group in groups), _route_shape(groups)

    def batch(pieces: list[Piece]) -> Batch:
        return tree.map(lambda leaf: leaf.to(device), build(pieces, totals, cut, routes))

    bins = _balance(pieces, budget, ranks)
    if halves == 1:
        return Microbatches(map(batch, bins), like=None if bins else batch([]))
    pairs = [(batch(first), batch(second)) for first, second in _pairs(bins, ranks // 2)]
    return Microbatches(pairs, like=None if bins else (batch([]), batch([])))


def computed(
    groups: Sequence[Group], advantages: Sequence[Sequence[float]], keep_all: bool, mask_truncated: bool
) -> list[Piece]:
    """What `pack` does not leave out."""

    def members(group: Group, row: Sequence[float]) -> list[tuple[Completion, float]]:
        pairs = zip(group.completions, map(float, row), strict=True)
        return [pair for pair in pairs if not (mask_truncated and pair[0].finish_reason == "length")]

    pieces = (Piece(group, members(group, row)) for group, row in zip(groups, advantages, strict=True))
    return [piece for piece in pieces if any(keep_all or advantage for _, advantage in piece.members)]


def _even(whole: Piece, budget: int) -> int:
    """The budget that cuts a group into about equal parts. A small half could not hide a large one's traffic."""
    prompt, lengths = len(whole.group.prompt), [len(completion.ids) for completion, _ in whole.members]
    parts = -(-sum(lengths) // max(budget - prompt, 1))
    return min(budget, prompt + -(-sum(lengths) // parts) + max(lengths) - 1)


def _split(whole: Piece, budget: int) -> Iterator[Piece]:
    limit = max(budget, 2 * len(whole.group.prompt))  # repeating a long prompt must not swamp the useful work
    piece = Piece(whole.group, [])
    for completion, advantage in whole.members:
        if piece.members and piece.size + len(completion.ids) > limit:
            yield piece
            piece = Piece(whole.group, [])
        piece.members.append((completion, advantage))
    yield piece


def _balance(pieces: list[Piece], budget: int, ranks: int) -> list[list[Piece]]:
    """Largest first, each into the emptiest micro-batch, so that none is left too small to be efficient."""
    count = -(-sum(min(piece.size, budget) for piece in pieces) // (budget * ranks)) * ranks
    bins: list[list[Piece]] = [[] for _ in range(count)]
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


def _pairs(bins: list[list[Piece]], ranks: int) -> Iterator[tuple[list[Piece], list[Piece]]]:
    """The larger half comes first, and every rank gets a first half before any gets a second."""
    bins = sorted(bins, key=lambda pieces: -sum(piece.size for piece in pieces))
    count = -(-len(bins) // (2 * ranks)) * ranks
    return itertools.zip_longest(bins[:count], bins[count:], fillvalue=[])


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
