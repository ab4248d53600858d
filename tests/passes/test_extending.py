"""Users' own kernels and passes."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import plait
from plait import kernels, ops, passes
from plait.ops import batched, fused
from plait.passes import match, substitute
from plait.target import Target

aten = torch.ops.aten


@pytest.fixture
def register():
    made = []

    def add(forward, op=ops.rms_norm, **options):
        options = {"targets": ["cpu"], "dtypes": [torch.float32], "invariant": True} | options
        made.append(kernels.register(op, **options)(forward))
        return made[-1]

    torch.manual_seed(0)
    yield add
    for kernel in made:
        kernels.unregister(kernel)


def numpy_norm(x, weight, eps):
    x = x.detach().numpy()
    return torch.from_numpy(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)) * weight


def norm_arguments():
    return torch.randn(40, 16, requires_grad=True), torch.randn(16, requires_grad=True), 0.01


def test_a_kernel_is_chosen_compiled_and_differentiated(register):
    def f(params):
        return ops.rms_norm(*params, 0.01).sin().sum()

    register(lambda x, weight, eps: x)
    register(numpy_norm, backward=lambda grads, outputs, *args: grads)  # as a cell that is run again
    kernels.check(register(numpy_norm), *norm_arguments())
    params, jitted = norm_arguments()[:2], plait.jit(plait.value_and_grad(f))
    assert "rms_norm -> numpy_norm, the batch-invariant kernel for float32 on cpu" in jitted.lower(params).text()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert_close(jitted(params)[::-1], torch.func.grad_and_value(f)(params))


def test_a_kernel_serves_only_what_it_declares(register):
    def chosen(x, target):
        return plait.jit(lambda x: ops.rms_norm(x, x[0], 0.01)).lower(x, target=target).program.notes[-1].text

    kernel = register(numpy_norm, targets=["cpu", "cuda:sm_90"], refuses=lambda x, *_: "odd" * (x.shape[1] % 2) or None)
    assert "-> numpy_norm" in chosen(torch.ones(2, 4), "cuda:sm_90")
    assert "-> triton_rms_norm" in chosen(torch.ones(2, 4), "cuda:sm_80")
    assert "numpy_norm is refused, as it does not take float16" in chosen(torch.ones(2, 4).half(), "cuda:sm_90")
    assert "-> cpu_rms_norm" in chosen(torch.ones(2, 3), "cpu") and "as odd" in chosen(torch.ones(2, 3), "cpu")
    kernels.unregister(kernel)
    assert "numpy_norm" not in chosen(torch.ones(2, 4), "cpu")


def test_one_of_pytorchs_ops_can_have_a_kernel(register):
    kernel = register(lambda x: x * x.double().sigmoid().float(), aten.silu.default)
    kernels.check(kernel, torch.randn(9, 32, requires_grad=True))
    silu = plait.jit(lambda x: torch.nn.functional.silu(x), pipeline=passes.default(strict=True))
    assert (
        "aten.silu" not in silu.lower(torch.ones(2)).text() and "aten.silu" in silu.lower(torch.ones(2).half()).text()
    )


def by_batch(x, weight, eps):
    return numpy_norm(x, weight, eps) * (1 + 2**-22 * (len(x) > 30))


@pytest.mark.parametrize(
    ("forward", "options", "message"),
    [
        (lambda x, weight, eps: numpy_norm(x, weight, 0), {}, "output 0 is off by"),
        (lambda x, weight, eps: numpy_norm(x, weight, eps) * torch.nan, {}, "output 0 is off by nan"),
        (lambda x, weight, eps: numpy_norm(x, weight, eps)[:1], {"backward": lambda *_: ()}, r"shape \[1, 16\]"),
        (lambda x, weight, eps: numpy_norm(x, weight, eps).double(), {}, "is float64, not float32"),
        (numpy_norm, {"backward": lambda grads, outputs, *args: grads}, "gradient for x is off by"),
        (by_batch, {}, "by_batch is not batch-invariant: rows 0 to 0"),
    ],
)
def test_check_says_what_is_wrong(register, forward, options, message):
    with pytest.raises(plait.PlaitError, match=message):
        kernels.check(register(forward, **options), *norm_arguments())


def test_a_kernel_that_admits_to_depending_on_the_batch_passes_the_check(register):
    assert len(kernels.check(register(by_batch, invariant=False), *norm_arguments())) == 3


def test_check_cuts_attention_at_the_end_of_its_segments(register):
    q, k, v = (torch.randn(70, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    layout = torch.tensor([[0, 4, 0], [4, 66, 4]], dtype=torch.int32), torch.zeros(2, dtype=torch.int32)
    cos, sin = (torch.randn(70, 8, requires_grad=True) for _ in range(2))
    own = {kernel.op: kernel for kernel in kernels.available(Target("cpu"))}
    kernels.check(own[batched.table_rope_attention], q, k, v, cos, sin, *layout)

    def leaky(q, *rest):
        return own[fused.rope_attention].call(q, *rest) * (1 + 2**-22 * (len(q) > 60))

    halves = cos[:, :4].detach(), sin[:, :4].detach()
    with pytest.raises(plait.PlaitError, match="leaky is not batch-invariant"):
        kernels.check(register(leaky, fused.rope_attention), q, k, v, None, None, 0.0, *halves, *layout)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": "cpu"}, "are lists"),
        ({"targets": ["tpu"]}, "Unknown target 'tpu'"),
        ({"op": torch.nn.functional.silu}, "is not an op"),
        ({"op": aten.silu_.default}, "writes to a tensor"),
    ],
)
def test_a_wrong_declaration_is_named(register, options, message):
    with pytest.raises(plait.PlaitError, match=message):
        register(numpy_norm, **options)


def test_a_pass_is_a_rule_that_edits_one_node():
    @passes.rule
    def use_silu(node):
        if (args := match(node, aten.mul.Tensor)) and match(args[1], aten.sigmoid.default):
            if match(args[1], aten.sigmoid.default) != args[:1]:
                raise passes.Miss("it gates another tensor")
            substitute(node, aten.silu.default, args[:1])
            return "silu"

    def f(x):
        return x * x.sigmoid() + x.cos() * x.sigmoid()

    x = torch.randn(5)
    lowered = plait.jit(f, pipeline=[use_silu, *passes.default()]).lower(x)
    found, missed = (note.text for note in lowered.program.notes)
    assert found == "silu" and missed.startswith(f"mul at {__file__}:") and missed.endswith("it gates another tensor")
    assert "= aten.silu(x)" in lowered.diff("use_silu")
    assert_close(lowered.program.interpret()(x), [f(x)])


def test_the_manuals_examples_run(capsys):
    manual = Path(__file__).parents[2] / "docs" / "extending.md"
    exec("".join(re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL)), {})
    assert "aten.silu(x)" in capsys.readouterr().out
