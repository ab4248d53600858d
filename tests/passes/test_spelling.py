"""Plain PyTorch under the default passes. The expected values are always those of the same function, run eagerly."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import plait
from plait import tree
from tests import tiny

BATCH, LENGTH, HEADS, SIZE = 2, 5, 4, 8


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def rewritten(f, *args):
    """The text of the gradient's program, whose kernels give eager's value and gradients."""
    lowered = plait.jit(plait.value_and_grad(f)).lower(*args)
    leaves = tree.map(lambda x: x.clone().requires_grad_(), args[0])
    loss = f(leaves, *args[1:])
    expected = [loss, *torch.autograd.grad(loss, tree.tensors(leaves), materialize_grads=True)]
    assert_close(lowered.program.interpret()(*tree.tensors(args)), expected, rtol=1e-4, atol=1e-4)
    return lowered.text()


def rotate_half(x):
    return torch.cat((-x[..., SIZE // 2 :], x[..., : SIZE // 2]), -1)


def by_chunks(x, cos, sin):
    a, b = x.chunk(2, -1)
    return sin * torch.cat([-b, a], dim=3) + cos * x


def by_halves(x, cos, sin):
    a, b = x.split(SIZE // 2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def every_two(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def by_pairs(x, cos, sin):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    turned = [pairs[..., 0] * cos - pairs[..., 1] * sin, pairs[..., 1] * cos + pairs[..., 0] * sin]
    return torch.stack(turned, -1).flatten(3).type_as(x)


def by_unbinding(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([cos * a - sin * b, sin * a + cos * b], -1).reshape(x.shape)


def as_complex(x, cos, sin):
    numbers = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * torch.complex(cos, sin)).flatten(3)


def usual(x, cos, sin):
    return x * cos + rotate_half(x) * sin


def twice(angles):
    return torch.cat([angles, angles], -1)


def woven(angles):
    return angles.repeat_interleave(2, -1)


def repeat_kv(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(BATCH, HEADS, LENGTH, SIZE)


def attending(rope=usual, spread=twice, repeat=repeat_kv, k_rope=None, mask=None, **options):
    def f(qkv, angles, weights):
        table = spread(angles)[:, None]
        q, k, v = (x.transpose(1, 2) for x in qkv)
        q, k = rope(q, table.cos(), table.sin()), (k_rope or rope)(k, table.cos(), table.sin())
        masking = {"attn_mask": mask(angles)} if mask else {"is_causal": True}
        out = F.scaled_dot_product_attention(q, repeat(k), repeat(v), **masking | options)
        return (out.transpose(1, 2).contiguous().view(BATCH, LENGTH, -1) * weights).sum()

    qkv = [torch.randn(BATCH, LENGTH, heads, SIZE) for heads in (HEADS, 2, 2)]
    return f, qkv, torch.randn(BATCH, LENGTH, SIZE // 2), torch.randn(BATCH, LENGTH, HEADS * SIZE)


def square(fill, dtype=None):
    return torch.full((LENGTH, LENGTH), fill, dtype=dtype)


def distances():
    return torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)


def spoiling(x, cos, sin):
    x = x * 1
    out = usual(x, cos, sin)
    x.detach().data.zero_()
    return out


FUSED = {
    "rotate half": {},
    "chunks": {"rope": by_chunks, "repeat": lambda x: x.repeat_interleave(2, 1)},
    "halves": {"rope": by_halves, "spread": lambda a: a, "repeat": lambda x: x, "enable_gqa": True},
    "every two": {"rope": every_two, "spread": woven},
    "pairs": {"rope": by_pairs, "spread": lambda a: a[:1]},
    "unbound pairs": {"rope": by_unbinding, "spread": lambda a: a},
    "complex": {"rope": as_complex, "spread": lambda a: a},
    "the usual scale": {"scale": 1 / SIZE**0.5},
    "a triangle": {"mask": lambda _: square(True).tril()},
    "a triangle of -inf": {"mask": lambda _: square(-torch.inf).triu(1)},
    "zeros that are filled": {"mask": lambda _: square(0.0).masked_fill(square(True).tril() == 0, -torch.inf)},
    "a filled triangle": {"mask": lambda _: square(0.0).masked_fill(distances() < 0, -torch.inf)},
}
BY_TABLES = {
    "unequal halves": {"spread": lambda a: torch.cat([a, 2 * a], -1)},
    "a woven table for halves": {"spread": woven},
    "a doubled table for pairs": {"rope": every_two},
    "a table that is scaled by place": {"spread": lambda a: twice(a) * torch.arange(SIZE)},
    "a table whose half is overwritten": {"spread": lambda a: (t := twice(a), t[..., :2].zero_())[0]},
}
MISSED = {
    "not causal": ({"is_causal": False}, "it is not causal"),
    "another scale": ({"scale": 0.3}, "its scale is 0.3"),
    "no minus": ({"rope": lambda x, c, s: x * c + x.roll(SIZE // 2, -1) * s}, "queries come from add, and not from a"),
    "the other minus": ({"rope": lambda x, c, s: x * c - rotate_half(x) * s}, "queries come from sub"),
    "another tensor": ({"k_rope": lambda x, c, s: x * c + rotate_half(2 * x) * s}, "keys come from add"),
    "uneven parts": (
        {"rope": lambda x, c, s: x * c + torch.cat([-x[..., 2:], x[..., :2]], -1) * s},
        "queries come from add",
    ),
    "a stopped gradient": ({"rope": lambda x, c, s: x * c + rotate_half(x.detach()) * s}, "queries come from add"),
    "a coarser cast": ({"rope": lambda x, c, s: usual(x, c, s).half().float()}, "queries come from to"),
    "other angles": ({"k_rope": lambda x, c, s: usual(x, s, c)}, "not rotated by the same tables"),
    "two styles": ({"k_rope": every_two}, "not rotated by the same tables"),
    "tiled heads": ({"repeat": lambda x: x.repeat(1, 2, 1, 1)}, "keys come from repeat"),
    "heads tiled by a view": (
        {"repeat": lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)},
        "keys come from flatten",
    ),
    "a write": ({"rope": spoiling}, "a tensor is written"),
    "a window": ({"mask": lambda _: (distances() >= 0) & (distances() < 3)}, "not the causal one"),
    "one key ahead": ({"mask": lambda _: square(True).tril(1)}, "not the causal one"),
    "ones that are added": ({"mask": lambda _: square(1.0).tril()}, "not the causal one"),
    "flipped bits": ({"mask": lambda _: ~square(1).triu(1) != 0}, "through bitwise_not"),
    "a soft mask": ({"mask": lambda _: square(-2.0).triu(1)}, "other than 0 and -inf"),
    "a mask from data": ({"mask": lambda a: (distances() >= 0) & (a[0, :, 0] > -9)}, "cannot be proved causal"),
}


@pytest.mark.parametrize("spelling", FUSED)
def test_rope_and_attention_are_fused(spelling):
    text = rewritten(*attending(**FUSED[spelling]))
    assert text.count("= cpu_rope_attention(") == 1
    assert not re.search(r"aten\.(scaled_dot|neg|stack|tri[lu])", text)


@pytest.mark.parametrize("spelling", BY_TABLES)
def test_a_table_is_not_assumed_to_repeat(spelling):
    assert "= cpu_rope_attention_by_tables(" in rewritten(*attending(**BY_TABLES[spelling]))


@pytest.mark.parametrize("spelling", MISSED)
def test_a_near_miss_stays_right_and_says_why(spelling):
    options, reason = MISSED[spelling]
    text = rewritten(*attending(**options))
    assert "rope_attention" not in text
    assert re.search(rf"scaled_dot_product_attention at \S*test_spelling.py:\d+ is left alone, as .*{reason}", text)


@pytest.mark.parametrize(("batch", "before"), [((), False), ((1,), True), ((3, 2), False), ((3, 2), True)])
def test_any_batch_axes_rope_on_either_side_of_the_transpose_and_learned_tables(batch, before):
    def f(inputs):
        *qkv, cos, sin = inputs
        if before:
            qkv[:2] = [usual(x, cos[:, None], sin[:, None]) for x in qkv[:2]]
        q, k, v = (x.transpose(-3, -2) for x in qkv)
        if not before:
            q, k = usual(q, cos, sin), usual(k, cos, sin)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).contiguous().view(-1).cumsum(0).sin().sum()

    inputs = [*torch.randn(3, *batch, LENGTH, 2, SIZE), *torch.randn(2, LENGTH, SIZE)]
    assert "= cpu_rope_attention_by_tables(" in rewritten(f, inputs)


def test_angles_for_each_head_dropout_and_a_dtype_without_a_kernel_are_left_alone():
    def notes(x, table, dropout=0.0):
        def f(x, table):
            q = usual(x, table, table)
            return F.scaled_dot_product_attention(q, q, x, is_causal=True, dropout_p=dropout)

        return plait.jit(f).lower(x, table).program.notes[0].text

    x = torch.randn(BATCH, HEADS, LENGTH, SIZE)
    assert "differ from head to head" in notes(x, x[0])
    assert "has dropout" in notes(x, x[0, 0], 0.1)
    assert "does not take float64" in notes(x.double(), x[0, 0].double())


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


NORMS = {
    "built in": (lambda x, w: F.rms_norm(x, (6,), w, 0.1), True),
    "written out": (lambda x, w: w * (x * torch.rsqrt(mean_square(x) + 0.1)), True),
    "by a product": (lambda x, w: (x * x).mean(1, True).add(0.1).rsqrt() * x * w, True),
    "down the rows": (lambda x, w: w * (x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 0.1)), False),
    "fourth powers": (lambda x, w: w * (x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.1)), False),
    "of another tensor": (lambda x, w: w * (x * torch.rsqrt(mean_square(x + 1) + 0.1)), False),
    "a weight for each row": (lambda x, w: w[:, None] * (x * torch.rsqrt(mean_square(x) + 0.1)), False),
}


@pytest.mark.parametrize("spelling", NORMS)
def test_norms(spelling):
    norm, found = NORMS[spelling]
    assert (
        "= cpu_rms_norm(" in rewritten(lambda xw: norm(*xw).sin().sum(), [torch.randn(6, 6), torch.randn(6)])
    ) == found


def pick(logprobs, targets):
    return logprobs.gather(-1, targets[..., None])


def with_entropy(logprobs, targets):
    return pick(logprobs, targets)[..., 0] * -(logprobs.exp() * logprobs).sum(2)


HEADS_OF = {
    "plain": (lambda h, w, i, t: pick(F.linear(h, w).log_softmax(-1), i), None),
    "shifted": (lambda h, w, i, t: pick(F.log_softmax(F.linear(h, w)[:, :-1] / 0.7, 2), i[:, 1:]), None),
    "scaled first": (lambda h, w, i, t: pick((F.linear(h, w) * 2)[:, -1].log_softmax(-1), i[:, 0]), None),
    "flattened": (lambda h, w, i, t: pick((h @ w.T).view(-1, 9).log_softmax(1), i.view(-1)), None),
    "a temperature for each sequence": (lambda h, w, i, t: with_entropy((h @ w.T / t).log_softmax(-1), i), None),
    "a bias": (lambda h, w, i, t: pick(F.linear(h, w, w[:, 0]).log_softmax(-1), i), "the linear has a bias"),
    "capped": (lambda h, w, i, t: pick(F.linear(h, w).tanh().log_softmax(-1), i), "comes from tanh"),
    "fewer words": (lambda h, w, i, t: pick(F.linear(h, w)[..., :8].log_softmax(-1), i % 8), "comes from slice"),
    "along time": (lambda h, w, i, t: pick(F.linear(h, w).log_softmax(1), i), "not over the last axis"),
    "fewer targets": (lambda h, w, i, t: pick(F.linear(h, w).log_softmax(-1), i[:, 1:]), "one token from each row"),
    "no rows": (lambda h, w, i, t: pick(F.linear(h, w)[:, :0].log_softmax(-1), i[:, :0]), "one token from each row"),
    "rounded": (lambda h, w, i, t: pick(F.linear(h, w).half().float().log_softmax(-1), i), "precision|comes from to"),
}


@pytest.mark.parametrize("spelling", HEADS_OF)
def test_heads(spelling):
    score, reason = HEADS_OF[spelling]
    args = [torch.randn(2, 5, 4), torch.randn(9, 4)], torch.randint(9, (2, 5)), torch.rand(2, 1, 1) + 0.5
    text = rewritten(lambda hw, *rest: score(*hw, *rest).sin().sum(), *args)
    assert ("head_logprobs" in text) == ("aten.log_softmax" not in text) == (reason is None)
    assert reason is None or re.search(f"log_softmax at .* is left alone, as .*({reason})", text)


def test_a_mask_is_fused_only_if_it_equals_the_causal_one():
    """Random formulas, held against their own values."""
    rng, fused = random.Random(0), 0
    for _ in range(40):
        compare = rng.choice([torch.le, torch.lt, torch.ge, torch.gt])
        combine = rng.choice([torch.logical_and, torch.logical_or])
        shift, diagonal, flipped = rng.randint(-1, 1), rng.randint(-1, 1), rng.random() < 0.5

        def mask():
            return combine(compare(distances() + shift, 0) != flipped, square(1).tril(diagonal))  # noqa: B023

        def f(x):
            return F.scaled_dot_product_attention(*[usual(x, x[0], x[0])] * 2, x, mask())

        if "rope_attention" in plait.jit(f).lower(torch.ones(1, LENGTH, SIZE)).text():
            fused += 1
            assert mask().equal(square(True).tril())
    assert 5 < fused < 35


def language_model(name, **options):
    model = tiny.build(name, **options)

    def loss(params, ids, kwargs):
        logits = torch.func.functional_call(model, params, (ids,), kwargs).logits
        return pick(logits[:, :-1].float().log_softmax(-1), ids[:, 1:]).mean()

    return loss, {key: x.detach() for key, x in model.named_parameters()}


@pytest.mark.parametrize(
    ("name", "kwargs", "reason"),
    [
        ("llama", {}, None),
        ("qwen3", {"use_cache": False}, None),
        ("yarn", {"position_ids": torch.tensor([[3, 4, 5, 6, 9, 10], [0, 1, 2, 3, 4, 5]])}, None),
        ("llama", {"attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])}, "mask depends on the input"),
    ],
)
def test_an_unmodified_transformers_model(name, kwargs, reason):
    loss, params = language_model(name)
    args = params, torch.randint(tiny.VOCABULARY, (2, 6)), kwargs
    jitted = plait.jit(plait.value_and_grad(loss))
    with torch.compiler.set_stance("force_eager"):
        assert_close(jitted(*args)[::-1], torch.func.grad_and_value(loss)(*args), rtol=1e-4, atol=1e-5)
    text = jitted.lower(*args).text()
    assert text.count("= cpu_rope_attention(") == (0 if reason else 2) and "= cpu_head_logprobs(" in text
    assert ("rope_attention with QK-norm (x2)" in text) == (name == "qwen3") and "aten.rsqrt" not in text
    assert not reason or reason in text


@torch.compiler.set_stance("force_eager")
def test_a_transformers_models_whole_output_comes_back_with_its_cache():
    model, ids = tiny.build("llama", num_hidden_layers=1), torch.randint(tiny.VOCABULARY, (1, 4))
    ours, theirs = (list(f(ids).values()) for f in (plait.jit(lambda ids: model(ids)), model))
    assert_close(*([logits, cache.layers[0].keys] for logits, cache in (ours, theirs)))


def test_a_transformers_model_in_bfloat16_gets_a_gpus_kernels():
    loss, params = language_model("qwen3", num_hidden_layers=1)
    args = tree.map(lambda x: x.bfloat16(), params), torch.randint(tiny.VOCABULARY, (2, 6)), {}
    text = plait.jit(torch.no_grad()(loss)).lower(*args, target="rocm:gfx942").text()
    assert all(f"= triton_{kernel}(" in text for kernel in ("rope_attention", "rms_norm", "head_logprobs"))
