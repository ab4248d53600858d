import pytest
import torch

from plait import ops
from plait.ops import fused
from tests.kernels.reference import (
    assert_close,
    assert_matches,
    assert_same_bits,
    randn,
    strided,
    transposed,
    widened,
)

ALMOST_ONE = 1 - 2**-53


def inputs(rows, words, dtype, width=40):
    return randn(rows, width, dtype=dtype), randn(words, width, dtype=dtype, scale=0.3), torch.rand(rows, 1) + 0.6


def uniforms(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("used", [(0, 1), (0,), (1,)], ids=["both", "logprobs", "entropy"])
def test_gradients_match_float64_through_either_output(kernels, dtype, used):
    hidden, weight, temperature = inputs(19, 300, dtype, width=70)
    targets = torch.randint(300, (19, 2))[:, :1]
    assert_matches(
        kernels, fused.head_logprobs, strided(hidden), transposed(weight), strided(temperature), targets, used=used
    )


@pytest.mark.parametrize("words", [5, 128, 3300])
def test_values_have_float32_precision_in_every_dtype(kernels, dtype, words):
    args = (*inputs(7, words, dtype), torch.tensor([0, words - 1, *torch.randint(words, (5,))])[:, None])
    for ours, exact in zip(kernels[fused.head_logprobs](*args), fused.head_logprobs(*widened(args)), strict=True):
        assert ours.dtype == torch.float32
        assert_close(ours, exact, torch.float32)


@pytest.mark.parametrize(("rows", "words"), [(70, 300), (9, 3300), pytest.param(300, 151_936, marks=pytest.mark.gpu)])
def test_draws_invert_the_distribution_and_the_trainer_gets_the_same_bits(kernels, dtype, rows, words):
    hidden, weight, temperature = inputs(rows, words, dtype)
    uniform = torch.cat([uniforms([-1, 0, ALMOST_ONE]), torch.rand(rows - 3, dtype=torch.float64)])
    args = (hidden, weight, temperature, uniform)
    tokens, sampled = kernels[fused.head_sample](*args)
    # float32 logits move the distribution function a little, so a draw right at a step may fall on either side.
    low, high = (
        fused.head_sample(
            *widened(args[:3]), torch.where(uniform < 0, uniform, (uniform + shift).clamp(0, ALMOST_ONE))
        )[0]
        for shift in (-2e-6, 2e-6)
    )
    assert ((low <= tokens) & (tokens <= high)).all()
    assert_same_bits(kernels[fused.head_logprobs](hidden, weight, temperature, tokens[:, None])[0], sampled)

    few = torch.randperm(rows)[:3]
    alone = kernels[fused.head_sample](hidden[few], weight, temperature[few], uniform[few])
    assert torch.equal(alone[0], tokens[few])
    assert_same_bits(alone[1], sampled[few])


def test_impossible_tokens_are_never_drawn_and_greedy_takes_the_first_peak(kernels, dtype):
    logits = torch.full((700,), -2000.0)
    logits[[130, 140, 300, 520]] = torch.tensor([0.0, 1.0, 1.0, 0.0])
    uniform = uniforms([0, 0.1, 0.3, 0.6, 0.9, ALMOST_ONE, -1])
    tokens, _ = kernels[fused.head_sample](
        torch.ones(7, 1, dtype=dtype), logits[:, None].to(dtype), torch.ones(7, 1), uniform
    )
    assert tokens.tolist() == [130, 130, 140, 300, 520, 520, 140]
    assert torch.equal(tokens, ops.sample(logits.log_softmax(0).expand(7, -1), uniform))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nan_draws_a_real_token_and_spares_its_neighbours(kernels, dtype):
    hidden, weight, temperature = inputs(4, 90, dtype)
    uniform = uniforms([0.3, ALMOST_ONE, -1, 0.8])
    clean = kernels[fused.head_sample](hidden, weight, temperature, uniform)
    hidden.detach()[1:3] = torch.nan
    tokens, sampled = kernels[fused.head_sample](hidden, weight, temperature, uniform)
    assert ((tokens >= 0) & (tokens < 90)).all()
    assert torch.equal(tokens[::3], clean[0][::3])
    assert_same_bits(sampled[::3], clean[1][::3])
