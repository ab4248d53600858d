import pytest
import torch

from plait import kernels as all_kernels
from plait import ops
from tests.kernels.reference import assert_close, assert_matches, assert_same_bits, randn, strided, transposed


def slots(tokens, top, experts):
    return torch.rand(tokens, experts).argsort(1)[:, :top]


def mixture(call, x, logits, weight, top, normalize=True):
    experts = call[ops.choose_experts](logits, top)
    places, counts = call[ops.sort_slots](experts, len(weight))
    rows = call[ops.grouped_linear](call[ops.permute](x, places), weight, counts)
    return call[ops.unpermute](rows, places, call[ops.expert_weights](logits, experts, normalize))


def test_a_tie_goes_to_the_lower_index_and_nan_still_names_experts(kernels):
    logits = torch.tensor([[1.0, 3.0, 3.0, 2.0, 3.0], [0.0] * 5, [1.0, 1.0, 1 + 2**-23, 1.0, 1.0], [torch.nan] * 5])
    assert kernels[ops.choose_experts](logits, 3).tolist() == [[1, 2, 4], [0, 1, 2], [2, 0, 1], [0, 1, 2]]


def test_rows_are_sorted_by_expert_and_then_by_token(kernels):
    places, counts = kernels[ops.sort_slots](torch.tensor([[3, 0], [0, 1], [3, 1]]), 5)
    assert (places.tolist(), counts.tolist()) == ([[4, 0], [1, 2], [5, 3]], [2, 2, 0, 2, 0])


@pytest.mark.parametrize("normalize", [False, True])
def test_the_mixture_is_each_tokens_weighted_sum_over_its_experts(kernels, normalize):
    x, logits, weight = torch.randn(9, 20), torch.randn(9, 6), torch.randn(6, 11, 20)
    shares, chosen = logits.double().softmax(-1).topk(3)
    shares = shares / shares.sum(-1, keepdim=True) if normalize else shares
    expected = torch.einsum("ts,tsnk,tk->tn", shares, weight.double()[chosen], x.double())
    for call in (kernels, {op: op for op in kernels}):
        assert_close(mixture(call, x, logits, weight, 3, normalize), expected, torch.float32)


@pytest.mark.parametrize(("experts", "top", "normalize"), [(5, 2, True), (128, 8, False), (40, 17, False)])
def test_router_weights_and_their_gradients_match_float64(kernels, dtype, experts, top, normalize):
    logits = strided(randn(21, experts, dtype=dtype, scale=2))
    assert_matches(kernels, ops.expert_weights, logits, slots(21, top, experts), normalize)


@pytest.mark.parametrize(("tokens", "top", "width"), [(1, 1, 7), (37, 3, 600)])
def test_permuting_and_unpermuting_match_float64(kernels, dtype, tokens, top, width):
    places, _ = ops.sort_slots(slots(tokens, top, 4), 4)
    assert_matches(kernels, ops.permute, strided(randn(tokens, width, dtype=dtype)), places)
    weights = transposed(randn(tokens, top, dtype=torch.float32))
    assert_matches(kernels, ops.unpermute, strided(randn(tokens * top, width, dtype=dtype)), places, weights)


def test_a_tokens_rows_are_added_in_the_order_of_its_slots(kernels):
    rows, places = torch.tensor([[1.0], [-(2.0**24)], [2.0**24]] * 2), torch.tensor([[2, 0, 1], [5, 4, 3]])
    assert kernels[ops.unpermute](rows, places, torch.ones(2, 3)).tolist() == [[0.0], [1.0]]


@pytest.mark.parametrize(
    ("counts", "outer", "inner", "layout"),
    [([0, 3, 0, 17, 1, 0], 130, 70, strided), ([150, 0], 9, 64, transposed), ([1] * 17 + [0], 5, 7, transposed)],
)
def test_grouped_products_match_float64_and_an_idle_expert_gets_zero(kernels, dtype, counts, outer, inner, layout):
    x, weight = layout(randn(sum(counts), inner, dtype=dtype)), layout(randn(len(counts), outer, inner, dtype=dtype))
    counts = torch.tensor(counts)
    *_, d_weight = assert_matches(kernels, ops.grouped_linear, x, weight, counts)
    assert not d_weight[counts == 0].any()


def test_no_rows_give_every_expert_a_zero_gradient(kernels):
    weight = randn(3, 5, 7, dtype=torch.float32)
    kernels[ops.grouped_linear](torch.empty(0, 7), weight, torch.zeros(3, dtype=torch.int64)).sum().backward()
    assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.parametrize("normalize", [False, True])
def test_a_token_does_not_depend_on_its_batch(kernels, dtype, normalize):
    # On a GPU, enough rows to reach every tile of the table.
    tokens, outer = (4100, 2048) if torch.cuda.is_available() else (90, 21)
    x, logits, weight = (torch.randn(shape).to(dtype) for shape in [(tokens, 70), (tokens, 4), (4, outer, 70)])
    whole = mixture(kernels, x, logits, weight, 3, normalize)
    for size, form in [(1, weight), (2, all_kernels.constant(weight)), (tokens // 5, weight)]:
        chosen = torch.randperm(tokens)[:size]
        assert_same_bits(mixture(kernels, x[chosen], logits[chosen], form, 3, normalize), whole[chosen])
