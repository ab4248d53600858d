import pytest
import torch

from plait import ops
from plait.ops import joined
from tests.kernels.reference import assert_matches, assert_same_bits, randn, strided, transposed


@pytest.mark.parametrize(
    ("batch", "inner", "outer", "leaves", "biased"),
    [((), 7, 5, 1, True), ((2, 35), 192, 130, 1, False), ((600,), 40, 129, 2, True), ((3,), 211, 17, 3, False)],
)
def test_values_and_gradients_match_float64(kernels, dtype, batch, inner, outer, leaves, biased):
    x, weight = randn(*batch, inner, dtype=dtype), randn(outer, inner, dtype=dtype)
    assert_matches(kernels, ops.linear, x, weight, randn(outer, dtype=dtype) if biased else None, leaves)


@pytest.mark.parametrize("layout", [strided, transposed])
def test_operands_may_have_any_strides(kernels, dtype, layout):
    x, weight = layout(randn(9, 70, dtype=dtype)), layout(randn(21, 70, dtype=dtype))
    assert_matches(kernels, ops.linear, x, weight, randn(42, dtype=dtype)[::2], 2)


@pytest.mark.parametrize("leaves", range(1, 9))
def test_leaves_add_pairwise_and_the_bias_comes_last(kernels, leaves):
    x, weight, bias = torch.randn(5, leaves * 80), torch.randn(40, leaves * 80), torch.randn(40)
    parts = [
        kernels[ops.linear](a, b, None, 1) for a, b in zip(x.chunk(leaves, 1), weight.chunk(leaves, 1), strict=True)
    ]
    assert_same_bits(kernels[ops.linear](x, weight, bias, leaves), ops.pairwise(torch.add, parts) + bias)


@pytest.mark.parametrize("leaves", [1, 4, 8])
def test_a_row_does_not_depend_on_its_batch(kernels, dtype, leaves):
    # On a GPU, enough rows to reach every tile of the table.
    rows, outer = (4100, 2048) if torch.cuda.is_available() else (150, 140)
    x, weight = randn(rows, 200, dtype=dtype), randn(outer, 200, dtype=dtype)
    whole = kernels[ops.linear](x, weight, None, leaves)
    for size in [1, 2, 17, rows // 10, rows // 4, rows // 2]:
        chosen = torch.randperm(rows)[:size]
        assert_same_bits(kernels[ops.linear](x[chosen], weight, None, leaves), whole[chosen])


@pytest.mark.parametrize(("rows", "widths"), [(3, (130, 17, 40)), (140, (200, 129))])
def test_joined_weights_give_the_bits_that_each_gives_alone(kernels, dtype, rows, widths):
    x, bias = randn(rows, 72, dtype=dtype), randn(sum(widths), dtype=dtype)
    weights = [randn(width, 72, dtype=dtype) for width in widths]
    alone = [kernels[ops.linear](x, w, b, 1) for w, b in zip(weights, bias.split(widths), strict=True)]
    for learning in (True, False):
        with torch.set_grad_enabled(learning):
            assert_same_bits(kernels[joined.linears](x, weights, bias), torch.cat(alone, 1))


@pytest.mark.parametrize(("rows", "leaves"), [(3, 8), (70, 1), (130, 8)])
def test_a_residual_is_added_to_the_rounded_product(kernels, dtype, rows, leaves):
    if joined.add_linear not in kernels:
        pytest.skip("only GPUs add the residual in the product")
    rows *= 30 if torch.cuda.is_available() else 1
    residual, *args = (randn(*shape, dtype=dtype) for shape in [(rows, 520), (rows, 128), (520, 128), (520,)])
    out, *_ = assert_matches(kernels, joined.add_linear, residual, *args, leaves)
    assert_same_bits(out, residual + kernels[ops.linear](*args, leaves))


def test_no_rows_give_a_zero_weight_gradient(kernels, dtype):
    weight = randn(5, 7, dtype=dtype)
    kernels[ops.linear](randn(0, 7, dtype=dtype), weight, None, 1).sum().backward()
    assert torch.equal(weight.grad, torch.zeros_like(weight))
