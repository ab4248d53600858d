"""Log-probabilities and entropies from hidden states, without ever holding the logits: `head_logprobs` and its parts.

A run of logits z is summarised as peak = max z, total = Σ exp(z - peak) and moment = Σ exp(z - peak) (z - peak).
The matmul writes that for each tile of 128 words. A second kernel merges tiles into leaves, and a third merges
the leaves `pairwise`.
"""

# Triton reads a jit function's annotations as its own types, so Python's have no place there.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels import head
from plait.kernels.gpu.matmul import in_leaves, subtree
from plait.kernels.gpu.operands import locate_tile, operand
from plait.kernels.gpu.reduce import row_sum
from plait.kernels.gpu.rows import contiguous
from plait.kernels.gpu.tuning import tuning_for
from plait.kernels.kernel import opaque

WORDS = tl.constexpr(128)  # in a tile; every leaf is a whole number of tiles
NOTHING = tl.constexpr(-1e30)  # the logit of a word that does not exist: finite, so that 0 × it is 0
_LEVELS = tl.constexpr(5)  # of the tree over the leaves
LEAVES = tl.constexpr(2**_LEVELS.value)

# Memory is bounded by working on this many rows at a time, and in the backward pass on this many words.
_ROW_BLOCK = 16384
_WORD_BLOCK = 8192


