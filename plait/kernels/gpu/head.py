"""Log-probabilities and entropies from hidden states, without ever holding the logits: `head_logprobs`.

A run of logits z is summarised as peak = max z, total = Σ exp(z - peak) and moment = Σ exp(z - peak) (z - peak).
The matmul writes that for each tile of 128 words; a second kernel merges tiles into leaves, and leaves `pairwise`.
"""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait import ops
from plait.kernels.gpu.matmul import locate_tile, matmul, product
from plait.kernels.gpu.reduce import row_sum
from plait.kernels.gpu.rows import contiguous
from plait.kernels.gpu.tuning import padded, tuning_for
from plait.kernels.kernel import opaque

WORDS = tl.constexpr(128)  # in a tile; every leaf is a whole number of tiles
NOTHING = tl.constexpr(-1e30)  # the logit of a word that does not exist: finite, so that 0 × it is 0
_LEVELS = tl.constexpr(5)  # of the tree over the leaves
_LEAVES = tl.constexpr(2**_LEVELS.value)

# Memory is bounded by working on this many rows at a time, and in the backward pass on this many words.
_ROW_BLOCK = 16384
_WORD_BLOCK = 8192


@triton.jit
def _logits(
    hidden, weight, temperature, rows, words,
    SIZE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """This program's tile of logits [ROWS, WORDS], its rows, and its place along the vocabulary."""
    down, tile = locate_tile(rows, words, ROWS, WORDS)
    row, word = down * ROWS + tl.arange(0, ROWS), tile * WORDS + tl.arange(0, WORDS)
    a, b = hidden + (row % rows).to(tl.int64) * SIZE, weight + (word % words).to(tl.int64) * SIZE
    z = product(a, b, 1, 1, SIZE, DEPTH, SIZE % DEPTH != 0) * (1 / tl.load(temperature + row % rows))[:, None]
    return tl.where(word[None, :] < words, z, NOTHING), row.to(tl.int64), tile


@triton.jit(do_not_specialize=["rows"])
def _summarise(
    hidden, weight, temperature, rows, words, targets, kept, summaries,
    SIZE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    z, row, tile = _logits(hidden, weight, temperature, rows, words, SIZE, ROWS, DEPTH)
    tiles, real = tl.cdiv(words, WORDS), row < rows
    peak = tl.max(z, 1)
    mass = tl.exp(z - peak[:, None])
    place = summaries + row * 3 * tiles + tile
    tl.store(place, peak, real)
    tl.store(place + tiles, row_sum(mass), real)
    tl.store(place + 2 * tiles, row_sum(mass * (z - peak[:, None])), real)
    word = tile * WORDS + tl.arange(0, WORDS)[None, :]
    if targets is None:
        tl.store(kept + row[:, None] * tiles * WORDS + word, z, real[:, None])
    else:
        target = tl.load(targets + row, real, 0).to(tl.int32)
        tl.store(kept + row, tl.max(tl.where(word == target[:, None], z, NOTHING), 1), real & (target // WORDS == tile))


@triton.jit
def _merge(peak, total, moment):
    """Merge the summaries in each row of [rows, columns]. An empty one, (NOTHING, 0, 0), changes no bit of another."""
    merged = tl.max(peak, 1)
    drop = peak - merged[:, None]
    decay = tl.exp(drop)
    return merged, row_sum(total * decay), row_sum((moment + total * drop) * decay)


@triton.jit(do_not_specialize=["rows"])
def _normalise(summaries, peaks, log_totals, entropies, rows, tiles, per_leaf, ROWS: tl.constexpr, SPAN: tl.constexpr):
    leaf = tl.arange(0, ROWS * _LEAVES)[:, None]
    owner = tl.program_id(0).to(tl.int64) * ROWS + leaf // _LEAVES
    within = tl.arange(0, SPAN)[None, :]
    tile = leaf % _LEAVES * per_leaf + within
    place, exists = summaries + owner % rows * 3 * tiles + tile, (within < per_leaf) & (tile < tiles)
    peak, total, moment = _merge(
        tl.load(place, exists, NOTHING), tl.load(place + tiles, exists, 0.0), tl.load(place + 2 * tiles, exists, 0.0)
    )
    # With empty leaves as padding, the full binary tree is `pairwise`'s.
    for _ in tl.static_range(_LEVELS):
        peak, total, moment = _merge(
            tl.reshape(peak, (peak.shape[0] // 2, 2)),
            tl.reshape(total, (peak.shape[0] // 2, 2)),
            tl.reshape(moment, (peak.shape[0] // 2, 2)),
        )
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tl.store(peaks + row, peak, row < rows)
    tl.store(log_totals + row, tl.log(total), row < rows)
    tl.store(entropies + row, tl.log(total) - moment / total, row < rows)


@triton.jit(do_not_specialize=["rows", "first_word"])
def _logit_gradient(
    hidden, weight, temperature, rows, words, first_word, targets, peaks, log_totals, entropies, dlogprobs, dentropies,
    out, SIZE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    z, row, tile = _logits(hidden, weight, temperature, rows, words, SIZE, ROWS, DEPTH)
    word, own = tile * WORDS + tl.arange(0, WORDS)[None, :], row[:, None] % rows
    logprobs = z - tl.load(peaks + own) - tl.load(log_totals + own)
    probabilities = tl.exp(logprobs)
    dz = tl.full(z.shape, 0, tl.float32)
    if dlogprobs is not None:
        hit = word == tl.load(targets + own).to(tl.int32) - first_word
        dz += tl.load(dlogprobs + own) * (hit.to(tl.float32) - probabilities)
    if dentropies is not None:
        dz -= tl.load(dentropies + own) * probabilities * (logprobs + tl.load(entropies + own))
    dz *= 1 / tl.load(temperature + own)
    tl.store(out + row[:, None] * words + word, dz, (row[:, None] < rows) & (word < words))


def _over_logits(
    kernel: triton.JITFunction, hidden: Tensor, weight: Tensor, temperature: Tensor, *rest: object
) -> None:
    """Launch a kernel that begins with `_logits`."""
    (rows, size), words = hidden.shape, len(weight)
    tuning = tuning_for(hidden)
    tile = tuning.matmul(rows, words, lambda tile: tile.columns == WORDS.value)
    kernel[(triton.cdiv(rows, tile.rows) * triton.cdiv(words, tile.columns),)](
        hidden.contiguous(), weight.contiguous(), temperature.contiguous(), rows, words, *rest,
        size, tile.rows, tuning.depth, **tuning.options(tile),
    )  # fmt: skip


def summarise(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor]:
    """The targets' logits [rows], or without targets all of them [rows, tiles, WORDS]; summaries [rows, 3, tiles]."""
    rows, tiles = len(hidden), triton.cdiv(len(weight), WORDS.value)
    summaries = hidden.new_empty(rows, 3, tiles, dtype=torch.float32)
    kept = summaries.new_empty(rows, tiles, WORDS.value) if targets is None else summaries.new_full((rows,), torch.nan)
    _over_logits(_summarise, hidden, weight, temperature, contiguous(targets), kept, summaries)
    return kept, summaries


def normalise(summaries: Tensor, words: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's peak, log of total, and entropy."""
    rows, _, tiles = summaries.shape
    peaks, log_totals, entropies = (summaries.new_empty(rows) for _ in range(3))
    per_leaf = ops.vocabulary_leaf(words) // WORDS.value
    tuning = tuning_for(summaries)
    tile = tuning.rowwise(padded(per_leaf) * _LEAVES.value)
    _normalise[(triton.cdiv(rows, tile.rows),)](
        summaries, peaks, log_totals, entropies, rows, tiles, per_leaf, tile.rows, padded(per_leaf),
        **tuning.options(tile),
    )  # fmt: skip
    return peaks, log_totals, entropies


def logprob(logit: Tensor, peak: Tensor, log_total: Tensor) -> Tensor:
    return (logit - peak - log_total)[:, None]


def _blocks(size: int, block: int) -> list[slice]:
    return [slice(start, start + block) for start in range(0, size, block)]


def _empty_gradients(hidden: Tensor, weight: Tensor, frozen: bool, *_: object) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), weight.new_empty(0 if frozen else weight.shape)


@opaque(_empty_gradients)
def gpu_head_backward(
    hidden: Tensor, weight: Tensor, frozen: bool, temperature: Tensor, targets: Tensor,
    peaks: Tensor, log_totals: Tensor, entropies: Tensor, dlogprobs: Tensor | None, dentropies: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradients of `hidden` and, unless it is `frozen`, of `weight`.

    Going through the vocabulary in slices finishes each slice of the weight's gradient at once. Going through rows
    alone would need all of it in float32, which is more than 1 GiB.
    """
    dhidden, dweight = _empty_gradients(hidden, weight, frozen)
    dweight.zero_()
    by_row = (targets, peaks, log_totals, entropies, dlogprobs, dentropies)
    for rows in _blocks(len(hidden), _ROW_BLOCK):
        block = hidden[rows].contiguous()
        per_row = [None if x is None else x[rows].contiguous() for x in by_row]
        total = torch.zeros_like(block, dtype=torch.float32)
        for words in _blocks(len(weight), _WORD_BLOCK):
            part = weight[words]
            dz = block.new_empty(len(block), len(part))
            _over_logits(_logit_gradient, block, part, temperature[rows], words.start, *per_row, dz)
            matmul(dz, part, total, total)
            if not frozen:
                matmul(dz.T, block, dweight[words], dweight[words])
            del dz  # before the next one is allocated
        dhidden[rows] = total
    return dhidden, dweight


def _gradients(
    grads: Sequence[Tensor | None], outputs: Sequence[Tensor], hidden: Tensor, weight: Tensor, *rest: Tensor
) -> tuple[Tensor, Tensor]:
    (temperature, targets), (_, entropies, peaks, log_totals) = rest, outputs
    frozen = not weight.requires_grad
    return gpu_head_backward(
        hidden, weight, frozen, temperature, targets, peaks, log_totals, entropies, grads[0], grads[1]
    )


def _empty(hidden: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(hidden.new_empty(hidden.shape[0], *shape, dtype=torch.float32) for shape in [(1,), (), (), ()])


@opaque(_empty, _gradients)
def gpu_head_logprobs(
    hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Also gives each row's peak and log of total, for the backward pass."""
    logits, entropies, peaks, log_totals = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(4))
    for rows in _blocks(len(hidden), _ROW_BLOCK):
        logits[rows], summaries = summarise(hidden[rows], weight, temperature[rows], targets[rows])
        peaks[rows], log_totals[rows], entropies[rows] = normalise(summaries, len(weight))
    return logprob(logits, peaks, log_totals), entropies, peaks, log_totals


def triton_head_logprobs(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return gpu_head_logprobs(hidden, weight, temperature, targets)[:2]
