import pytest
import torch

from plait import ops
from plait.ops import fused
from tests.kernels.reference import assert_matches, assert_same_bits, randn, strided, transposed


def angles(tokens, size):
    return ops.rotary(torch.randint(5000, (tokens,)), torch.rand(size // 2).tolist(), 1.1)


@pytest.mark.parametrize("shape", [(3,), (37, 576), (5, 3, 24), (2, 5120)])
def test_rms_norm_matches_float64(kernels, dtype, shape):
    assert_matches(kernels, ops.rms_norm, randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype), 0.01)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("size", "layout"), [(24, strided), (80, transposed), (128, strided)])
def test_norm_rope_matches_float64(kernels, dtype, size, layout, normed):
    weight = randn(size, dtype=dtype) if normed else None
    assert_matches(kernels, fused.norm_rope, layout(randn(45, 3, size, dtype=dtype)), weight, 0.01, *angles(45, size))


def test_fusing_the_norm_changes_no_bit(kernels, dtype):
    x, weight, rotation = randn(9, 3, 96, dtype=dtype), randn(96, dtype=dtype), angles(9, 96)
    apart = kernels[fused.norm_rope](kernels[ops.rms_norm](x, weight, 1e-6), None, 0.0, *rotation)
    assert_same_bits(kernels[fused.norm_rope](x, weight, 1e-6, *rotation), apart)


def test_a_row_does_not_depend_on_its_batch(kernels, dtype):
    x, weight = randn(70, 900, dtype=dtype), randn(900, dtype=dtype)
    whole = kernels[ops.rms_norm](x, weight, 1e-6)
    for rows in [slice(1, 2), slice(3, 20), slice(33, 70)]:
        assert_same_bits(kernels[ops.rms_norm](x[rows], weight, 1e-6), whole[rows])
