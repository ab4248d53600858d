"""How the Triton kernels cut their work up."""

import pytest
import torch

from plait import ops
from plait.kernels.gpu import head, norm
from plait.ops import fused
from tests.kernels.gpu.launches import without_products
from tests.kernels.reference import assert_matches, assert_same_bits, peak_bytes, randn, strided
from tests.kernels.test_head import inputs


@pytest.mark.parametrize("frozen", [False, True])
def test_blocks_of_rows_and_of_words_add_up(kernels, dtype, frozen, monkeypatch):
    monkeypatch.setattr(head, "_ROW_BLOCK", 16)
    monkeypatch.setattr(head, "_WORD_BLOCK", 128)
    hidden, weight, temperature = inputs(35, 300, dtype)
    weight.requires_grad_(not frozen)
    assert_matches(kernels, fused.head_logprobs, hidden, weight, temperature, torch.randint(300, (35, 1)), used=(0, 1))


@pytest.mark.parametrize("leaves", [23, 13])
def test_leaves_merge_pairwise(leaves):
    # With every peak 0 and a total of 1, the entropy is minus the sum of the moments, and nothing else is rounded.
    summaries = torch.zeros(9, leaves, 4)
    summaries[:, 0, 1] = 1
    moments = summaries[..., 2].normal_()
    entropy = head.triton_head_merge(summaries, torch.zeros(9, 1, dtype=torch.int64), 128)[1]
    assert_same_bits(entropy, -ops.pairwise(torch.add, moments.unbind(1)))


def test_training_needs_under_a_gibibyte_for_what_would_be_24_of_logits(kernels, monkeypatch):
    # Only the allocations matter here, so no kernel runs and no page is touched.
    monkeypatch.setattr(type(head._summarise), "run", lambda *args, **options: None)
    monkeypatch.setattr(torch.Tensor, "zero_", lambda x: x)
    rows = 43_000
    hidden, weight = (torch.empty(n, 2048, dtype=torch.bfloat16, requires_grad=True) for n in (rows, 151_936))
    with without_products(), torch.profiler.profile(profile_memory=True) as profile:
        outputs = kernels[fused.head_logprobs](
            hidden, weight, torch.ones(rows, 1), torch.zeros(rows, 1, dtype=torch.int64)
        )
        torch.autograd.grad(outputs, (hidden, weight), outputs)
    assert 0 < peak_bytes(profile) - hidden.nbytes - weight.nbytes < 2**30


def test_a_program_of_the_backward_pass_may_take_several_tiles(kernels, dtype, monkeypatch):
    monkeypatch.setattr(norm, "_PARTIALS", 2)
    assert_matches(kernels, ops.rms_norm, strided(randn(70, 1000, dtype=dtype)), randn(1000, dtype=dtype), 1e-6)
