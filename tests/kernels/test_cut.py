"""The head under top-k and top-p. The op is held to `transformers`' warpers, and the kernels to the op."""

import pytest
import torch

from plait import ops
from plait.ops import fused
from tests import warpers
from tests.kernels.reference import assert_matches, assert_same_bits, peak_bytes, strided, transposed, widened
from tests.kernels.test_head import ALMOST_ONE, inputs, uniforms

# Some are settled on a shortlist, and some need every word.
CUTS = [(1, 1), (20, 1), (0, 0.3), (0, 0.999), (50, 0.8), (0, 1), (3000, 0.9), (1 << 24, 1), (0, 1e-9)]


def cuts(rows):
    return torch.tensor([CUTS[i % len(CUTS)] for i in range(rows)], dtype=torch.float32)


def given(logits, dtype, rows):
    """A hidden state, a weight and a temperature that give each row these logits."""
    return torch.ones(rows, 1, dtype=dtype), torch.as_tensor(logits)[:, None].to(dtype), torch.ones(rows, 1)


def test_the_op_keeps_what_the_warpers_keep():
    logits, cut = torch.randn(90, 400, dtype=torch.float64) * (torch.rand(90, 1) * 4), cuts(90)
    expected = torch.cat([warpers.warp(row[None], each) for row, each in zip(logits, cut.tolist(), strict=True)])
    assert torch.equal(ops.truncate(logits, cut), expected.clamp(min=ops.cut.DROPPED))


def test_values_and_gradients_match_float64_for_targets_within_the_cut_and_outside(kernels, dtype):
    (hidden, weight, temperature), cut = inputs(18, 300, dtype), cuts(18)
    targets = torch.cat([(hidden[:9].float() @ weight.float().T).argmax(1), torch.randint(300, (9,))])[:, None]
    args = strided(hidden), transposed(weight), strided(temperature), strided(cut), targets
    assert assert_matches(kernels, fused.cut_logprobs, *args, used=(0, 1))[0].isfinite().all()


@pytest.mark.parametrize(
    ("rows", "words", "dtype"),
    [(9, 4500, torch.float32), pytest.param(600, 151_936, torch.bfloat16, marks=pytest.mark.gpu)],
)
def test_draws_invert_the_cut_distribution_and_the_trainer_gets_the_same_bits(kernels, dtype, rows, words):
    (hidden, weight, temperature), cut = inputs(rows, words, dtype, width=16), cuts(rows)
    if hidden.is_cpu and dtype != torch.float32:
        pytest.skip("the CPU's kernels take float32")
    uniform = torch.cat([uniforms([0.5, 0, ALMOST_ONE]), torch.rand(rows - 3, dtype=torch.float64)])
    tokens, sampled = kernels[fused.cut_sample](hidden, weight, temperature, cut, uniform)
    # float32 logits move the floor and the distribution function a little.
    (low, expected), (high, _) = (
        fused.cut_sample(*widened((hidden, weight, temperature, cut)), (uniform + shift).clamp(0, ALMOST_ONE))
        for shift in (-1e-5, 1e-5)
    )
    assert ((low <= tokens) & (tokens <= high)).all()
    torch.testing.assert_close(sampled[low == tokens].double(), expected[low == tokens], rtol=0, atol=2e-5)
    assert_same_bits(kernels[fused.cut_logprobs](hidden, weight, temperature, cut, tokens[:, None])[0], sampled)

    few = torch.tensor([5, 2, 4])
    alone = kernels[fused.cut_sample](hidden[few], weight, temperature[few], cut[few], uniform[few])
    assert torch.equal(alone[0], tokens[few])
    assert_same_bits(alone[1], sampled[few])
    plain = kernels[fused.head_sample](hidden[5:6], weight, temperature[5:6], uniform[5:6])
    assert plain[0] == tokens[5]
    assert_same_bits(plain[1], sampled[5:6])


def test_equal_logits_stay_together_and_an_outside_target_joins_them(kernels, dtype):
    logits = torch.full((700,), -1.0)
    logits[[130, 140, 300]] = torch.tensor([1.0, 2.0, 1.0])
    cut, e = torch.tensor([[2.0, 1]] * 4 + [[3, 0.6], [4, 1]]), torch.e
    tokens, sampled = kernels[fused.cut_sample](*given(logits, dtype, 6), cut, uniforms([0, 0.5, 0.9, -1, 0.9, 0]))
    assert tokens.tolist() == [130, 140, 300, 140, 300, 0]
    expected = torch.tensor([1, e, 1, e, 1, e**-2]) / torch.tensor([2 + e] * 5 + [2 + e + 697 * e**-2])
    torch.testing.assert_close(sampled[:, 0], expected.log())
    outside = kernels[fused.cut_logprobs](*given(logits, dtype, 1), cut[:1], torch.tensor([[7]]))[0]
    assert outside.exp().item() == pytest.approx(e**-2 / (2 + e + e**-2))


def test_a_target_far_below_the_floor_has_a_finite_value_and_gradient(kernels, dtype):
    hidden, weight, temperature = given([3072.0, 3056.0, -3072.0], dtype, 1)
    args = hidden.requires_grad_(), weight.requires_grad_(), temperature, torch.tensor([[0, 0.5]]), torch.tensor([[2]])
    logprobs, entropy = kernels[fused.cut_logprobs](*args)
    assert (logprobs.item(), entropy.item()) == (-6144, 0)
    assert torch.autograd.grad(logprobs.sum() + entropy.sum(), weight)[0][:, 0].tolist() == [-1, 0, 1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_nan_is_cut_away(kernels, dtype):
    hidden, weight, temperature = inputs(3, 90, dtype)
    args, cut = (hidden, weight, temperature), torch.tensor([[5, 1], [0, 0.5], [5, 0.5]])
    for spoiled in weight.detach()[40], hidden.detach():
        spoiled.fill_(torch.nan)
        tokens, sampled = kernels[fused.cut_sample](*args, cut, uniforms([0.3, ALMOST_ONE, 0]))
        assert ((tokens >= 0) & (tokens < 90)).all() and sampled.isnan().all()


def test_only_a_block_of_rows_has_logits_at_a_time():
    from plait.kernels.cpu import cut as cpu

    with torch.device("cpu"):
        rows, words = 17 * cpu.PARTS.rows, 6000
        hidden, weight, temperature = inputs(rows, words, torch.float32, width=8)
        args = hidden, weight, temperature, torch.tensor([[9, 0.9]] * rows), torch.randint(words, (rows, 1))
        cpu.cpu_cut_logprobs(*(x if x is weight else x[:1] for x in args))  # tries the matmul out
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            logprobs, _ = cpu.cpu_cut_logprobs(*args)
            grads = torch.autograd.grad(logprobs.sum(), (hidden, weight))
        assert peak_bytes(profile) < rows * words * 4 / 5
        last = [x if x is weight else x[-2:] for x in args]
        expected = fused.cut_logprobs(*last)[0]
        torch.testing.assert_close(logprobs[-2:], expected)
        torch.testing.assert_close(grads[0][-2:], torch.autograd.grad(expected.sum(), hidden)[0][-2:])
