import linecache
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import plait
from plait import fx, models, ops, optim, passes, rl, tree
from tests import grpo

FUSION = passes.default()[:-1]


def lower(f, *args, pipeline=FUSION, **options):
    return fx.jit(f, pipeline=pipeline).lower(*args, **options)


def calls(program):
    return [str(node.target).split(".")[1] for node in program.nodes() if hasattr(node.target, "namespace")]


def notes(program, source):
    return [note.text for note in program.notes if note.source == source]


def assert_unchanged_values(f, *args):
    """The fused graph agrees with eager. Returns it."""
    program = lower(f, *args).program
    assert_close(program.interpret()(*tree.tensors(args)), tree.tensors(f(*args)), rtol=1e-4, atol=1e-5)
    return program


def scoring(checkpoint, name, dtype=torch.float32):
    model, params = models.load(checkpoint(name), device="cpu", dtype=dtype)
    groups = grpo.groups(0)
    (batch,) = rl.pack(groups, rl.advantages(grpo.rewards(groups)), device="cpu")
    return plait.value_and_grad(lambda params, batch: sum(map(torch.mean, model.score(params, batch)))), params, batch


@pytest.mark.parametrize(("name", "fused", "norms"), [("llama", "", 3), ("qwen3", " with QK-norm", 5)])
def test_the_model_is_fused_with_equal_values_and_gradients(checkpoint, name, fused, norms):
    f, *args = scoring(checkpoint, name)
    before, after = calls(lower(f, *args).stages["trace"]), assert_unchanged_values(f, *args)
    assert notes(after, "fuse_rope_attention") == ["rope_attention" + fused]
    assert notes(after, "fuse_head") == ["head_logprobs with entropy"]
    watched = ["rope", "attention", "rms_norm", "log_softmax", "gather", "linear", "rope_attention", "head_logprobs"]
    assert [before.count(op) for op in watched] == [2, 1, norms, 1, 1, 8, 0, 0]
    assert [calls(after).count(op) for op in watched] == [0, 0, 3, 0, 0, 7, 1, 1]


def attend(q, k, angles, other):
    layout = torch.tensor([[0, 5, 0]], dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    rotated = ops.rope(q, angles.cos(), angles.sin()), ops.rope(k, other.cos(), other.sin())
    return ops.attention(*rotated, k, *layout).square().sum()


def test_attention_with_two_sets_of_angles_is_left_alone():
    args = torch.randn(5, 2, 4), torch.randn(5, 1, 4), torch.randn(5, 2), torch.randn(5, 2)
    assert "rope_attention" not in calls(lower(attend, *args).program)


@pytest.mark.parametrize(("argnums", "write", "fused"), [(0, False, True), (1, False, False), (0, True, False)])
def test_learned_angles_and_writes_in_between_prevent_fusion(argnums, write, fused):
    def f(q, cos, segments):
        k = q.detach() * 2
        rotated = ops.rope(q, cos, cos), ops.rope(k, cos, cos)
        if write:
            k.add_(1)
        return ops.attention(*rotated, q, segments, segments[:, 0]).square().sum()

    args = torch.randn(5, 1, 4), torch.randn(5, 2), torch.tensor([[0, 5, 0]], dtype=torch.int32)
    assert ("rope_attention" in calls(assert_unchanged_values(plait.value_and_grad(f, argnums), *args))) == fused


READERS = {
    "gather": (lambda p, i: p.gather(1, i), True),
    "entropy first": (lambda p, i: (-(p * p.exp()).sum(1)).square().sum() + p.gather(1, i), True),
    "all of it": (lambda p, i: p.gather(1, i) + p.max(), False),
    "two targets": (lambda p, i: p.gather(1, i.repeat(1, 2)), False),
    "down the rows": (lambda p, i: p.gather(0, i % 6), False),
    "entropy down the rows": (lambda p, i: p.gather(1, i) + (-(p.exp() * p).sum(0)), False),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("argnums", [0, 1])
def test_the_head_is_fused_only_where_that_is_right(reader, argnums):
    read, fused = READERS[reader]

    def f(weight, temperature, hidden, targets):
        return read((F.linear(hidden, weight) / temperature).log_softmax(-1), targets).sum()

    args = torch.randn(9, 4), torch.rand(6, 1) + 0.5, torch.randn(6, 4), torch.randint(9, (6, 1))
    program = assert_unchanged_values(plait.value_and_grad(f, argnums), *args)
    assert ("head_logprobs" in calls(program)) == (fused and argnums == 0)


def test_the_whole_optimizer_is_one_loop_and_the_norm_another():
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(1e-2))
    params = [torch.randn(3, 4), torch.randn(5)]
    args = rl.State.create(params, optimizer), tree.map(torch.randn_like, params)

    def loops(program):
        return [node.target.__name__ for node in program.graph.nodes if hasattr(node.target, "body")]

    def f(state, grads):
        return optim.global_norm(grads), state.apply(optimizer, grads)

    assert sorted(loops(lower(f, *args).stages["trace"])) == ["map"] * 8 + ["sum"] * 3
    assert loops(assert_unchanged_values(f, *args)) == ["sum", "map"]


def test_a_map_whose_result_is_needed_before_the_next_stays_apart():
    def f(xs):
        doubled = plait.map_leaves(lambda x: x * 2, xs)
        total = plait.sum_leaves(torch.sum, doubled) + plait.sum_leaves(torch.amax, doubled)
        shifted = plait.map_leaves(lambda x: x + total, doubled)
        return plait.map_leaves(torch.sub, shifted[::-1], xs)

    assert not assert_unchanged_values(f, [torch.randn(3), torch.randn(3)]).notes


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("cpu", ["cpu_rope_attention", "onednn_linear", "cpu_rms_norm", "cpu_head_logprobs"]),
        *(
            (gpu, ["triton_rope_attention", "triton_linears", "triton_add_linear", "triton_head_logprobs"])
            for gpu in ("cuda:sm_90", "rocm:gfx942")
        ),
    ],
)
def test_every_op_gets_its_targets_kernel(checkpoint, target, expected):
    dtype = torch.float32 if target == "cpu" else torch.bfloat16
    lowered = lower(*scoring(checkpoint, "qwen3", dtype), pipeline=passes.default(strict=True), target=target)
    assert all(f"= {name}(" in lowered.text() for name in expected)
    assert "plait." not in lowered.text()
    assert f"= {expected[0]}(" in lowered.diff("select_kernels")


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_a_gpu_joins_the_projections_of_one_input(checkpoint, name):
    (gradient, *args), pipeline = scoring(checkpoint, name), passes.default()[:-1]
    assert "linears" not in calls(lower(gradient, *args, pipeline=pipeline, target="cpu").program)
    program = lower(gradient, *args, pipeline=pipeline, target="cuda:sm_90").program
    assert [calls(program).count(op) for op in ("linears", "add_linear", "linear")] == [2, 2, 0]
    joined = program.interpret()(*tree.tensors(args))
    assert_close(joined, tree.tensors(gradient(*args)), rtol=1e-4, atol=1e-4)


