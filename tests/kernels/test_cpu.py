"""What is particular to the CPU's kernels: real sizes, chunks, and machines whose libraries are not invariant."""

import itertools

import pytest
import torch

from plait import kernels as all_kernels
from plait import ops
from plait.kernels.cpu import attention, head, matmul, memory, methods, tiles
from plait.ops import fused, joined
from tests.kernels.reference import assert_close, assert_matches, assert_same_bits, peak_bytes, randn
from tests.kernels.test_attention import Batch
from tests.kernels.test_head import inputs


@pytest.fixture(autouse=True, params=[1, 2], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("outer", "inner", "leaves"), [(1536, 576, 1), (576, 1536, 3), (1024, 3072, 8)])
def test_a_row_has_the_same_bits_in_any_batch_packed_or_not(outer, inner, leaves):
    x, weight = torch.randn(1100, inner), torch.randn(outer, inner)
    whole, packed = matmul.onednn_linear(x, weight, None, leaves), all_kernels.constant(weight)
    for rows, form in itertools.product([*range(1, 20), 64, 255, 700], (weight, packed)):
        assert_same_bits(matmul.onednn_linear(x[:rows], form, None, leaves), whole[:rows])
    assert len(packed.packed) == 1
    parts = [
        matmul.onednn_linear(a, b, None, 1) for a, b in zip(x.chunk(leaves, 1), weight.chunk(leaves, 1), strict=True)
    ]
    assert_same_bits(ops.pairwise(torch.add, parts), whole)


@torch.no_grad()
def test_constant_weights_are_packed_together_for_each_set_of_neighbours(kernels):
    x, (q, k, other) = torch.randn(5, 64), (all_kernels.constant(torch.randn(48, 64)) for _ in range(3))
    for weights in [q, k], [q, other], [q, k]:
        alone = [kernels[ops.linear](x, weight.clone(), None, 1) for weight in weights]
        assert_same_bits(kernels[joined.linears](x, weights, None), torch.cat(alone, 1))
    assert len(q.packed) == 2 and not k.packed


def test_a_library_that_is_not_invariant_is_noticed_and_avoided(monkeypatch):
    def drifting(x, weight):
        return torch.nn.functional.linear(x, weight.to_dense()) * (1 + 2**-23 * (len(x) < 4))

    def drifting_convolution(images, *args):
        return convolve(images, *args) * (1 + 2**-23 * (images.shape[-1] < 8))

    convolve = methods.torch_private.onednn_convolve
    monkeypatch.setattr(methods.torch_private, "onednn_linear", drifting)
    monkeypatch.setattr(methods.torch_private, "onednn_convolve", drifting_convolution)
    monkeypatch.setattr(methods, "_standard", methods._standard.__wrapped__)
    monkeypatch.setattr(matmul, "fastest", methods.fastest.__wrapped__)
    x, weight = torch.randn(70, 33), torch.randn(21, 33)
    whole = matmul.onednn_linear(x, weight, None, 1)
    assert_close(whole, x.double() @ weight.double().T, torch.float32)
    for rows in (1, 3, 33):
        assert_same_bits(matmul.onednn_linear(x[-rows:], weight, None, 1), whole[-rows:])


@pytest.mark.parametrize("one_size", [False, True])
def test_long_sequences_are_planned_in_chunks_that_change_no_bit(kernels, monkeypatch, one_size):
    if one_size:
        monkeypatch.setattr(tiles, "_invariant_queries", lambda *_: (16,))
    segments = [(0, 500, 0, 0), *((500 + 90 * i, 90, 500, 0) for i in range(3))]
    batch = Batch.random(segments, 770, (9, 3, 64, False), torch.float32)
    whole = assert_matches(kernels, fused.rope_attention, *batch.args())[0]
    args, rows = batch.paged_args(kernels, [(i, 560 + i, 561 + i) for i in (1, 2, 3)])
    assert_same_bits(kernels[fused.paged_rope_attention](*args)[:-2], whole[rows])

    monkeypatch.setattr(tiles, "PAIRS", 1000)
    attention._packed_plan.cache_clear()
    assert_same_bits(kernels[fused.rope_attention](*batch.args()), whole)
    attention._packed_plan.cache_clear()


def test_the_heads_chunks_of_rows_add_up(kernels, monkeypatch):
    monkeypatch.setattr(head, "SCORED_ROWS", 16)
    args = *inputs(35, 300, torch.float32), torch.randint(300, (35, 1))
    assert_matches(kernels, fused.head_logprobs, *args, used=(0, 1))


@pytest.mark.parametrize("threads", [1], indirect=True)
def test_the_head_holds_a_small_fraction_of_five_gigabytes_of_logits(kernels):
    rows, words = 8192, 151_936
    hidden, weight = randn(rows, 2, dtype=torch.float32), randn(words, 2, dtype=torch.float32)
    with torch.profiler.profile(profile_memory=True) as profile:
        logprobs, _ = kernels[fused.head_logprobs](hidden, weight, torch.ones(rows, 1), torch.randint(words, (rows, 1)))
        logprobs.sum().backward()
    assert 0 < peak_bytes(profile) < rows * words * 4 / 30


def test_memory_is_reused_only_once_no_view_of_it_is_left(kernels):
    first = memory.empty(3, memory.LARGE).fill_(torch.nan)
    address, view = first.data_ptr(), first[1]
    del first
    other = memory.empty(3, memory.LARGE)
    assert other.data_ptr() != address
    del view
    weight = randn(3, 1024, 1024, dtype=torch.float32)
    kernels[ops.grouped_linear](torch.ones(2, 1024), weight, torch.tensor([0, 2, 0])).sum().backward()
    assert weight.grad.data_ptr() == address and weight.grad.mean((1, 2)).tolist() == [0, 2, 0]
