import linecache

import pytest
import torch
import torch.nn.functional as F

import plait
from plait import kernels, models, ops, passes, rl, tree
from tests import grpo


def doubts(f, *args, **options):
    return passes.doubts(plait.jit(f).lower(*args, **options).program)


def scored(middle):
    """`middle` stands between two layers of a loop, and the loss has a reduction of its own."""

    def loss(w, x, targets):
        hidden, _ = plait.scan(lambda h, w: (middle(F.linear(h, w)), None), x, [w, w])
        return F.linear(hidden, w).log_softmax(-1).gather(1, targets).tanh().mean()

    return plait.value_and_grad(loss), torch.randn(4, 4), torch.randn(6, 4), torch.randint(4, (6, 1))


def through_a_view(h):
    h[:, :2].tanh_()
    return h


@pytest.mark.parametrize(
    ("middle", "expected"),
    [
        (lambda h: F.silu(h) * h[:, :1].half().float() + torch.arange(4).cumsum(0), []),
        (lambda h: h - h.mean(-1, keepdim=True), ["mean"]),
        (lambda h: (h @ h.T @ h).softmax(-1), ["matmul", "softmax"]),
        (lambda h: h.where(h.sum(1, keepdim=True) > 0, 0), ["sum"]),
        (lambda h: F.dropout(h, 0.5), ["dropout"]),
        (through_a_view, ["tanh_"]),
    ],
)
def test_only_what_leads_to_a_log_probability_is_named(middle, expected):
    found = doubts(*scored(middle))
    assert [doubt.op for doubt in found] == expected
    for doubt in found:
        file, _, line = doubt.source.rpartition(":")
        assert doubt.op.replace("matmul", "@") in linecache.getline(file, int(line))


def test_what_comes_before_a_gradient_counts_and_so_does_an_unfused_log_softmax():
    def f(w, x):
        return plait.value_and_grad(lambda w, x: (x * w).log_softmax(-1).sum())(w, x.cumsum(0))

    assert [doubt.op for doubt in doubts(f, torch.ones(3), torch.ones(2, 3))] == ["log_softmax", "cumsum"]


def test_a_size_of_the_batch_in_the_arithmetic_is_named():
    @tree.node
    class Rows(tree.Ragged):
        x: torch.Tensor

    found = doubts(lambda rows: (rows.x / rows.x.shape[0]).log_softmax(-1), Rows(torch.ones(2, 3)))
    assert "div" in str(found[0]) and "a size of the batch" in str(found[0])


def test_strict_refuses_a_kernel_that_is_declared_to_depend_on_the_batch():
    f, *args = scored(lambda h: ops.rms_norm(h, h[0], 0.1))
    strict = plait.jit(f, pipeline=passes.default(strict=True))
    strict.lower(*args)
    kernel = kernels.register(ops.rms_norm, targets=["cpu"], dtypes=[torch.float32], invariant=False)(ops.rms_norm)
    try:
        assert "# check_exactness: rms_norm at " in plait.jit(f).lower(*args).text()
        with pytest.raises(
            plait.PlaitError, match=r"rms_norm at .*test_exactness.py:\d+ runs as .* depend on the batch"
        ):
            strict.lower(*args)
    finally:
        kernels.unregister(kernel)


def test_plaits_own_model_is_clean_on_a_mesh(checkpoint):
    """The tests of `strict` and of `plait verify` show it on one device."""
    model, params = models.load(checkpoint("qwen3"), device="cpu", dtype=torch.bfloat16)
    groups = grpo.groups(0)
    (batch,) = rl.pack(groups, rl.advantages(grpo.rewards(groups)), device="cpu")
    assert doubts(model.score, params, batch, target="rocm:gfx942", mesh=plait.Mesh(cp=2, tp=2)) == []
