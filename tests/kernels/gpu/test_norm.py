import pytest
import torch

from plait import ops
from plait.kernels.gpu import norm
from plait.ops import fused
from tests.kernels.gpu.reference import KERNEL, assert_matches, assert_same_bits, randn, strided, transposed


def angles(tokens, size):
    return ops.rotary(torch.randint(5000, (tokens,)), torch.rand(size // 2).tolist(), 1.1)


@pytest.mark.parametrize("shape", [(3,), (37, 576), (5, 3, 24), (2, 5120)])
def test_rms_norm_matches_float64(dtype, shape):
    assert_matches(ops.rms_norm, randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype), 0.01)


def test_a_program_of_the_backward_pass_may_take_several_tiles(dtype, monkeypatch):
    monkeypatch.setattr(norm, "_PARTIALS", 2)
    assert_matches(ops.rms_norm, strided(randn(70, 1000, dtype=dtype)), randn(1000, dtype=dtype), 1e-6)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("size", "layout"), [(24, strided), (80, transposed), (128, strided)])
def test_norm_rope_matches_float64(dtype, size, layout, normed):
    weight = randn(size, dtype=dtype) if normed else None
    assert_matches(fused.norm_rope, layout(randn(45, 3, size, dtype=dtype)), weight, 0.01, *angles(45, size))


def test_fusing_the_norm_changes_no_bit(dtype):
    x, weight, rotation = randn(9, 3, 96, dtype=dtype), randn(96, dtype=dtype), angles(9, 96)
    apart = KERNEL[fused.norm_rope](KERNEL[ops.rms_norm](x, weight, 1e-6), None, 0.0, *rotation)
    assert_same_bits(KERNEL[fused.norm_rope](x, weight, 1e-6, *rotation), apart)


def test_a_row_does_not_depend_on_its_batch(dtype):
    x, weight = randn(70, 900, dtype=dtype), randn(900, dtype=dtype)
    whole = KERNEL[ops.rms_norm](x, weight, 1e-6)
    for rows in [slice(1, 2), slice(3, 20), slice(33, 70)]:
        assert_same_bits(KERNEL[ops.rms_norm](x[rows], weight, 1e-6), whole[rows])
