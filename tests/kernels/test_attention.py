import random
from dataclasses import dataclass

import pytest
import torch

from plait import ops
from plait.ops import fused
from tests.kernels.reference import (
    assert_matches,
    assert_same_bits,
    differentiate,
    randn,
    strided,
    transposed,
)

EPS = 1e-3
# (heads, KV heads, head size, QK-norm)
SHAPES = [(6, 2, 24, True), (7, 1, 80, False), (1, 1, 96, True), (2, 1, 128, True)]

# (start, length, offset, prefix): a prompt, padding, two completions with an empty segment between them, one that reads
# only the prompt's first 9 keys, and a sequence of one token. Rows 70 to 72 and the last 5 are padding.
SEGMENTS = [(0, 70, 0, 0), (73, 37, 70, 0), (110, 0, 70, 0), (110, 3, 70, 0), (113, 11, 9, 0), (124, 1, 0, 0)]
TOKENS = 130


def ints(rows):
    return torch.tensor(rows, dtype=torch.int32)


@dataclass
class Batch:
    """Random inputs for segments given as (start, length, offset, prefix)."""

    segments: list
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    weights: list
    angles: tuple
    padding: torch.Tensor

    @staticmethod
    def random(segments, tokens, shape, dtype):
        heads, kv_heads, size, normed = shape
        positions = torch.full((tokens,), -1)
        for start, length, offset, _ in segments:
            positions[start : start + length] = torch.arange(offset, offset + length)
        q, k, v = (randn(tokens, count, size, dtype=dtype) for count in (heads, kv_heads, kv_heads))
        weights = [(torch.rand(size) + 0.5).to(dtype).requires_grad_() if normed else None for _ in "qk"]
        angles = ops.rotary(positions, [1000 ** (-2 * i / size) for i in range(size // 2)], 1.0)
        return Batch(segments, q, k, v, weights, angles, positions < 0)

    def args(self):
        layout = ints(self.segments)
        return [self.q, self.k, self.v, *self.weights, EPS, *self.angles, layout[:, :3], layout[:, 3]]

    def sequence(self, index):
        """The rows of a segment's prefix, then its own."""
        start, length, offset, prefix = self.segments[index]
        return [*range(prefix, prefix + offset), *range(start, start + length)]

    def paged_args(self, kernels, chunks, page=16):
        """One step of the sampler on `chunks`, each (segment, from, to) in positions. Also gives their packed rows.

        The cache holds each sequence up to `to` on scattered pages, and NaN in every other place. Two rows of padding
        follow the chunks.
        """
        width = max(to for *_, to in chunks) // page + 2
        pages = torch.randperm(len(chunks) * width).view(-1, width)
        keys, values = self.k.new_full((2, pages.numel(), page, *self.k.shape[1:]), torch.nan)
        rotated = kernels[fused.norm_rope](self.k, self.weights[1], EPS, *self.angles)
        rows, segments = [], []
        for table, (index, begin, to) in zip(pages, chunks, strict=True):
            held, position = self.sequence(index)[:to], torch.arange(to)
            slots = table[position // page] * page + position % page
            keys, values = ops.store(keys, slots, rotated[held]), ops.store(values, slots, self.v[held])
            segments.append((len(rows), to - begin, begin))
            rows += held[begin:]
        q, cos, sin = (torch.cat([x[rows], torch.full_like(x[:2], torch.nan)]) for x in (self.q, *self.angles))
        args = [q, keys, values, self.weights[0], EPS, cos, sin, ints(segments), pages.int()]
        return [x.detach() if torch.is_tensor(x) else x for x in args], rows


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_packed_values_and_gradients_match_float64(kernels, dtype, shape):
    batch = Batch.random(SEGMENTS, TOKENS, shape, dtype)
    batch.q, batch.k, batch.v = strided(batch.q), transposed(batch.k), strided(batch.v)
    assert_matches(kernels, fused.rope_attention, *batch.args())


@pytest.mark.parametrize(("shape", "page"), list(zip(SHAPES, [16, 5, 64, 16], strict=True)), ids=str)
def test_paged_values_match_float64(kernels, dtype, shape, page):
    batch = Batch.random(SEGMENTS, TOKENS, shape, dtype)
    args, _ = batch.paged_args(kernels, [(1, 106, 107), (0, 20, 45), (3, 70, 70), (5, 0, 1), (4, 0, 20)], page)
    (out,) = assert_matches(kernels, fused.paged_rope_attention, *args)
    assert not out[-2:].any()


def test_more_segments_than_one_search_step(
    kernels,
):
    segments = [(0, 5, 0, 0), *[(5, 0, 5, 0)] * 260, (5, 4, 5, 0), (9, 2, 0, 0)]
    batch = Batch.random(segments, 11, (1, 1, 16, False), torch.float32)
    assert_matches(kernels, fused.rope_attention, *(x.detach() if torch.is_tensor(x) else x for x in batch.args()))


@pytest.mark.parametrize("seed", range(3))
def test_decode_prefill_shared_prompt_and_each_sequence_alone_agree_bit_for_bit(kernels, dtype, seed):
    rng = random.Random(seed)
    stretch = 8 if torch.cuda.is_available() else 1
    prompt, first, second = (
        rng.randrange(*span) * stretch - rng.randrange(stretch) for span in [(33, 80), (2, 45), (2, 9)]
    )
    cut, tokens = rng.randrange(1, prompt), prompt + first + second
    segments = [(0, prompt, 0, 0), (prompt, first, prompt, 0), (prompt + first, second, cut, 0)]
    batch = Batch.random(segments, tokens, [(3, 1, 24, True), (2, 2, 64, False), (2, 1, 128, True)][seed], dtype)
    shared = kernels[fused.rope_attention](*batch.args())

    for index in (1, 2):
        rows = batch.sequence(index)
        q, k, v, cos, sin = (x[rows] for x in (batch.q, batch.k, batch.v, *batch.angles))
        alone = kernels[fused.rope_attention](
            q, k, v, *batch.weights, EPS, cos, sin, ints([(0, len(rows), 0)]), ints([0])
        )
        assert_same_bits(alone, shared[rows])

    end = prompt + first
    prefill = [(1, 0, cut), (2, cut, cut + 1), (1, cut, end)]
    decode = [(1, p, p + 1) for p in (0, 31, 32, prompt - 1, prompt, end - 1, rng.randrange(end))]
    for chunks in (prefill, decode):
        args, rows = batch.paged_args(kernels, chunks)
        assert_same_bits(kernels[fused.paged_rope_attention](*args)[:-2], shared[rows])


@pytest.mark.parametrize("shape", [(2, 1, 128, True), (6, 2, 24, False)], ids=str)
def test_neighbours_in_decode_read_their_common_pages_together_with_the_same_bits(kernels, dtype, shape):
    prompt = 1100 if torch.cuda.is_available() else 100
    segments = [(0, prompt, 0, 0), (prompt, 9, prompt, 0), (prompt + 9, 40, prompt, 0), (prompt + 49, 50, 40, 0)]
    batch = Batch.random(segments, prompt + 99, shape, dtype)
    whole = kernels[fused.rope_attention](*batch.args())
    # Runs of several lengths, one that begins like the others, and a sequence that ends within the common pages.
    places = [(1, prompt + 8), (2, prompt), (2, prompt + 39), (3, 89), (3, 45), (1, prompt), (0, 70), (0, 3)]
    places += [(2, prompt + i) for i in range(7)]
    args, rows = batch.paged_args(kernels, [(index, at, at + 1) for index, at in places])
    q, keys, values, weight, eps, cos, sin, segments, pages = args
    for table, (index, _) in zip(pages, places, strict=True):
        common = (40 if index == 3 else prompt) // 16
        table[:common] = pages[0, :common]
    out = kernels[fused.paged_rope_attention](q[:-2], keys, values, weight, eps, cos[:-2], sin[:-2], segments, pages)
    assert_same_bits(out, whole[rows])


def test_nan_in_padding_changes_nothing_and_padding_gets_zeros(kernels, dtype):
    batch = Batch.random(SEGMENTS, TOKENS, (2, 1, 24, True), dtype)
    clean = differentiate(kernels[fused.rope_attention], batch.args(), dtype)
    for x in (batch.q, batch.k, batch.v, *batch.angles):
        x.detach()[batch.padding] = torch.nan

    def spoiling_the_gradient(*args):
        out = kernels[fused.rope_attention](*args)
        out.register_hook(lambda grad: grad.masked_fill(batch.padding[:, None, None], torch.nan))
        return out

    spoiled = differentiate(spoiling_the_gradient, batch.args(), dtype)
    for a, b in zip(spoiled, clean, strict=True):
        assert_same_bits(a, b)
    assert not any(x[batch.padding].any() for x in spoiled[:4])
