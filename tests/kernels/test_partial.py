"""The kernels for one rank's share of an op give that op's bits, and their definitions' gradients."""

import itertools

import pytest
import torch

from plait import ops
from plait.ops import fused, partial
from tests.kernels.reference import assert_close, assert_matches, assert_same_bits, randn, widened
from tests.kernels.test_attention import EPS, SEGMENTS, TOKENS, Batch
from tests.kernels.test_head import inputs

LEAF, WORDS, EDGES = 128, 600, [0, 256, 256, 512, 600]  # the second rank has no word


def dealt(x, first, step):
    rows = (torch.arange(len(x) // step + 2) * step + first).clamp(max=len(x) - 1)
    return x.detach()[rows].requires_grad_(x.requires_grad)


@pytest.mark.parametrize(("leaves", "ranks", "terms"), [(8, 4, 1), (6, 2, 3), (3, 3, 1)])
def test_the_ranks_terms_add_up_to_the_whole_product(kernels, dtype, leaves, ranks, terms):
    x, weight = randn(9, 96, dtype=dtype), randn(40, 96, dtype=dtype)
    shares = [
        (a.detach().requires_grad_(), b.detach().requires_grad_(), leaves // ranks // terms, terms)
        for a, b in zip(x.chunk(ranks, 1), weight.chunk(ranks, 1), strict=True)
    ]
    sums = [term for share in shares for term in kernels[partial.linear_terms](*share).chunk(terms, 1)]
    assert_same_bits(ops.pairwise(torch.add, sums).to(dtype), kernels[ops.linear](x, weight, None, leaves))
    assert_matches(kernels, partial.linear_terms, *shares[0])


def test_a_share_of_the_columns_has_the_same_bits(kernels):
    x, weight = torch.randn(20, 300), torch.randn(300, 300)
    whole = kernels[ops.linear](x, weight, None, 1)
    for start, stop in (0, 11), (100, 200), (30, 286):
        assert_same_bits(kernels[ops.linear](x, weight[start:stop], None, 1), whole[:, start:stop])


@pytest.mark.parametrize(("first", "step"), [(0, 2), (2, 3)])
def test_dealt_queries_get_the_bits_of_whole_attention(kernels, first, step):
    batch = Batch.random(SEGMENTS, TOKENS, (4, 2, 16, True), torch.float32)
    whole = kernels[fused.rope_attention](*batch.args())
    keys = kernels[fused.norm_rope](batch.k, batch.weights[1], EPS, *batch.angles).detach().requires_grad_()
    q, cos, sin = (dealt(x, first, step) for x in (batch.q, *batch.angles))
    args = q, keys, batch.v, batch.weights[0], EPS, cos, sin, *batch.args()[-2:], first, step
    out = assert_matches(kernels, partial.dealt_rope_attention, *args)[0]
    assert_same_bits(out[: len(whole[first::step])], whole[first::step])

    args, rows = batch.paged_args(kernels, [(1, 106, 107), (0, 20, 45), (5, 0, 1)])
    args[0], args[5], args[6] = (dealt(args[i], first, step) for i in (0, 5, 6))
    (out,) = assert_matches(kernels, fused.paged_rope_attention, *args, first, step)
    assert_same_bits(out[: len(rows[first::step])], whole[rows[first::step]])


def test_a_share_of_the_heads_has_the_same_bits(kernels):
    batch = Batch.random(SEGMENTS, TOKENS, (8, 2, 16, True), torch.float32)
    whole, rest = kernels[fused.rope_attention](*batch.args()), batch.args()[3:]
    for heads in slice(4, 8), slice(7, 8):
        share = kernels[fused.rope_attention](batch.q[:, heads], batch.k[:, 1:], batch.v[:, 1:], *rest)
        assert_same_bits(share, whole[:, heads])


def test_parts_of_the_vocabulary_score_and_draw_as_the_whole(kernels, dtype):
    hidden, weight, temperature = inputs(12, WORDS, dtype)
    uniform = torch.cat([torch.tensor([-1.0]), torch.linspace(0.01, 0.99, 11)]).double()
    tokens, sampled = kernels[fused.head_sample](hidden, weight, temperature, uniform)
    parts = {(a, b): weight[a:b] for a, b in itertools.pairwise(EDGES)}

    logits, summaries = zip(
        *(kernels[partial.head_logits](hidden, w, temperature, LEAF) for w in parts.values()), strict=True
    )
    draws = [(z, torch.cat(summaries, 1), uniform, a, LEAF) for z, (a, _) in zip(logits, parts, strict=True)]
    drawn = sum(kernels[partial.head_draw](*args) for args in draws)
    assert torch.equal(drawn[:, 0].long(), tokens) and len(set((tokens // 256).tolist())) == 3
    assert_same_bits(drawn[:, 1:], sampled)
    assert_close(drawn, sum(partial.head_draw(*widened(args)) for args in draws), torch.float32)

    targets, summarise = tokens[:, None], kernels[partial.head_summaries]
    summaries = torch.cat([summarise(hidden, w, temperature, targets - a, LEAF) for (a, _), w in parts.items()], 1)
    whole = kernels[fused.head_logprobs](hidden, weight, temperature, targets)
    for ours, theirs in zip(kernels[partial.head_merge](summaries, targets, LEAF), whole, strict=True):
        assert_same_bits(ours, theirs)


def test_the_parts_of_the_head_mean_what_the_whole_does():
    hidden, weight, temperature = inputs(5, WORDS, torch.float64)
    targets = torch.tensor([[0], [127], [128], [400], [599]])
    parts = partial.head_merge(partial.head_summaries(hidden, weight, temperature, targets, LEAF), targets, LEAF)
    whole = fused.head_logprobs(hidden, weight, temperature, targets)
    torch.testing.assert_close(parts, whole)
    torch.testing.assert_close(*(torch.autograd.grad(each, (hidden, weight), whole) for each in (parts, whole)))