def test_a_projection_whose_weight_comes_from_its_neighbour_is_not_joined():
    def f(x, w):
        return ops.linear(x, ops.linear(x, w) * 2)

    program = lower(
        f, torch.randn(4, 4), torch.randn(4, 4), pipeline=[passes.join_linears], target="cuda:sm_90"
    ).program
    assert calls(program).count("linear") == 2


def test_native_numerics_give_a_gpus_matmuls_to_the_vendor(checkpoint):
    f, *args = scoring(checkpoint, "qwen3")
    native = passes.default(exact=False)
    assert [
        calls(lower(f, *args, pipeline=native, target=t).program).count("linear") for t in ("cpu", "cuda:sm_90")
    ] == [0, 7]
    program = lower(f, *args, pipeline=native[:-1], target="cuda:sm_90").program
    assert_close(program.interpret()(*tree.tensors(args)), tree.tensors(f(*args)), rtol=1e-4, atol=1e-5)


def test_an_op_without_a_kernel_is_never_silent():
    args = torch.randn(2, 4).double(), torch.randn(3, 4).double()
    with pytest.warns(UserWarning, match="linear has no kernel on cpu .*does not take float64"):
        lower(lambda x, w: F.linear(x, w), *args, pipeline=passes.default())
    with warnings.catch_warnings(action="error"), pytest.raises(plait.PlaitError, match="linear has no kernel"):
        lower(lambda x, w: F.linear(x, w), *args, pipeline=passes.default(strict=True))


def test_an_op_that_a_transform_elsewhere_takes_apart_is_never_silent():
    def f(x, w):
        return torch.vmap(torch.sum)(plait.scan(lambda x, w: (ops.linear(x, w), None), x, [w, w])[0])

    args = torch.randn(2, 4), torch.randn(4, 4)
    with pytest.warns(UserWarning, match="linear has no kernel on cpu .*torch.func transform"):
        assert len(lower(f, *args, pipeline=passes.default()).program.notes) == 1
    with pytest.raises(plait.PlaitError, match="linear has no kernel"):
        lower(f, *args, pipeline=passes.default(strict=True))


def test_a_model_under_no_grad_is_fused_too_and_idle_casts_leave_no_node(checkpoint):
    model, params = models.load(checkpoint("qwen3"), device="cpu")

    def loss(params, batch):
        with torch.no_grad():
            old = model.logprobs(params, batch)
        return (model.logprobs(params, batch) * old).mean()

    after = calls(assert_unchanged_values(plait.value_and_grad(loss), params, scoring(checkpoint, "qwen3")[2]))
    assert [after.count(op) for op in ("rope_attention", "head_logprobs", "to")] == [2, 2, 0]


def test_every_node_knows_its_line_through_all_passes(checkpoint):
    lowered = lower(*scoring(checkpoint, "qwen3"), pipeline=passes.default())
    lines = {}
    for node in lowered.program.nodes():
        if node.op == "call_function" and node.target.__name__ not in ("getitem", "sym_size.int"):
            file, _, line = node.meta["source"].rpartition(":")
            lines[node.target.__name__] = linecache.getline(file, int(line))
    assert "ops.attention(" in lines["cpu_rope_attention"] and ".gather(" in lines["cpu_head_logprobs"]
    assert "scan(block" in lines["budgeted_scan"] and "map(torch.mean" in lines["mean.default"]
