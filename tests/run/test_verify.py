"""Nothing is compiled here, so the model's sizes are multiples of a vector's: eager `silu` is invariant on those."""

import io
import re

import pytest
import torch
from rich.console import Console
from safetensors.torch import load_file

from plait.errors import PlaitError
from plait.kernels import registry
from plait.run.verify import VerifySettings, verify
from tests import tiny

KERNEL = """
import torch
from plait import kernels, ops
from plait.ops import fused, partial
from plait.target import Target

torch.compiler.set_stance("force_eager")  # on the other ranks too
op = {op}
own = next(kernel for kernel in kernels.available(Target("cpu")) if kernel.op is op)
spoiled = lambda x: x.contiguous().view(torch.int32).bitwise_xor(1).view(torch.float32)


@kernels.register(op, targets=["cpu"], dtypes=[torch.float32], invariant=True, backward={backward})
def faulty(x, *rest):
    out = own.call(x, *rest)
    return spoiled(out) if {condition} else out
"""
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="its kernels are for the CPU")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    return tiny.save("qwen3", tmp_path_factory.mktemp("model"), **shape)


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})

    def run(op=None, condition="False", backward=None, **options):
        if op:
            (tmp_path / "mine.py").write_text(KERNEL.format(op=op, condition=condition, backward=backward))
            options["kernels"] = [str(tmp_path / "mine.py")]
        console = Console(file=io.StringIO(), width=200)
        with torch.compiler.set_stance("force_eager"):
            verdict = verify(VerifySettings(model=str(model), tokens=5, **options), console)
        return verdict, [row.what for row in verdict.comparisons if not row.holds], console.file.getvalue()

    return run


def test_a_batch_dependent_kernel_is_found_at_its_layer_and_op(run, model):
    """Only the last layer's up projection is spoilt, in its last bit, and only in a small batch."""
    mark = load_file(model / "model.safetensors")["model.layers.1.mlp.up_proj.weight"][0, 0].item()
    verdict, failed, printed = run("ops.linear", f"len(x) < 8 and rest[0][0, 0] == {mark}")
    assert not verdict.holds and "rollout against training" in failed and "compiled gradients" not in failed
    assert re.search(r"arises in layer 1, in linear number 6 \(faulty, at \S+decoder.py:\d+\)", printed)


def test_a_kernel_that_differs_from_its_twin_and_a_wrong_gradient_are_named(run):
    _, failed, printed = run("fused.rope_attention", "True", "lambda grads, outputs, *qkv: [x * 0 for x in qkv[:3]]")
    assert failed == ["rollout against training", "training, in small micro-batches", "compiled gradients"]
    assert "between rollout and training arises in layer 0, in rope_attention number 1 (cpu_paged" in printed
    assert "The nearest to the loss is that of layers.1." in printed


def test_one_device_holds_and_a_fault_that_only_training_ranks_meet_is_found(run):
    _, failed, printed = run("partial.linear_terms", "len(x) > 100", tp=2)
    assert failed == ["training on tp 2"] and printed.endswith("1 of 9 comparisons failed.\n")
    for what in "rollout against training", "one sequence at a time", "rollout by the embedded sampler on tp 2":
        assert re.search(f"{what} +0 of 30 tokens differ +ok", printed)
    assert re.search(r"gradients on tp 2 +largest error \de-0[5-9]", printed)
    assert "between one rank and tp 2 arises in layer 0, in the ops that lead to rms_norm number 2" in printed


def test_mistakes_are_named_before_any_work(run):
    with pytest.raises(PlaitError, match=r"Cannot find --kernels missing\.py"):
        run(kernels=["missing.py"])
    with pytest.raises(PlaitError, match="tp"):
        run(tp=7)