@triton.jit
def _logits(
    index, hidden, weight, temperature, rows, words,
    SIZE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Tile `index` of the logits [ROWS, WORDS], its rows, and its place along the vocabulary."""
    down, tile = locate_tile(index, rows, words, ROWS, WORDS)
    row, word = down * ROWS + tl.arange(0, ROWS), tile * WORDS + tl.arange(0, WORDS)
    z = subtree((hidden, down * ROWS, rows, SIZE), (weight, tile * WORDS, words, SIZE), 0, 1, SIZE, ROWS, WORDS, DEPTH)
    z *= (1 / tl.load(temperature + row % rows))[:, None]
    return tl.where(word[None, :] < words, z, NOTHING), row.to(tl.int64), tile


@triton.jit(do_not_specialize=["rows"])
def _summarise(
    hidden, weight, temperature, rows, words, targets, kept, summaries,
    SIZE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    count = tl.cdiv(rows, ROWS) * tl.cdiv(words, WORDS)
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=PERSISTENT):
        z, row, tile = _logits(index, hidden, weight, temperature, rows, words, SIZE, ROWS, DEPTH)
        tiles, real = tl.cdiv(words, WORDS), row < rows
        peak = tl.max(z, 1)
        mass = tl.exp(z - peak[:, None])
        place = summaries + row * 3 * tiles + tile
        tl.store(place, peak, real)
        tl.store(place + tiles, row_sum(mass), real)
        tl.store(place + 2 * tiles, row_sum(mass * (z - peak[:, None])), real)
        word = tile * WORDS + tl.arange(0, WORDS)[None, :]
        if targets is None:
            tl.store(kept + row[:, None] * words + word, z, real[:, None] & (word < words))
        else:
            target = tl.load(targets + row, real, 0).to(tl.int32)
            inside = (target >= tile * WORDS) & (target < tile * WORDS + WORDS)
            tl.store(kept + row, tl.max(tl.where(word == target[:, None], z, NOTHING), 1), real & inside)


@triton.jit
def _merge(peak, total, moment):
    """Merge the summaries in each row of [rows, columns]. An empty one, (NOTHING, 0, 0), changes no bit of another."""
    merged = tl.max(peak, 1)
    drop = peak - merged[:, None]
    decay = tl.exp(drop)
    return merged, row_sum(total * decay), row_sum((moment + total * drop) * decay)


@triton.jit(do_not_specialize=["rows"])
def _leaves(by_tile, targets, kept, summaries, rows, leaves, tiles, per_leaf, ROWS: tl.constexpr, SPAN: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, leaf, real = index // leaves % rows, index % leaves, index < rows * leaves
    within = tl.arange(0, SPAN)[None, :]
    tile = leaf[:, None] * per_leaf + within
    place, exists = by_tile + row[:, None] * 3 * tiles + tile, (within < per_leaf) & (tile < tiles)
    peak, total, moment = _merge(
        tl.load(place, exists, NOTHING), tl.load(place + tiles, exists, 0.0), tl.load(place + 2 * tiles, exists, 0.0)
    )
    logit = tl.full((ROWS,), 0, tl.float32)
    if targets is not None:
        word = tl.load(targets + row) - leaf * per_leaf * WORDS
        logit = tl.load(kept + row, (word >= 0) & (word < per_leaf * WORDS), 0.0)
    tl.store(summaries + 4 * index, peak, real)
    tl.store(summaries + 4 * index + 1, total, real)
    tl.store(summaries + 4 * index + 2, moment, real)
    tl.store(summaries + 4 * index + 3, logit, real)


@triton.jit
def merge_leaves(summaries, rows, leaves, ROWS: tl.constexpr):
    """The peak, the log of the total and the entropy of this program's rows."""
    leaf = tl.arange(0, ROWS * LEAVES)
    row = (tl.program_id(0).to(tl.int64) * ROWS + leaf // LEAVES) % rows
    place, exists = summaries + (row * leaves + leaf % LEAVES) * 4, leaf % LEAVES < leaves
    peak, total = tl.load(place, exists, NOTHING), tl.load(place + 1, exists, 0.0)
    moment = tl.load(place + 2, exists, 0.0)
    # With empty leaves as padding, the full binary tree is `pairwise`'s.
    for _ in tl.static_range(_LEVELS):
        peak, total, moment = _merge(
            tl.reshape(peak, (peak.shape[0] // 2, 2)),
            tl.reshape(total, (peak.shape[0] // 2, 2)),
            tl.reshape(moment, (peak.shape[0] // 2, 2)),
        )
    return peak, tl.log(total), tl.log(total) - moment / total


@triton.jit(do_not_specialize=["rows"])
def _normalise(summaries, targets, logprobs, entropies, lses, rows, leaves, leaf, ROWS: tl.constexpr):
    peak, log_total, entropy = merge_leaves(summaries, rows, leaves, ROWS)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    target = tl.load(targets + row, row < rows, -1)
    known = (target >= 0) & (target < leaves * leaf)
    logit = tl.load(summaries + (row * leaves + target // leaf) * 4 + 3, known, float("nan"))
    tl.store(logprobs + row, logit - peak - log_total, row < rows)
    tl.store(entropies + row, entropy, row < rows)
    tl.store(lses + row, peak + log_total, row < rows)


@triton.jit(do_not_specialize=["rows", "first_word"])
def _logit_gradient(
    hidden, weight, temperature, rows, words, first_word, leaves, leaf, targets, summaries, grad, out,
    SIZE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    count = tl.cdiv(rows, ROWS) * tl.cdiv(words, WORDS)
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=PERSISTENT):
        z, row, tile = _logits(index, hidden, weight, temperature, rows, words, SIZE, ROWS, DEPTH)
        word, own = tile * WORDS + tl.arange(0, WORDS)[None, :], row[:, None] % rows
        place = (own * leaves + (first_word + tile * WORDS) // leaf) * 4
        shifted = z - tl.load(summaries + place)
        dz = tl.exp(shifted) * (tl.load(grad + place + 1) + tl.load(grad + place + 2) * tl.maximum(1 + shifted, -1e4))
        dz += tl.where(word == tl.load(targets + own).to(tl.int32) - first_word, tl.load(grad + place + 3), 0.0)
        dz *= 1 / tl.load(temperature + own)
        tl.store(out + row[:, None] * words + word, dz, (row[:, None] < rows) & (word < words))


def _over_logits(
    kernel: triton.JITFunction, hidden: Tensor, weight: Tensor, temperature: Tensor, *rest: object
) -> None:
    """Launch a kernel that begins with `_logits`."""
    hidden, weight = (in_leaves(x.contiguous(), 1) for x in (hidden, weight))
    (rows, size), words, tuning = hidden.shape, len(weight), tuning_for(hidden)
    if not rows:
        return
    tile = tuning.largest(tuning.head, rows, words)
    depth = math.gcd(size, tile.depth)
    kernel[(tuning.programs(tile, triton.cdiv(rows, tile.rows) * triton.cdiv(words, tile.columns)),)](
        operand(hidden, tile.rows, depth, tuning), operand(weight, tile.columns, depth, tuning),
        temperature.contiguous(), rows, words, *rest, size, tile.rows, depth, tile.resident > 0, **tuning.options(tile),
    )  # fmt: skip


def summarise(
    hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor | None, leaf: int, kept: Tensor, out: Tensor
) -> None:
    """Write the summaries to `out`. `kept` gets the targets' logits [rows], or without targets all [rows, words]."""
    rows, leaves, _ = out.shape
    if not leaves:
        return
    tiles, per_leaf, targets = triton.cdiv(len(weight), WORDS.value), leaf // WORDS.value, contiguous(targets)
    by_tile, tuning = out.new_empty(rows, 3, tiles), tuning_for(out)
    _over_logits(_summarise, hidden, weight, temperature, targets, kept, by_tile)
    tile = tuning.rowwise(per_leaf)
    _leaves[(triton.cdiv(rows * leaves, tile.rows),)](
        by_tile, targets, kept, out, rows, leaves, tiles, per_leaf, tile.rows, tile.columns, **tuning.options(tile)
    )


def _blocks(size: int, block: int) -> list[slice]:
    return [slice(start, start + block) for start in range(0, size, block)]


def _accumulate(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a @ b` to a float32 `total`. Under Triton's interpreter, PyTorch has no product that widens."""
    if total.is_cpu or a.dtype == total.dtype:
        total.addmm_(a.float(), b.float())
    else:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)


def _empty_gradients(hidden: Tensor, weight: Tensor, frozen: bool, *_: object) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), weight.new_empty(0 if frozen else weight.shape)


@opaque(_empty_gradients)
def gpu_head_backward(
    hidden: Tensor, weight: Tensor, frozen: bool, temperature: Tensor, targets: Tensor, leaf: int,
    summaries: Tensor, grad: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradients of `hidden` and, unless it is `frozen`, of `weight`.

    Going through the vocabulary in slices finishes each slice of the weight's gradient at once. Going through rows
    alone would need all of it in float32, which is more than 1 GiB.
    """
    dhidden, dweight = _empty_gradients(hidden, weight, frozen)
    if not len(hidden):
        dweight.zero_()
    for rows in _blocks(len(hidden), _ROW_BLOCK):
        block = hidden[rows].contiguous()
        per_row = [x[rows].contiguous() for x in (targets, summaries, grad)]
        total = torch.zeros_like(block, dtype=torch.float32)
        for words in _blocks(len(weight), _WORD_BLOCK):
            part = weight[words]
            dz = block.new_empty(len(block), len(part))
            _over_logits(
                _logit_gradient, block, part, temperature[rows], words.start, grad.shape[1], leaf, *per_row, dz
            )
            _accumulate(total, dz, part)
            if not frozen:
                dweight[words].addmm_(dz.T, block, beta=int(rows.start > 0))
            del dz  # before the next one is allocated
        dhidden[rows] = total
    return dhidden, dweight


def _gradients(grads: Sequence[Tensor], outputs: Sequence[Tensor], hidden: Tensor, weight: Tensor, *rest: Any) -> Any:
    temperature, targets, leaf = rest
    return gpu_head_backward(hidden, weight, not weight.requires_grad, temperature, targets, leaf, outputs[0], grads[0])


@opaque(head.empty_summaries, _gradients)
def gpu_head_summaries(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor, leaf: int) -> Tensor:
    summaries = head.empty_summaries(hidden, weight, leaf)
    logits = summaries.new_full((len(hidden),), torch.nan)
    for rows in _blocks(len(hidden), _ROW_BLOCK):
        summarise(hidden[rows], weight, temperature[rows], targets[rows], leaf, logits[rows], summaries[rows])
    return summaries


@opaque(head.empty_merged, head.merge_gradient)
def gpu_head_merge(summaries: Tensor, targets: Tensor, leaf: int) -> tuple[Tensor, Tensor, Tensor]:
    (rows, leaves, _), out, tuning = summaries.shape, head.empty_merged(summaries), tuning_for(summaries)
    tile = tuning.rowwise(LEAVES.value)
    _normalise[(triton.cdiv(rows, tile.rows),)](
        summaries.contiguous(), targets.contiguous(), *out, rows, leaves, leaf, tile.rows, **tuning.options(tile)
    )
    return out


def triton_head_summaries(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor, leaf: int) -> Tensor:
    return gpu_head_summaries(hidden, weight, temperature, targets, leaf)


def triton_head_merge(summaries: Tensor, targets: Tensor, leaf: int) -> tuple[Tensor, Tensor]:
    return gpu_head_merge(summaries, targets, leaf)[:2]


def triton_head_logprobs(hidden: Tensor, weight: Tensor, temperature: Tensor, targets: Tensor) -> Any:
    return head.logprobs(triton_head_summaries, triton_head_merge, hidden, weight, temperature, targets)
